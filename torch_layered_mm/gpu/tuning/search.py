"""The search for a problem's fastest plan. Blocks are tried first, then knobs."""

import time
from collections.abc import Callable

from ...call.strategy import Strategy
from ...errors import LayeredError
from ...problem.problem import Problem
from ..planner import Plan, plan
from ..target.device import Device
from . import candidates

WORTH_SWITCHING = 0.98  # a smaller gain is noise


def search(
    problem: Problem, device: Device, tf32: bool, timed: Callable[[Plan], float], deadline: float
) -> tuple[Strategy, dict[Strategy, float]]:
    """The winner, and the time of each plan that was tried, the heuristic's first."""
    best, seconds = plan(problem, Strategy(), device, tf32), deadline - time.monotonic()
    timings = {best.strategy: timed(best)}
    for others, left in ((candidates.other_shapes, 0.4), (candidates.other_knobs, 0.1), (candidates.other_knobs, 0)):
        for strategy in others(problem, best.selection):
            if time.monotonic() > deadline - left * seconds:
                break
            if problem.grouping and strategy.option_against_grouping():
                continue
            try:
                other = plan(problem, strategy, device, tf32)
                if other.strategy in timings:
                    continue
                timings[other.strategy] = timed(other)
            except LayeredError:
                continue  # this card or this problem can't have it
            if timings[other.strategy] < WORTH_SWITCHING * timings[best.strategy]:
                best = other
    return best.strategy, timings
