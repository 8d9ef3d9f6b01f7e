"""A quantized tensor as one run of bytes, for sending between ranks, and blank ones to receive it in."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..quant.parts import Parts, refusal

_ALIGNMENT = 8  # bytes, so that a part of any dtype can be viewed where it lies


def to_bytes(parts: Parts) -> Tensor:
    flat = (part.detach().contiguous().view(-1).view(torch.uint8) for part in parts.tensors.values())
    return torch.cat([F.pad(run, (0, gap)) if (gap := -len(run) % _ALIGNMENT) else run for run in flat])


def from_bytes(data: Tensor, like: Parts) -> Parts:
    """Views of what `to_bytes` gave for parts of the same shapes."""
    start = 0

    def take(part: Tensor) -> Tensor:
        nonlocal start
        run = data[start : start + part.nbytes]
        start += len(run) + -len(run) % _ALIGNMENT
        return run.view(part.dtype).view(part.shape)

    return like.map(take)


def fill(target: Parts, source: Parts) -> None:
    """Autograd isn't told: FSDP refills a weight, with the same values, while a backward pass holds it."""
    for into, part in zip(target.tensors.values(), source.tensors.values(), strict=True):
        into.data.copy_(part)


def zeros(like: Parts, shape: Sequence[int], *, broadcast: bool) -> Parts:
    """Parts of the same scheme for another shape. With `broadcast`, a part that is shared along an axis stays so."""
    if len(shape) != like.rank or any(size % like.per_unit(axis) for axis, size in enumerate(shape)):
        raise refusal(f"shape {tuple(shape)} is not whole words of {like.scheme} in {like.rank} dimensions")
    if like.order is not None and shape[like.k_axis] != len(like.order):
        raise refusal("K is stored in an order of its own, so its size can't change")

    def blank(name: str, part: Tensor) -> Tensor:
        sizes = zip(part.shape, like.extents(name, like.shape), like.extents(name, shape), strict=True)
        return part.new_zeros([1 if broadcast and size == 1 < old else new for size, old, new in sizes])

    return like.map(Tensor.detach).with_own_scalars().map_axes(blank).in_fast_layout()


def room_for_rows(like: Parts, shape: Sequence[int]) -> Parts:
    """Zeros that the rows of `like` can be copied into, even if they all share a scale."""
    blank, scheme = zeros(like, shape, broadcast=True), like.scheme
    if (
        like.blocks != (0, like.blocks[-1])
        or like.k_dim != -1
        or scheme.mn
        or scheme.format.sub
        or shape[1] != like.shape[1]
        or not shape[1]
    ):
        return blank
    groups = torch.arange(shape[1], device=like.codes.device) // (like.blocks[1] or shape[1])
    zero = None if like.zero is None else like.lift(like.zero).expand(like.with_exact_scale().scale.shape)[:, groups]
    codes = scheme.format.encode(torch.zeros_like(groups[None]).float(), zero, False)
    row = scheme.format.pack(codes, store=like.codes.dtype)
    shared = like.with_tensors(**row).map(lambda part: part.detach().clone())
    is_zero = like.codes.is_meta or not shared.dense(torch.float32).any()
    return shared.with_tensors(**{name: x.repeat(shape[0], 1) for name, x in row.items()}) if is_zero else blank


def padded(parts: Parts, shape: Sequence[int]) -> Parts:
    """A copy that is longer at the end of some axes, with zero bits there. Its parts' shapes follow from `shape`."""
    result = zeros(parts, shape, broadcast=False)
    if 0 not in parts.shape:
        paste(result, parts, (0,) * parts.rank)
    return result


def paste(target: Parts, source: Parts, starts: Sequence[int]) -> None:
    """Writes `source` into a tensor from `zeros` with no broadcast part, at a corner of its words and blocks."""

    def window(name: str, part: Tensor) -> Tensor:
        spans = zip(part.shape, target.extents(name, starts), target.extents(name, source.shape), strict=True)
        return part[tuple(slice(None) if whole == 1 else slice(at, at + size) for whole, at, size in spans)]

    fill(target.map_axes(window), source)
