"""Joins quantized tensors without decoding them."""

import dataclasses
from collections.abc import Sequence

import torch

from .parts import COVERS, FACTORS, Parts, refusal, same_values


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
        return all(same_values(getattr(first, name), getattr(piece, name)) for piece in pieces[1:])

    block = first.blocks[axis]
    if block == 0 and not all(
        shared(name) for name in COVERS if COVERS[name] == "block"
    ):  # each piece brings a block of its own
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
    for name in ("codes", *FACTORS):
        part = getattr(first, name)
        if part is None:
            continue
        is_one_for_all = not first.unit(name, axis)
        if COVERS[name] == "row" and is_one_for_all and not shared(name):
            raise refusal("pieces with different global scales can't be joined along K")
        if is_one_for_all or (COVERS[name] == "row" and part.dim() == 0 and shared(name)):
            joined[name] = part.clone()
            continue
        parts = [piece.lift(getattr(piece, name)) for piece in pieces]
        shape = list(torch.broadcast_shapes(*((*part.shape[:axis], 1, *part.shape[axis + 1 :]) for part in parts)))
        for at, piece in enumerate(pieces):
            shape[axis] = piece.extents(name, piece.shape)[axis]
            parts[at] = parts[at].expand(shape)
        joined[name] = torch.cat(parts, axis)
    return first._replace(**joined, order=None if first.order is None else first.order.clone()).in_fast_layout()


def _check_alike(first: Parts, other: Parts, axis: int) -> None:
    def describe(parts: Parts) -> str:
        sizes = tuple("*" if at == axis else size for at, size in enumerate(parts.shape))
        dtypes = ", ".join(f"{name} {part.dtype}" for name, part in parts.tensors().items())
        return f"{dataclasses.replace(parts.scheme, preset=None)} along dim {parts.k_dim}, of shape {sizes} ({dtypes})"

    if describe(first) != describe(other):
        raise refusal(f"{describe(first)} can't be joined with {describe(other)}")
    if not same_values(first.order, other.order):
        raise refusal("pieces that store K in different orders can't be joined")
