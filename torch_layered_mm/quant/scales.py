"""The kinds of scale. A scale's dtype says which it is."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .dtypes import E8M0, FLOATS

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class ScaleKind(NamedTuple):
    name: str  # by which each device's table has its decoder
    dtype: torch.dtype  # that says what its bits mean
    stored_as: torch.dtype  # by `quantize`, and wherever PyTorch can't index or export the other
    decode: Callable[[Tensor, torch.dtype], Tensor]
    # The least positive scale that is at least the wanted one, so that no value is clipped. It is not finite where
    # the wanted one is not, or is too large.
    round_up: Callable[[Tensor, torch.dtype], Tensor]
    needs: tuple[str, ...] = ()  # the parts that `quantize` makes beside it
    is_power_of_two: bool = False  # and so is never 0


def _round_float_up(wanted: Tensor, dtype: torch.dtype) -> Tensor:
    info = torch.finfo(dtype)
    # The narrow types need their subnormals. Those of the wide ones may be flushed to zero, and are left out.
    floor = info.tiny * info.eps if info.tiny > 1e-30 else max(info.tiny, torch.finfo(wanted.dtype).tiny)
    wanted = wanted.clamp(min=floor)
    if wanted.dtype == dtype:
        return wanted
    scale = wanted.to(dtype)
    return (scale.view(_BITS[dtype.itemsize]) + (scale.to(wanted.dtype) < wanted)).view(dtype)


def _round_e4m3_up(wanted: Tensor, dtype: torch.dtype) -> Tensor:
    return _round_float_up(wanted.clamp(max=torch.finfo(dtype).max), dtype)


def _decode_e8m0(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """The byte is a float32's exponent field, but for its two ends: 0 is a subnormal, and 0xFF is NaN, not inf."""
    exponent = scale.view(torch.uint8).to(torch.int32)
    bits = (exponent << 23) | (((exponent == 0) | (exponent == 0xFF)).to(torch.int32) << 22)
    return bits.view(torch.float32).to(dtype)


def _round_e8m0_up(wanted: Tensor, dtype: torch.dtype) -> Tensor:
    bits = wanted.to(torch.float32).abs().view(torch.int32)
    return ((bits >> 23) + (bits & 0x7FFFFF != 0)).clamp_(1, 0xFF).to(dtype)


_E4M3 = torch.float8_e4m3fn
SCALE_KINDS = {
    **{dtype: ScaleKind("float", dtype, dtype, Tensor.to, _round_float_up) for dtype in FLOATS},
    # It spans too few powers of two to be a scale by itself.
    _E4M3: ScaleKind("e4m3", _E4M3, _E4M3, Tensor.to, _round_e4m3_up, needs=("global_scale",)),
    **dict.fromkeys(
        E8M0, ScaleKind("e8m0", torch.float8_e8m0fnu, torch.uint8, _decode_e8m0, _round_e8m0_up, is_power_of_two=True)
    ),
}


def decode_scale(scale: Tensor, dtype: torch.dtype) -> Tensor:
    return SCALE_KINDS[scale.dtype].decode(scale, dtype)


def sub_bits(dtype: torch.dtype) -> int:
    """Of each of the two unsigned factors in a sub-scale, or 0 if it is one signed factor."""
    return 0 if dtype == torch.int8 else 4 * dtype.itemsize


def sub_factors(sub_scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The scale's and the zero's."""
    if not (bits := sub_bits(sub_scale.dtype)):
        return sub_scale.to(dtype), None
    return (sub_scale & 2**bits - 1).to(dtype), (sub_scale >> bits & 2**bits - 1).to(dtype)


def as_sub_scale(factor: Tensor, of_zero: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The inverse of `sub_factors`."""
    return (factor.int() if of_zero is None else factor.int() | of_zero.int() << sub_bits(dtype)).to(dtype)


def round_scale_up(wanted: Tensor, dtype: torch.dtype) -> Tensor:
    return SCALE_KINDS[dtype].round_up(wanted, dtype)


def as_stored(scale: Tensor) -> Tensor:
    dtype = SCALE_KINDS[scale.dtype].stored_as
    return scale if scale.dtype == dtype else scale.view(dtype)


def largest_scale(top: float, values: torch.dtype, dtype: torch.dtype) -> float:
    """The greatest scale of a float `dtype` that leaves `top` finite in the dtype of the values; inf if all do."""
    limit, info = torch.finfo(values).max / top, torch.finfo(dtype)
    step = math.ldexp(info.eps, math.frexp(limit)[1] - 1)
    return math.inf if limit > info.max else limit // step * step
