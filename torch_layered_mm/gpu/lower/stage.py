"""The stage layer's config: how one operand's stored data becomes values in the register dtype."""

import functools
from collections.abc import Callable

import torch

from ...problem.problem import OperandLayout
from ...quant.dtypes import HALVES, wide
from ...quant.formats import FORMATS, Format
from ...quant.scales import sub_bits
from ..select.dtypes import decodes_fused, decodes_in_halves, has_ptx_decoder, stored_as
from ..target.device import Device
from . import ptx
from .config import DecodeConfig, StageConfig

_OWN_DECODERS = ("e4m3", "e5m2", "e2m1")  # in kernels/decode.py, where the others share their kind's
_BYTE_FORMATS = {format.dtype: format for format in FORMATS.values() if format.bits == 8 and format.dtype}


def stage_config(side: OperandLayout, register: torch.dtype, scaling: str | None, device: Device) -> StageConfig:
    if scaling == "native":
        return StageConfig(register, scaling=scaling)
    format = side.format or (_BYTE_FORMATS.get(side.data.dtype) if register.is_floating_point else None)
    if format is None or stored_as(side, register) or side.virtual:
        return StageConfig(register, scaling=scaling, scale_decode=_scale_decode(side, wide(register), device))

    if register == torch.int8:  # each code goes to the top of a byte, which multiplies it
        decode = DecodeConfig("top_bits", format.bits, (), None, register)
        scale_decode = _scale_decode(side, torch.float32, device)
        return StageConfig(register, decode, scaling=scaling, scale_decode=scale_decode, unit=2.0 ** (format.bits - 8))

    has_ptx = has_ptx_decoder(side, register, scaling, device) and ptx.decoder(format, register, device) is not None
    is_narrow = has_ptx and decodes_in_halves(side, register, scaling, device)
    form = _form(side, register, scaling, is_narrow) if has_ptx else "value"
    return StageConfig(
        register,
        _decode(format, register if has_ptx else torch.float32, device, form),
        packed_rows=side.packed_axis == -2 and side.num_quants > 1,
        arithmetic=register if is_narrow else wide(register),
        add=ptx.add(register) if is_narrow else None,
        multiply=ptx.multiply(register) if is_narrow else None,
        multiply_add=ptx.multiply_add(register) if form == "upright" else None,
        scaling=scaling,
        scale_decode=_scale_decode(side, register if is_narrow and scaling == "operand" else wide(register), device),
        sub_bits=sub_bits(format.sub_dtype) if format.sub else 0,
        is_fused=form == "fused",
    )


def _form(side: OperandLayout, register: torch.dtype, scaling: str | None, is_narrow: bool) -> ptx.Form:
    """Of the PTX decoder."""
    if not is_narrow:
        return "fused" if decodes_fused(side, scaling) else "value"
    if side.zero and side.zero.dtype == register and scaling == "operand":
        return "upright"
    return "biased" if side.zero and side.zero.dtype == torch.uint8 else "value"


def decodes_zero_code(side: OperandLayout) -> bool:
    """Whether the zero bits that stand in past the end of K decode to 0."""
    return side.format is None or side.format.zero_bits_are_zero


def _decode(format: Format, dtype: torch.dtype, device: Device, form: ptx.Form = "value") -> DecodeConfig:
    decoder = format.name if format.name in _OWN_DECODERS else format.kind
    instructions, high_bits = ptx.decoder(format, dtype, device, form), format.planes.get("high_codes", 0)
    return DecodeConfig(decoder, format.bits, format.table, instructions, dtype, high_bits)


def _scale_decode(side: OperandLayout, dtype: torch.dtype, device: Device) -> DecodeConfig | None:
    decoder = _SCALE_DECODERS[side.scale_kind.name] if side.scale_kind else None
    return None if decoder is None else decoder(dtype if dtype in HALVES else torch.float32, device)


_SCALE_DECODERS: dict[str, Callable[[torch.dtype, Device], DecodeConfig] | None] = {
    "float": None,
    "e4m3": functools.partial(_decode, FORMATS["e4m3"]),
    "e8m0": lambda dtype, device: DecodeConfig("e8m0", 8, (), None, dtype),
}
