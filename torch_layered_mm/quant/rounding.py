"""Rounding to codes and to scales."""

import itertools
import math

import torch
from torch import Tensor

from .dtypes import E8M0
from .formats import Format

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def code_range(format: Format, symmetric_range: bool) -> tuple[float, float]:
    if format.kind == "unsigned":
        return 0, format.largest
    return -format.largest - (format.kind == "signed" and not symmetric_range), format.largest


def round_values(scaled: Tensor, zero: Tensor | None, format: Format, symmetric_range: bool) -> Tensor:
    """The nearest number that a code stands for, less the zero point. `scaled` is overwritten."""
    if format.kind == "table":
        codes, index = _nearest(scaled, format)
        return scaled.new_tensor([format.table[code] for code in codes])[index]
    rounded = _round(scaled, zero, format, symmetric_range).to(scaled.dtype)
    return rounded if zero is None else rounded.sub_(zero)


def round_codes(scaled: Tensor, zero: Tensor | None, format: Format, symmetric_range: bool) -> Tensor:
    """The nearest code, with ties to even, as one uint8 each. `scaled` is overwritten."""
    if format.kind == "table":
        codes, index = _nearest(scaled, format)
        return scaled.new_tensor(codes, dtype=torch.uint8)[index]
    rounded = _round(scaled, zero, format, symmetric_range)
    return (rounded.to(torch.int8) if format.kind == "signed" else rounded.to(format.dtype or torch.uint8)).view(
        torch.uint8
    )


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


def _round(scaled: Tensor, zero: Tensor | None, format: Format, symmetric_range: bool) -> Tensor:
    bottom, top = code_range(format, symmetric_range)
    if format.kind == "float":
        return scaled.clamp_(bottom, top).to(format.dtype)
    scaled.round_()
    return (scaled if zero is None else scaled.add_(zero)).clamp_(bottom, top)


def _nearest(scaled: Tensor, format: Format) -> tuple[list[int], Tensor]:
    """A table's codes in the order of their values, and the place among them of each nearest value."""
    codes = [format.table.index(value) for value in sorted(set(format.table))]
    pairs = list(itertools.pairwise(codes))
    middles = scaled.new_tensor([(format.table[below] + format.table[above]) / 2 for below, above in pairs])
    ties = scaled.new_tensor([math.inf if below % 2 == 0 else -math.inf for below, _ in pairs])
    bounds = torch.minimum(middles, torch.nextafter(middles, ties))  # a tie goes up if the code below is odd
    return codes, torch.bucketize(scaled.contiguous(), bounds, out_int32=True)
