"""The batch layer: which blocks of the output a program owns, and in what order."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


class Block(NamedTuple):
    batch: tl.tensor
    split: tl.tensor
    m: tl.tensor  # the first row, or in a grouped product a vector of them all
    n: tl.tensor  # the first column


@triton.jit
def program(BATCH: tl.constexpr) -> tl.tuple:
    """This program's number, and how many there are."""
    number, programs = tl.program_id(0), tl.num_programs(0)
    if not BATCH.flat_grid:
        number += programs * (tl.program_id(1) + tl.num_programs(1) * tl.program_id(2))
        programs *= tl.num_programs(1) * tl.num_programs(2)
    return number, programs


@triton.jit
def turns(sizes: tl.tuple, BATCH: tl.constexpr) -> tl.tensor:
    """How many blocks this program owns. Runs of `partition` blocks are dealt to the programs in a ring."""
    number, programs = program(BATCH)
    blocks = tl.cdiv(sizes.m, BATCH.block_m) * tl.cdiv(sizes.n, BATCH.block_n) * sizes.batches * sizes.splits
    ring = programs * BATCH.partition
    in_last_round = tl.minimum(tl.maximum(blocks % ring - number * BATCH.partition, 0), BATCH.partition)
    return blocks // ring * BATCH.partition + in_last_round


@triton.jit
def block(turn: tl.tensor, sizes: tl.tuple, BATCH: tl.constexpr) -> Block:
    """The block of this program's turn. Blocks are numbered by batch, then by K slice, then in the chosen order."""
    number, programs = program(BATCH)
    index = (turn // BATCH.partition * programs + number) * BATCH.partition + turn % BATCH.partition
    rows, cols = tl.cdiv(sizes.m, BATCH.block_m), tl.cdiv(sizes.n, BATCH.block_n)
    batch = tl.full((), 0, tl.int32)
    split = batch
    if BATCH.rank > 0 or BATCH.split:
        batch = index // (rows * cols)
        index = index % (rows * cols)
    if BATCH.split:
        split = batch % sizes.splits
        batch = batch // sizes.splits
    row, col = place(index, rows, cols, BATCH)
    return Block(batch, split, row * BATCH.block_m, col * BATCH.block_n)


@triton.jit
def place(index: tl.tensor, rows: tl.tensor, cols: tl.tensor, BATCH: tl.constexpr) -> tl.tuple:
    """The row and the column of a block among rows x cols of them."""
    if BATCH.by_columns:
        col, row = _walk(index, cols, rows, BATCH.swizzle)
    else:
        row, col = _walk(index, rows, cols, BATCH.swizzle)
    return row, col


@triton.jit
def _walk(index: tl.tensor, lines: tl.tensor, length: tl.tensor, SWIZZLE: tl.constexpr) -> tl.tuple:
    """Walks strips of SWIZZLE lines crosswise, so that blocks which run together share operands in the L2 cache.

    0  2  4  6
    1  3  5  7     3 lines of length 4, SWIZZLE = 2
    8  9 10 11
    """
    if SWIZZLE == 1:
        return index // length, index % length
    else:
        first = index // length // SWIZZLE * SWIZZLE
        height = tl.minimum(lines - first, SWIZZLE)
        within = index - first * length
        return first + within % height, within // height


@triton.jit
def wait_for_inputs() -> None:
    """Under a dependent launch, the launch before may still be writing any argument, or reading the output's memory."""
    gdc_wait()
    gdc_launch_dependents()
