"""The global layer: the K loop of one block of the output."""

import triton
import triton.language as tl

from . import readers, stage, tile
from .readers import Source


@triton.jit
def accumulate(left: Source, right: Source, first: tl.tensor, last: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The scaled sum of left @ right.T over K steps [first, last)."""
    LEFT: tl.constexpr = BLOCK.left.reader
    RIGHT: tl.constexpr = BLOCK.right.reader
    DEPTH: tl.constexpr = BLOCK.tile.depth
    total = tile.zeros(BLOCK.tile)
    if BLOCK.left.stage.scaling == "product" or BLOCK.right.stage.scaling == "product":
        total = total.to(BLOCK.tile.total)
    elif BLOCK.tile.opaque_zeros:
        total = tile.opaque(total, left.k)

    cursors = readers.begin(left, first * DEPTH, LEFT), readers.begin(right, first * DEPTH, RIGHT)
    if BLOCK.prefetch:
        held, cursors = _fetch(left, right, cursors, first * DEPTH, BLOCK)
    for step in tl.range(first, last, num_stages=BLOCK.stages):
        if BLOCK.prefetch:
            fetched = held
            held, cursors = _fetch(left, right, cursors, (step + 1) * DEPTH, BLOCK)
        else:
            fetched, cursors = _fetch(left, right, cursors, step * DEPTH, BLOCK)
        if BLOCK.tile.scaled is not None:
            total = tile.multiply_scaled(total, fetched[0], fetched[1], BLOCK.tile)
        else:
            total = stage.step(total, fetched[0], fetched[1], left.k - step * DEPTH, BLOCK)

    total = tile.finish(total, BLOCK.tile)
    return stage.scaled(total, _total_scale(left, BLOCK.left), _total_scale(right, BLOCK.right), "total", BLOCK)


@triton.jit
def _fetch(left: Source, right: Source, cursors: tl.tuple, k: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    fetched = (
        readers.fetch(left, cursors[0], k, BLOCK.left.stage, BLOCK.left.reader),
        readers.fetch(right, cursors[1], k, BLOCK.right.stage, BLOCK.right.reader),
    )
    return fetched, (
        readers.advance(left, cursors[0], BLOCK.left.reader),
        readers.advance(right, cursors[1], BLOCK.right.reader),
    )


@triton.jit
def _total_scale(source: Source, OPERAND: tl.constexpr) -> tl.tensor:
    """A scale that covers all of K is read once, after the loop."""
    scale = tl.full((), 0, tl.int32)
    if OPERAND.stage.scaling == "total":
        scale = readers.load_part(source, source.scale, scale, OPERAND.reader, OPERAND.reader.scale)
    return scale
