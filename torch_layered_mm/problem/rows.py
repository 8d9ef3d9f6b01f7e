"""Classes of M. Every M of a class has one plan, so that a server neither plans nor compiles under load."""

import functools

from ..call.strategy import Strategy
from ..integers import cdiv, ceil_power_of_two
from .problem import MAX_EXTENT, Problem

INVARIANT_M = 64


@functools.lru_cache(maxsize=4096)
def class_of(m: int) -> int:
    """The largest M of its class: 1, 4, 8, … 256, 320, and then 384, 512, 768, 1024 and so on."""
    top = ceil_power_of_two(m)
    if m <= 256:
        return max(top, 4) if m > 1 else 1
    if m <= 320:
        return 320
    return min(top * 3 // 4 if m <= top * 3 // 4 else top, max(m, MAX_EXTENT))


def classes_up_to(m: int) -> list[int]:
    found = [1]
    while found[-1] < m:
        found.append(class_of(found[-1] + 1))
    return found


def planning_m(problem: Problem, forced: Strategy) -> int:
    """The M to choose a block for. 320 shares the kernel of 256."""
    if forced.batch_invariant:
        return INVARIANT_M
    if forced.multi_row and problem.m > 320 and not problem.gathers_rows:  # `adaptive` counts this very M's blocks
        return problem.m
    top = class_of(problem.m)
    if problem.gathers_rows:  # an expert's share, and more than one row as soon as two ids are likely to meet
        top = class_of(max(cdiv(top, problem.batches), min(top, 1 + 8 * (top - 1) // problem.batches, 2)))
    return 256 if top == 320 else top
