"""Decoding in PyTorch operations. Every tensor here is laid out as (*batch, free, K), and all have the same rank."""

import math

import torch
from torch import Tensor

from .formats import E8M0, Format
from .packing import as_bytes, unpack
from .scheme import Scheme
from .windows import Window, whole


def values_shape(codes: Tensor, scheme: Scheme) -> tuple[int, ...]:
    shape = list(codes.shape)
    shape[-2 if scheme.mn else -1] *= scheme.num_quants(codes.dtype)
    return tuple(shape)


def dequantize(
    codes: Tensor, scale: Tensor, zero: Tensor | None, scheme: Scheme, dtype: torch.dtype, window: Window | None = None
) -> Tensor:
    """(code - zero) * scale as a new tensor, computed in `dtype`: of the whole operand, or of any window of it."""
    window = window or whole(values_shape(codes, scheme))
    values = decode_codes(codes, scheme, dtype, window)
    if values.numel() == 0:
        return values

    # Each axis is cut into runs that share a scale, so that the scales broadcast and are not repeated for each value.
    runs = []
    for dim, (span, block) in enumerate(zip(window, scheme.blocks(codes.dim()), strict=True)):
        run, index = _runs(span, block, codes.device)
        runs.append(run)
        scale = _select(scale, dim, index)
        zero = None if zero is None else _select(zero, dim, index)
    grouped, scale = values, decode_scale(scale, dtype)
    for dim in reversed(range(codes.dim())):
        if runs[dim] is not None:
            grouped, scale = grouped.unflatten(dim, (-1, runs[dim])), scale.unsqueeze(dim + 1)
            zero = None if zero is None else zero.unsqueeze(dim + 1)
    if zero is not None:
        grouped.sub_(zero.to(dtype))
    grouped.mul_(scale)
    return values


def decode_codes(codes: Tensor, scheme: Scheme, dtype: torch.dtype, window: Window | None = None) -> Tensor:
    """The number that each code stands for, before its zero and scale, as a new tensor."""
    window = window or whole(values_shape(codes, scheme))
    dim = codes.dim() - (2 if scheme.mn else 1)
    count, span = scheme.num_quants(codes.dtype), window[dim]
    words = slice(span.start // count, (span.stop + count - 1) // count)
    values = _decode(codes[(*window[:dim], words, *window[dim + 1 :])], scheme.format, dim, dtype)
    length = span.stop - span.start
    return values if values.shape[dim] == length else values.narrow(dim, span.start % count, length)


def decode_scale(scale: Tensor, dtype: torch.dtype) -> Tensor:
    if scale.dtype not in E8M0:
        return scale.to(dtype)
    # The byte is a float32's exponent field, but for its two ends: 0 is a subnormal, and 0xFF is NaN, not inf.
    exponent = scale.view(torch.uint8).to(torch.int32)
    bits = (exponent << 23) | (((exponent == 0) | (exponent == 0xFF)).to(torch.int32) << 22)
    return bits.view(torch.float32).to(dtype)


def _decode(words: Tensor, format: Format, dim: int, dtype: torch.dtype) -> Tensor:
    if format.kind == "float":
        assert format.dtype is not None
        return as_bytes(words, dim).view(format.dtype).to(dtype)
    codes = unpack(words, format.bits, dim)
    if format.kind == "table":
        table = torch.tensor(format.table, dtype=dtype, device=words.device)
        index = codes.movedim(dim, -1).to(torch.int32)
        return table.index_select(0, index.flatten()).view(index.shape).movedim(-1, dim)
    if format.kind == "signed":
        codes = codes.view(torch.int8)
        if format.bits < 8:
            sign = 1 << format.bits - 1
            codes = codes.bitwise_xor_(sign).sub_(sign)
    return codes.to(dtype)


def _runs(span: slice, block: int, device: torch.device) -> tuple[int | None, slice | Tensor]:
    """The length of the runs in a span that share a block (None if no cut is needed), and the block of each run."""
    if block <= 1:
        return None, span if block else slice(0, 1)
    first, last = span.start // block, (span.stop - 1) // block
    if first == last:
        return None, slice(first, first + 1)
    run = math.gcd(block, span.start, span.stop)
    if run == block:
        return run, slice(first, last + 1)
    return run, torch.arange(span.start, span.stop, run, device=device) // block


def _select(part: Tensor, dim: int, index: slice | Tensor) -> Tensor:
    if part.shape[dim] == 1:
        return part
    if isinstance(index, slice):
        return part.narrow(dim, index.start, index.stop - index.start)
    return (part.view(torch.uint8) if part.dtype in E8M0 else part).index_select(dim, index)
