"""Split-K: a block sums one slice of K, and stores that for `entries.reduce` to add up."""

import triton
import triton.language as tl

from .batch import Block


@triton.jit
def steps(block: Block, sizes: tl.tuple, DEPTH: tl.constexpr, BATCH: tl.constexpr) -> tl.tuple:
    """The K steps [first, last) of a block's slice."""
    first = block.split * sizes.slice_steps
    last = tl.cdiv(sizes.k, DEPTH)
    if BATCH.split:
        last = tl.minimum(first + sizes.slice_steps, last)
    return first, last


@triton.jit
def store(
    partials: tl.tensor, sums: tl.tensor, block: Block, sizes: tl.tuple, BATCH: tl.constexpr, OFFSETS: tl.constexpr
) -> None:
    pointers, mask = _locate(partials, block, block.split, sizes, BATCH, OFFSETS)
    tl.store(pointers, sums, mask=mask)


@triton.jit
def total(partials: tl.tensor, block: Block, sizes: tl.tuple, BATCH: tl.constexpr, OFFSETS: tl.constexpr) -> tl.tensor:
    """Adds the slices in their order, so that every run gives the same bits."""
    sums = tl.zeros((BATCH.block_m, BATCH.block_n), partials.dtype.element_ty)
    for first in range(0, sizes.splits, 8):
        for offset in tl.static_range(8):  # unrolled, so that the loads are in flight together
            pointers, mask = _locate(partials, block, first + offset, sizes, BATCH, OFFSETS)
            sums += tl.load(pointers, mask=mask & (first + offset < sizes.splits), other=0)
    return sums


@triton.jit
def _locate(
    base: tl.tensor, block: Block, split: tl.tensor, sizes: tl.tuple, BATCH: tl.constexpr, OFFSETS: tl.constexpr
) -> tl.tuple:
    """The pointers and the mask of a block in the contiguous (batches, splits, M, N) partial sums."""
    rows = block.m + tl.arange(0, BATCH.block_m)[:, None]
    cols = block.n + tl.arange(0, BATCH.block_n)[None, :]
    first_row = (tl.cast(block.batch, OFFSETS) * sizes.splits + split) * sizes.m
    return base + (first_row + rows) * sizes.n + cols, (rows < sizes.m) & (cols < sizes.n)
