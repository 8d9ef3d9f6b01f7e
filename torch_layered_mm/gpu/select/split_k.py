"""When to split K among blocks."""

from dataclasses import replace

from ...integers import cdiv
from ...problem.problem import Problem
from .resources import block_count_of, blocks_per_sm, resident_blocks
from .selection import THIN, Selection


def split_count(m: int, selection: Selection) -> int:
    """Into how many slices K is cut, to fill the card. All their blocks are resident at once."""
    blocks, steps = block_count_of(m, selection), cdiv(selection.problem.k, selection.depth)
    if (
        selection.algorithm.is_baseline
        or selection.algorithm.reader.is_specialized
        or selection.warp_split > 1
        or steps < 4
    ):
        return 1
    resident = min(blocks_per_sm(selection), resident_blocks(replace(selection, split_k=2)))
    slots = resident * selection.device.multiprocessors
    if min(selection.block[:2]) > THIN:
        return general_split(m, selection.problem, blocks, slots)
    return cdiv(steps, max(cdiv(steps, min(max(slots // blocks, 1), 128)), 2))


def general_split(m: int, problem: Problem, blocks: int, slots: int) -> int:
    """As many slices as fit in one wave, while the partial sums stay small beside the operands."""
    return max(1, min(slots // max(blocks, 1), problem.k // (8 * max(min(m, problem.n), 64))))
