"""The plan that a call gets: the forced one, else a tuned one that is still legal, else the heuristic's."""

import contextlib
from dataclasses import replace

from ...call.strategy import CPU_PRECISIONS, Strategy
from ...errors import LayeredError
from ...problem.problem import Problem
from ..planner import Plan, plan
from ..target.device import Device
from . import table


def choose_plan(problem: Problem, strategy: Strategy, device: Device, tf32: bool = False) -> Plan:
    """`tf32` is whether PyTorch's setting allows it."""
    if strategy.precision in CPU_PRECISIONS:
        strategy = replace(strategy, precision=None)
    if strategy == Strategy(precision=strategy.precision) and problem.writer is None:
        tuned = table.look_up(device, table.key(problem, strategy.precision, tf32))
        # The table doesn't tell alignments apart, so its choice may not suit this call.
        with contextlib.suppress(LayeredError):
            if tuned is not None and not (problem.grouping and tuned.option_against_grouping()):
                chosen = plan(problem, replace(tuned, precision=strategy.precision), device, tf32)
                return replace(chosen, reason="it won in the tuning table")
    return plan(problem, strategy, device, tf32)
