"""Decoding in PyTorch operations. Every tensor here is laid out as (*batch, free, K), and all have the same rank."""

import torch
from torch import Tensor

from ..integers import cdiv
from .dtypes import E8M0
from .formats import Format
from .packing import unpack
from .scheme import Scheme
from .windows import Runs, Window, whole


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
    runs = Runs(window, scheme.blocks(codes.dim()))
    split = runs.split(values)
    if zero is not None:
        split.sub_(runs.select(zero).to(dtype))
    split.mul_(decode_scale(runs.select(scale.view(torch.uint8) if scale.dtype in E8M0 else scale), dtype))
    return values


def decode_codes(codes: Tensor, scheme: Scheme, dtype: torch.dtype, window: Window | None = None) -> Tensor:
    """The number that each code stands for, before its zero and scale, as a new tensor."""
    window = window or whole(values_shape(codes, scheme))
    dim = codes.dim() - (2 if scheme.mn else 1)
    count, span = scheme.num_quants(codes.dtype), window[dim]
    words = slice(span.start // count, cdiv(span.stop, count))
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
    codes = unpack(words, format.bits, dim, signed=format.kind == "signed")
    if format.kind == "table":
        table = torch.tensor(format.table, dtype=dtype, device=words.device)
    elif format.kind == "float":
        assert format.dtype is not None
        if not codes.is_cpu:
            return codes.view(format.dtype).to(dtype)
        table = torch.arange(256, dtype=torch.uint8, device="cpu").view(format.dtype).to(dtype)  # beats ATen's cast
    else:
        return codes.to(dtype)
    index = codes.movedim(dim, -1).to(torch.int32)
    return table.index_select(0, index.flatten()).view(index.shape).movedim(-1, dim)
