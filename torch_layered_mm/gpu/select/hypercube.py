"""The cube count plans: how the blocks of a product are dealt to a grid of programs."""

import math

from ...errors import InvalidConfigError, InvalidInputError
from ...integers import cdiv
from .refusal import Refusal
from .resources import resident_blocks
from .selection import Selection

Grid = tuple[int, int, int]

MAX_BLOCKS = 2**30  # block numbers are 32-bit
MAX_GRID_YZ = 65535
UNSORTED_IDS = 64  # up to here each block reads all the ids, a bit for each, and finds its own rows


def checked_count(blocks: int) -> int:
    if blocks > MAX_BLOCKS:
        raise InvalidInputError(
            f"lhs and rhs: the product has {blocks} blocks; the kernels expect at most {MAX_BLOCKS}"
        )
    return blocks


def grid(selection: Selection) -> Grid:
    problem = selection.problem
    rows, cols = cdiv(problem.m, selection.block[0]), cdiv(problem.n, selection.block[1])
    if problem.gathers_rows:
        return checked_count(slots(selection) * cols), 1, 1
    layers = problem.batches * selection.split_k
    runs = cdiv(checked_count(rows * cols * layers), selection.options.partition)
    if selection.cube_count == "flattened":
        return runs, 1, 1
    if selection.cube_count == "sm":
        return min(runs, persistent_programs(selection)), 1, 1
    if selection.cube_count == "spread":
        depth = max(1, round(runs ** (1 / 3)))
        height = max(1, math.isqrt(runs // depth))
        return cdiv(runs, height * depth), height, depth

    lines, length = (cols, rows) if selection.order.endswith("col") else (rows, cols)
    if max(lines, layers) > MAX_GRID_YZ:
        raise Refusal(
            InvalidConfigError,
            f"cube_count=from_problem needs a grid of {length} x {lines} x {layers}, and y and z stop at "
            f"{MAX_GRID_YZ}; use cube_count=flattened",
        )
    return cdiv(length, selection.options.partition), lines, layers


def slots(selection: Selection) -> int:
    """The most blocks of rows that a grouped product can have. Ids that are out of range count as one more expert."""
    ids, busy = selection.problem.m, min(selection.problem.m, selection.problem.batches + 1)
    return ids if ids <= UNSORTED_IDS else busy + (ids - busy) // selection.block[0]


def is_looped(selection: Selection) -> bool:
    """Whether a program may own other than exactly one block."""
    return selection.options.partition > 1 or selection.cube_count in ("sm", "spread")


def persistent_programs(selection: Selection) -> int:
    """As many as fit."""
    return selection.device.multiprocessors * resident_blocks(selection)
