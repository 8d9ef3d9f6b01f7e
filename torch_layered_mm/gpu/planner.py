"""Problem, strategy and device to `Plan`."""

from dataclasses import dataclass

from ..call.strategy import Strategy
from ..problem.problem import Problem
from .lower import grouping, split_k
from .lower.launch import Buffer, Launch
from .lower.matmul import matmul_launches
from .lower.unpack import unpack_launch
from .select.choose import choose
from .select.selection import Selection
from .target.device import Device


@dataclass(frozen=True)
class Plan:
    problem: Problem
    selection: Selection
    strategy: Strategy  # complete
    launches: tuple[Launch, ...]
    buffers: dict[str, Buffer]
    reason: str
    lost: dict[str, str]  # why `auto` passed over each other algorithm


def plan(problem: Problem, forced: Strategy, device: Device, allow_tf32: bool = False) -> Plan:
    """`allow_tf32` is PyTorch's setting, which `precision=` overrides."""
    selection, reason, lost = choose(problem, forced, device, allow_tf32)
    buffers = {
        copy.buffer: Buffer(copy.elements, copy.layout.dtype, f"a transient dense copy of {copy.side}, unpacked first")
        for copy in selection.copies
    }
    launches: list[Launch] = []
    if not problem.is_empty:
        launches = [*(unpack_launch(copy, device) for copy in selection.copies), *matmul_launches(selection)]
    strategy = selection.strategy(forced.batch_invariant)
    buffers |= split_k.buffers(selection) | grouping.buffers(problem)
    return Plan(problem, selection, strategy, tuple(launches), buffers, reason, lost)
