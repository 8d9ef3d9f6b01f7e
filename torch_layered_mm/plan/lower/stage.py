"""The stage layer's config: how one operand's stored data becomes values in the register dtype."""

import torch

from ...quant.dtypes import E8M0, HALVES, wide
from ...quant.formats import FORMATS, Format
from ..problem.problem import OperandLayout
from ..select.dtypes import stored_as
from ..target.device import Device
from . import ptx
from .config import DecodeConfig, StageConfig

_OWN_DECODERS = ("e4m3", "e5m2", "e2m1")  # in kernels/decode.py, where the others share their kind's
_BYTE_FORMATS = {format.dtype: format for format in FORMATS.values() if format.bits == 8 and format.dtype}


def stage_config(side: OperandLayout, register: torch.dtype, scaling: str | None, device: Device) -> StageConfig:
    format = side.format or (_BYTE_FORMATS.get(side.data.dtype) if register.is_floating_point else None)
    if format is None or stored_as(side, register) or side.virtual:
        return StageConfig(register, scaling=scaling, scale_decode=_scale_decode(side, wide(register), device))

    # Where 16 bits round a value, a product with the scale would round it a second time.
    has_ptx = ptx.decoder(format, register, device) and not (format.is_inexact and scaling == "operand")
    is_narrow = bool(has_ptx) and _rounds_once(side, register, scaling)
    folds_zero = is_narrow and side.zero is not None and side.zero.dtype == torch.uint8
    return StageConfig(
        register,
        _decode(format, register if has_ptx else torch.float32, device, folds_zero),
        packed_rows=side.packed_axis == -2 and side.num_quants > 1,
        arithmetic=register if is_narrow else wide(register),
        add=ptx.add(register) if is_narrow else None,
        multiply=ptx.multiply(register) if is_narrow else None,
        scaling=scaling,
        scale_decode=_scale_decode(side, register if is_narrow and scaling == "operand" else wide(register), device),
    )


def decodes_zero_code(side: OperandLayout) -> bool:
    """Whether the zero bits that stand in past the end of K decode to 0."""
    return side.format is None or side.format.zero_bits_are_zero


def _rounds_once(side: OperandLayout, register: torch.dtype, scaling: str | None) -> bool:
    """Whether 16-bit arithmetic gives (code - zero) * scale with one rounding."""
    zero = side.zero.dtype if side.zero else torch.uint8
    if scaling == "operand" and side.scale:
        exact_scales = (register, torch.float8_e4m3fn, *(E8M0 if register == torch.bfloat16 else ()))
        return zero == torch.uint8 and side.scale.dtype in exact_scales
    return zero == register or (not zero.is_floating_point and (zero.itemsize <= 2 or register == torch.bfloat16))


def _decode(format: Format, dtype: torch.dtype, device: Device, biased: bool = False) -> DecodeConfig:
    decoder = format.name if format.name in _OWN_DECODERS else format.kind
    return DecodeConfig(decoder, format.bits, format.table, ptx.decoder(format, dtype, device, biased), dtype)


def _scale_decode(side: OperandLayout, dtype: torch.dtype, device: Device) -> DecodeConfig | None:
    dtype = dtype if dtype in HALVES else torch.float32
    if side.scale and side.scale.dtype in E8M0:
        return DecodeConfig("e8m0", 8, (), None, dtype)
    if side.scale and side.scale.dtype == torch.float8_e4m3fn:
        return _decode(FORMATS["e4m3"], dtype, device)
    return None
