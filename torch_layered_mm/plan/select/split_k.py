"""When to split K among blocks."""

from ...integers import cdiv
from ..problem.problem import Problem
from .resources import blocks_per_sm
from .selection import THIN, Selection


def split_count(m: int, selection: Selection) -> int:
    """Into how many slices K is cut, to fill the card."""
    problem, device = selection.problem, selection.device
    blocks = max(problem.batches * cdiv(m, selection.block[0]) * cdiv(problem.n, selection.block[1]), 1)
    steps = cdiv(problem.k, selection.depth)
    if selection.algorithm.is_baseline or selection.algorithm.reader.is_specialized or steps < 4:
        return 1
    slots = blocks_per_sm(selection) * device.multiprocessors
    if min(selection.block[:2]) > THIN:
        return general_split(m, problem, blocks, slots)
    return cdiv(steps, max(steps // min(cdiv(slots, blocks), 128), 2))


def general_split(m: int, problem: Problem, blocks: int, slots: int) -> int:
    """As many slices as fit in one wave, while the partial sums stay small beside the operands."""
    return max(1, min(slots // max(blocks, 1), problem.k // (8 * max(min(m, problem.n), 64))))
