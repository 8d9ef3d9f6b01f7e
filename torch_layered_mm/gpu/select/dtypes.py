"""`adjust_dtypes`: the dtypes in which a device multiplies and sums a problem's operands."""

from typing import NamedTuple

import torch

from ...call.algorithms import Tile
from ...problem.problem import ALIGNMENT, OperandLayout, Problem
from ...quant.dtypes import FLOAT8S, FLOATS, HALVES
from ...quant.formats import Signed
from ...quant.scales import SCALE_KINDS
from ...quant.scheme import PRESETS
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
    is_scaled: bool = False  # the tile takes codes with their scales

    @property
    def on_codes(self) -> bool:
        """Whether 8-bit data goes to the tensor cores as it is stored."""
        return self.lhs.itemsize == 1


SCALED = Dtypes(torch.uint8, torch.uint8, torch.float32, torch.float32, is_scaled=True)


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
    if side.format is None or side.scale_kind is None or "global_scale" not in side.scale_kind.needs:
        return False
    return max(map(abs, side.format.range())) * torch.finfo(side.scale_kind.dtype).max > torch.finfo(torch.float16).max


def stored_as(side: OperandLayout, register: torch.dtype) -> bool:
    """Whether the operand's data is already in the register dtype, and needs no decoding or conversion."""
    if side.format is None:
        return not side.virtual and side.data.dtype == register
    return register == SCALED.lhs or (side.format.bits == 8 and _code_dtype(side) == register)


def is_microscaled(problem: Problem) -> bool:
    """Whether both sides are mxfp4, mxfp8 or nvfp4, laid out as the block-scaled instructions read them."""

    def preset(side: OperandLayout) -> str | None:
        if side.format is None or side.scale is None or side.packed_axis != -1 or side.loaded.axes[-1].stride != 1:
            return None
        found = side.format.name, tuple(axis.covers for axis in side.scale.axes[-2:])
        dtype = SCALE_KINDS[side.scale.dtype].stored_as
        return next((name for name, recipe in PRESETS.items() if recipe == (*found, dtype)), None)

    return preset(problem.lhs) is not None and preset(problem.lhs) == preset(problem.rhs)


def _code_dtype(side: OperandLayout) -> torch.dtype | None:
    """The 8-bit dtype in which tensor cores could take this operand, with its scales applied afterwards."""
    if side.format is None:
        return side.data.dtype if side.data.dtype in (torch.int8, *FLOAT8S) else None
    if len(side.format.planes) > 1 or side.format.sub:
        return None
    # A K step lies inside a group, and holds whole lines.
    if side.loaded.dtype != torch.uint8 or side.group % max(MIN_BYTE_DEPTH, 8 * ALIGNMENT // side.format.bits):
        return None
    if side.format.bits == 8:
        return side.format.dtype
    return torch.int8 if isinstance(side.format, Signed) and side.packed_axis == -1 else None


def decodes_in_halves(side: OperandLayout, register: torch.dtype, scaling: str | None, device: Device) -> bool:
    """Whether inline PTX decodes it, subtracts its zero and scales it, all in pairs of 16-bit floats."""
    return has_ptx_decoder(side, register, scaling, device) and _rounds_once(side, register, scaling)


def decodes_fused(side: OperandLayout, scaling: str | None) -> bool:
    """Whether PTX can make its values in float32, eight at a time, where 16-bit arithmetic would round them twice.

    The codes come with a bias, and a float16 scale has so few bits that its product with that is exact.
    """
    format, scale, axis = side.format, side.scale, side.packed_axis
    if not (format and scale and format.is_integer and format.bits < 8 and scaling == "operand"):
        return False
    is_in_eights = all(part.axes[axis].covers % 8 == 0 for part in (scale, side.zero or scale))
    pairs = zip((side.zero or scale).axes[-2:], scale.axes[-2:], strict=True)
    zeros_are_finer = any(of_zero.covers and not of_scale.covers for of_zero, of_scale in pairs)
    return scale.dtype == torch.float16 and is_in_eights and not zeros_are_finer


def has_ptx_decoder(side: OperandLayout, register: torch.dtype, scaling: str | None, device: Device) -> bool:
    # Where 16 bits round a value, a product with the scale would round it a second time.
    rounds_twice = side.format is not None and side.format.is_inexact and scaling == "operand"
    return register in HALVES and device.capabilities.has_inline_ptx and not rounds_twice


def _rounds_once(side: OperandLayout, register: torch.dtype, scaling: str | None) -> bool:
    """Whether 16-bit arithmetic gives (code - zero) * scale with one rounding, besides that of a zero's fraction."""
    zero = side.zero.dtype if side.zero else torch.uint8
    if side.format and side.format.sub:  # its factor takes the one rounding
        return scaling != "operand"
    if scaling == "operand" and (kind := side.scale_kind):
        # Any power of two takes bfloat16's range, and either 16-bit float holds the other bytes.
        holds_scale = register == torch.bfloat16 if kind.is_power_of_two else kind.dtype in (register, *FLOAT8S)
        return (zero == torch.uint8 or zero == register == torch.float16) and holds_scale
    return zero == register or (not zero.is_floating_point and (zero.itemsize <= 2 or register == torch.bfloat16))
