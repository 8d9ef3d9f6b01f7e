"""Scales in their stored dtypes."""

import math

import torch
from torch import Tensor

from .dtypes import E8M0

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def decode_scale(scale: Tensor, dtype: torch.dtype) -> Tensor:
    if scale.dtype not in E8M0:
        return scale.to(dtype)
    # The byte is a float32's exponent field, but for its two ends: 0 is a subnormal, and 0xFF is NaN, not inf.
    exponent = scale.view(torch.uint8).to(torch.int32)
    bits = (exponent << 23) | (((exponent == 0) | (exponent == 0xFF)).to(torch.int32) << 22)
    return bits.view(torch.float32).to(dtype)


def round_scale_up(wanted: Tensor, dtype: torch.dtype) -> Tensor:
    """The least positive scale of a dtype that is at least `wanted`, so that no value is clipped.

    It is not finite where `wanted` is not, or is too large.
    """
    if dtype in E8M0:
        bits = wanted.to(torch.float32).abs().view(torch.int32)
        return ((bits >> 23) + (bits & 0x7FFFFF != 0)).clamp_(1, 0xFF).to(torch.uint8)
    info = torch.finfo(dtype)
    # The narrow types need their subnormals. Those of the wide ones may be flushed to zero, and are left out.
    floor = info.tiny * info.eps if info.tiny > 1e-30 else max(info.tiny, torch.finfo(wanted.dtype).tiny)
    wanted = wanted.clamp(min=floor, max=info.max if dtype == torch.float8_e4m3fn else None)
    scale = wanted.to(dtype)
    return (scale.view(_BITS[dtype.itemsize]) + (scale.to(wanted.dtype) < wanted)).view(dtype)


def largest_scale(top: float, values: torch.dtype, dtype: torch.dtype) -> float:
    """The greatest scale of a float `dtype` that leaves `top` finite in the dtype of the values; inf if all do."""
    limit, info = torch.finfo(values).max / top, torch.finfo(dtype)
    step = math.ldexp(info.eps, math.frexp(limit)[1] - 1)
    return math.inf if limit > info.max else limit // step * step
