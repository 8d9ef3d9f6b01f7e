"""Decoding by arithmetic and look-ups alone, for exported graphs.

ONNX can't read a tensor's bytes as another dtype, and torch 2.11 loses a constant tensor that a decomposition makes.
Every tensor here is laid out as (*batch, free, K).
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import UnavailableError
from ..torch_private import is_in_onnx_export
from .formats import Float, Format, Signed
from .scales import SCALE_KINDS, sub_bits
from .scheme import Scheme

Tensors = Mapping[str, Tensor]  # an operand's parts, by their names


class Factors(NamedTuple):
    """value = (number - zero) * step - offset"""

    step: Tensor
    zero: Tensor | None = None
    offset: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Factors":
        return Factors(function(self.step), *(x if x is None else function(x) for x in self[1:]))


def dequantize(parts: Tensors, scheme: Scheme, dtype: torch.dtype) -> Tensor:
    values, blocks = numbers(parts, scheme, dtype), finest(scheme).blocks(parts["codes"].dim())
    step, zero, offset = factors(parts, scheme, dtype).map(lambda x: spread(x, blocks, values.shape))
    values = (values if zero is None else values - zero) * step
    return values if offset is None else values - offset


def finest(scheme: Scheme) -> Scheme:
    """With the blocks that `factors` has an element for."""
    return scheme.by_sub_blocks() if scheme.format.sub else scheme


def numbers(parts: Tensors, scheme: Scheme, dtype: torch.dtype) -> Tensor:
    """What each code stands for."""
    format, dim = scheme.format, scheme.packed_dim
    if isinstance(format, Float) and parts["codes"].dtype == format.dtype:
        return parts["codes"].to(dtype)
    codes, *high = (_fields(parts[plane], bits, dim) for plane, bits in format.planes.items())
    codes = codes + high[0] * 2 ** format.planes["codes"] if high else codes
    if isinstance(format, Float):
        return _look_up(_float8_values(format, codes.device).to(dtype), codes)
    if format.table:
        return _look_up(torch.stack([codes.new_full((), value, dtype=dtype) for value in format.table]), codes)
    sign = 2 ** (format.bits - 1)
    return ((codes ^ sign) - sign if isinstance(format, Signed) else codes).to(dtype)


def factors(parts: Tensors, scheme: Scheme, dtype: torch.dtype) -> Factors:
    scale, zero = parts["scale"], parts["zero"].to(dtype) if "zero" in parts else None
    if SCALE_KINDS[scale.dtype].is_power_of_two:
        byte = torch.arange(256, dtype=torch.float64, device=scale.device)
        scale = _look_up(torch.where(byte < 255, 2 ** (byte - 127), math.nan).to(dtype), _fields(scale, 8, -1))
    if not scheme.format.sub:
        return Factors(scale.to(dtype), zero)
    sub, rank = parts["sub_scale"], scale.dim()
    blocks = [block // own for block, own in zip(scheme.blocks(rank), finest(scheme).blocks(rank), strict=True)]
    scale = spread(scale.to(dtype), blocks, sub.shape)
    if zero is None:
        return Factors(sub.to(dtype) * scale)
    both = _fields(sub[..., None], sub_bits(sub.dtype), -1).to(dtype)
    return Factors(both[..., 0] * scale, offset=both[..., 1] * spread(zero, blocks, sub.shape))


def spread(part: Tensor, blocks: Sequence[int], shape: Sequence[int]) -> Tensor:
    """What broadcasts to `shape`, from an element for each of its blocks."""
    for dim, (block, size) in enumerate(zip(blocks, shape, strict=True)):
        if block > 1 and part.shape[dim] > 1:
            copies = part.unsqueeze(dim + 1).expand(*part.shape[: dim + 1], block, *part.shape[dim + 1 :])
            part = copies.flatten(dim, dim + 1).narrow(dim, 0, size)
    return part


def bytes_of(numbers: Tensor, format: Format) -> Tensor:
    """The codes, packed along the last axis, of numbers that a format of integers or an 8-bit float holds exactly."""
    if isinstance(format, Float):
        info, size = torch.finfo(format.dtype), numbers.abs()
        binade = (size.clamp(min=info.tiny).log2() + 1 / 64).floor()  # clear of the logarithm's own error
        steps = (binade - math.log2(info.tiny) + size / 2**binade) / info.eps
        numbers = steps.round() + 128 * (numbers < 0)
    codes = (numbers.int() & 2**format.bits - 1).unflatten(-1, (-1, 8 // format.bits))
    return (codes * _powers(format.bits, codes.shape[-1], codes)).sum(-1, dtype=torch.int32).to(torch.uint8)


def _fields(words: Tensor, bits: int, dim: int) -> Tensor:
    if words.is_floating_point():
        if is_in_onnx_export():
            raise UnavailableError(f"ONNX can't read the bits of {words.dtype}; expected the same bytes as torch.uint8")
        words = words.view(torch.uint8)
    wide = words.movedim(dim, -1).to(torch.int64 if words.itemsize == 4 else torch.int32)
    if (count := 8 * words.itemsize // bits) == 1:
        return (wide & 2**bits - 1).movedim(-1, dim)
    powers = _powers(bits, count, wide)
    return (wide[..., None] & powers * (2**bits - 1)).div(powers, rounding_mode="trunc").flatten(-2).movedim(-1, dim)


def _powers(bits: int, count: int, like: Tensor) -> Tensor:
    return torch.stack([like.new_full((), 1 << bits * field) for field in range(count)])


def _look_up(table: Tensor, codes: Tensor) -> Tensor:
    return table.index_select(0, codes.flatten()).view(codes.shape)


def _float8_values(format: Float, device: torch.device) -> Tensor:
    info, codes = torch.finfo(format.dtype), torch.arange(128, dtype=torch.float64, device=device)
    power = (codes * info.eps).floor()
    sizes = (power.clamp(max=1) + codes * info.eps - power) * info.tiny * 2 ** (power - 1).clamp(min=0)
    is_infinite = sizes == 2.0 ** math.frexp(info.max)[1]  # e5m2 has a code for it, and e4m3 none
    sizes = torch.where(is_infinite, math.inf, torch.where(sizes <= info.max, sizes, math.nan))
    return torch.cat([sizes, -sizes])
