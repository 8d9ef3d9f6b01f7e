"""`adjust_dtypes`: the dtypes in which a device multiplies and sums a problem's operands."""

from typing import NamedTuple

import torch

from ...call.algorithms import Tile
from ...quant.dtypes import FLOAT8S, FLOATS, HALVES
from ..problem.problem import OperandLayout, Problem
from ..target.device import Device

MIN_BYTE_DEPTH = 32  # the K of one 8-bit matrix instruction
MAX_INT8_DEPTH = 2**17 - 1  # any longer sum of int8 products could overflow int32


class Dtypes(NamedTuple):
    """The stage hands the tile operands of dtypes `lhs` and `rhs`. The tile gives a `product`, kept in `total`."""

    lhs: torch.dtype
    rhs: torch.dtype
    product: torch.dtype
    total: torch.dtype
    as_tf32: bool = False  # in place of float16, for its range

    @property
    def on_codes(self) -> bool:
        """Whether 8-bit data goes to the tensor cores as it is stored."""
        return self.lhs.itemsize == 1


def adjust_dtypes(problem: Problem, device: Device, tile: Tile, precision: str | None, allow_codes: bool) -> Dtypes:
    total, sides = problem.sum_dtype, (problem.lhs, problem.rhs)
    if not tile.is_matrix:
        return Dtypes(total, total, total, total)

    lhs, rhs = (_code_dtype(side) for side in sides)
    if lhs and rhs and device.multiplies(lhs) and (allow_codes or not any(side.format for side in sides)):
        if lhs in FLOAT8S and rhs in FLOAT8S:
            return Dtypes(lhs, rhs, total, total)
        if lhs == rhs == torch.int8:
            return Dtypes(lhs, rhs, torch.int32, total)

    dense = [side.data.dtype for side in sides if side.format is None]
    floats = [dtype for dtype in dense if dtype in FLOATS]
    if not total.is_floating_point:
        register = total
    elif floats:
        register = torch.float16 if precision == "flex32" else max(floats, key=lambda dtype: dtype.itemsize)
    elif any(dtype.itemsize > 1 for dtype in dense):
        register = torch.float32  # wide integers beside a quantized operand
    else:
        register = torch.float16 if len(dense) == 2 else torch.bfloat16  # fp8 is exact in fp16, and converts faster
    if register in HALVES and not device.multiplies(register):
        register = torch.float32
    if register == torch.float16 and any(map(_overflows_float16, sides)):
        return Dtypes(torch.float32, torch.float32, total, total, as_tf32=device.capabilities.has_tf32)
    return Dtypes(register, register, total, total)


def _overflows_float16(side: OperandLayout) -> bool:
    """e4m3 scales fill their range, and the global scale that brings the values back down comes only with alpha."""
    if side.format is None or side.scale is None or side.scale.dtype != torch.float8_e4m3fn:
        return False
    return max(map(abs, side.format.range())) * torch.finfo(side.scale.dtype).max > torch.finfo(torch.float16).max


def stored_as(side: OperandLayout, register: torch.dtype) -> bool:
    """Whether the operand's data is already in the register dtype, and needs no decoding or conversion."""
    return not side.virtual and (_code_dtype(side) if side.format else side.data.dtype) == register


def _code_dtype(side: OperandLayout) -> torch.dtype | None:
    """The 8-bit dtype in which tensor cores could take this operand, with its scales applied afterwards."""
    if side.format is None:
        return side.data.dtype if side.data.dtype in (torch.int8, *FLOAT8S) else None
    is_bytes = side.loaded.dtype == torch.uint8
    return side.format.dtype if side.format.bits == 8 and is_bytes and side.group % MIN_BYTE_DEPTH == 0 else None
