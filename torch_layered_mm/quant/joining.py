"""Joins quantized tensors without decoding them."""

import dataclasses
import math
from collections.abc import Sequence

import torch

from .levels import in_one_level
from .part_table import PARTS, covering
from .parts import Parts, refusal, same_values
from .scales import decode_scale
from .scheme import Scheme


def concatenated(pieces: Sequence[Parts], axis: int) -> Parts:
    """Joins tensors of one scheme along an axis. Every seam lies between blocks."""
    first = pieces[0]
    for piece in pieces[1:]:
        _check_alike(first, piece, axis)
    pieces = [piece for piece in pieces if piece.shape[axis]] or [first]
    first, sizes = pieces[0], [piece.shape[axis] for piece in pieces]
    if len(pieces) == 1:
        return first.map(torch.clone)
    if axis == first.k_axis and first.order is not None:
        raise refusal("K is stored in an order of its own, so it can't be joined")

    def shared(name: str) -> bool:
        return all(same_values(first.tensors.get(name), piece.tensors.get(name)) for piece in pieces[1:])

    block = first.blocks[axis]
    if block == 0 and not all(map(shared, covering("block"))):  # each piece brings a block of its own
        if all(size == sizes[0] for size in sizes[:-1]) and sizes[-1] <= sizes[0]:
            pieces = [piece.with_block(axis, sizes[0]) for piece in pieces]
        elif axis != first.k_axis:
            pieces = [piece.refined(axis) for piece in pieces]
        else:
            raise refusal(f"pieces of sizes {sizes} along K each have one scale, which makes uneven groups")
        first = pieces[0]
    elif block and any(size % block for size in sizes[:-1]):
        raise refusal(f"pieces of sizes {sizes} along dim {axis} would split a group of {block} of {first.scheme}")

    joined = {}
    for name, part in first.tensors.items():
        is_one_for_all = PARTS[name].covers == "position" or not first.covers(name, axis)
        if PARTS[name].covers == "row" and is_one_for_all and not shared(name):
            raise refusal("pieces with different global scales can't be joined along K")
        if is_one_for_all or (PARTS[name].covers == "row" and part.dim() == 0 and shared(name)):
            joined[name] = part.clone()
            continue
        parts = [piece.lift(piece.tensors[name]) for piece in pieces]
        shape = list(torch.broadcast_shapes(*((*part.shape[:axis], 1, *part.shape[axis + 1 :]) for part in parts)))
        for at, piece in enumerate(pieces):
            shape[axis] = piece.extents(name, piece.shape)[axis]
            parts[at] = parts[at].expand(shape)
        joined[name] = torch.cat(parts, axis)
    return first._replace(tensors=joined).in_fast_layout()


def joinable(pieces: Sequence[Parts]) -> list[Parts] | None:
    """The same (…, N, K) values in one scheme, with blocks that end where the rows do.

    None if they have no scheme in common.
    """
    kinds = {(piece.scheme, *(part.dtype for part in piece.tensors.values())) for piece in pieces}
    if len(kinds) > 1:
        pieces = list(map(in_one_level, pieces))
        if not all(map(_counts_steps, pieces)):
            return None
        pieces = _as_unsigned(pieces)
    axis = pieces[0].rank - 2
    block = pieces[0].blocks[axis]
    if block == 0 and len({piece.shape[axis] for piece in pieces}) == 1:
        return [piece.with_block(axis, piece.shape[axis]) for piece in pieces]
    is_whole = block and not any(piece.shape[axis] % block for piece in pieces)
    return [piece if is_whole else piece.refined(axis) for piece in pieces]


def _counts_steps(parts: Parts) -> bool:
    format = parts.scheme.format
    is_plain = parts.global_scale is None and parts.order is None and parts.blocks[-2] == 1 and not parts.scheme.mn
    return is_plain and format.unit is not None


def _as_unsigned(pieces: Sequence[Parts]) -> list[Parts]:
    formats = [piece.scheme.format for piece in pieces]
    bits = max(format.bits if format.is_integer else 8 for format in formats)
    scheme = Scheme(f"uint{bits}", (1, math.gcd(*(piece.blocks[-1] for piece in pieces))))

    def widened(piece: Parts) -> Parts:
        format, k = piece.scheme.format, piece.shape[-1]
        step, lowest = format.unit or 1, format.range()[0]
        values = format.decode(format.unpack(piece.tensors, piece.rank - 1), piece.rank - 1, torch.float16)
        codes = values.sub_(lowest).div_(step).to(torch.uint8)
        groups = torch.arange(0, k, scheme.block[1] or k, device=codes.device) // (piece.blocks[-1] or k)
        scale = decode_scale(piece.scale, torch.float32) * step
        zero = torch.full_like(scale, -lowest / step) + (0 if piece.zero is None else piece.zero)
        return Parts({**scheme.format.pack(codes), "scale": scale[..., groups], "zero": zero[..., groups]}, scheme, -1)

    return [widened(piece) for piece in pieces]


def _check_alike(first: Parts, other: Parts, axis: int) -> None:
    def describe(parts: Parts) -> str:
        sizes = tuple("*" if at == axis else size for at, size in enumerate(parts.shape))
        dtypes = ", ".join(f"{name} {part.dtype}" for name, part in parts.tensors.items())
        return f"{dataclasses.replace(parts.scheme, preset=None)} along dim {parts.k_dim}, of shape {sizes} ({dtypes})"

    if describe(first) != describe(other):
        raise refusal(f"{describe(first)} can't be joined with {describe(other)}")
    if not same_values(first.order, other.order):
        raise refusal("pieces that store K in different orders can't be joined")
