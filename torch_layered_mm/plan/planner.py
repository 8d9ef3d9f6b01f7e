"""Problem, strategy and device to `Plan`."""

from dataclasses import dataclass, field, replace

import torch

from ..call.strategy import Strategy
from ..errors import InvalidConfigError, LayeredError
from ..quant.dtypes import HALVES
from .lower.launch import Launch
from .lower.matmul import matmul_launches
from .lower.unpack import unpack_launch
from .problem.problem import OperandLayout, Problem
from .select import heuristic
from .select.dtypes import adjust_dtypes
from .select.ranking import ALGORITHMS, Algorithm, ranking
from .select.selection import Selection
from .select.validate import validate
from .target import compiler_faults
from .target.device import Device

# Writing and reading back a dense copy costs about as much as 300 rows of arithmetic on an H100. Past this many
# rows that is cheaper than unpacking each weight again for every block of rows.
UNPACK_ROWS = 512
MAX_UNPACKED_BYTES = 2**30


@dataclass(frozen=True)
class Plan:
    problem: Problem
    selection: Selection
    strategy: Strategy  # complete
    launches: tuple[Launch, ...]
    buffers: dict[str, tuple[int, torch.dtype]]  # transient memory: the elements and the dtype of each
    reason: str
    lost: dict[str, str] = field(default_factory=dict)  # why `auto` passed over each other algorithm

    @property
    def warnings(self) -> list[str]:
        if self.selection.risks_wgmma_fault:
            return [f"this plan may give wrong results. {compiler_faults.WGMMA_FROM_REGISTERS}"]
        return []


def plan(problem: Problem, forced: Strategy, device: Device, allow_tf32: bool = False) -> Plan:
    """`allow_tf32` is PyTorch's setting, which `precision=` overrides."""
    if forced.algorithm != "auto":
        return _plan_with(ALGORITHMS[forced.algorithm], problem, forced, device, allow_tf32)

    precision = _precision(problem, forced, device, "dot", allow_tf32)
    dense = _unpack(problem, forced, device, ALGORITHMS["double_buffering"], precision)[0]
    dtypes = heuristic.tile_dtypes(dense, device, "dot", precision, forced)
    algorithms = ranking(dense, device, dtypes, heuristic.planning_m(problem, forced), bool(forced.batch_invariant))
    refusals: dict[str, LayeredError] = {}
    for algorithm in algorithms:
        try:
            chosen = _plan_with(algorithm, problem, forced, device, allow_tf32)
        except LayeredError as error:
            refusals[algorithm.name] = error
            if forced.load_specialization and algorithm.specialized:
                raise
            continue
        lost = {other.name: f"it is for {other.purpose}" for other in algorithms if other != algorithm}
        return replace(
            chosen, lost=lost | {name: str(error).removeprefix("strategy: ") for name, error in refusals.items()}
        )
    raise refusals["simple" if forced.stages == 1 else "double_buffering"]


def _plan_with(algorithm: Algorithm, problem: Problem, forced: Strategy, device: Device, allow_tf32: bool) -> Plan:
    precision = _precision(problem, forced, device, algorithm.tile, allow_tf32)
    dense, unpacks, buffers = _unpack(problem, forced, device, algorithm, precision)
    selection, reason = heuristic.infer(dense, device, algorithm, precision, forced)
    validate(selection, forced)
    if selection.split_k > 1:
        buffers["partials"] = (problem.batches * selection.split_k * problem.m * problem.n, problem.sum_dtype)
    is_empty = problem.batches * problem.m * problem.n == 0
    launches = () if is_empty else (*unpacks.values(), *matmul_launches(selection, tuple(unpacks)))
    is_quantized = problem.lhs.format or problem.rhs.format
    strategy = selection.strategy(forced.batch_invariant, bool(unpacks) if is_quantized else None)
    return Plan(problem, selection, strategy, launches, buffers, reason)


def _precision(problem: Problem, forced: Strategy, device: Device, tile: str, allow_tf32: bool) -> str | None:
    if not any(side.format is None and side.data.dtype == torch.float32 for side in (problem.lhs, problem.rhs)):
        return None
    return forced.precision or ("tf32" if allow_tf32 and device.has_tf32 and tile == "dot" else "ieee")


def _unpack(
    problem: Problem, forced: Strategy, device: Device, algorithm: Algorithm, precision: str | None
) -> tuple[Problem, dict[str, Launch], dict[str, tuple[int, torch.dtype]]]:
    """The problem that is left once the operands worth it are unpacked, the launches for that, and their buffers."""
    tile = algorithm.tile
    quantized = [name for name in ("lhs", "rhs") if problem.side(name).format]
    if forced.x_unpack and not quantized:
        raise InvalidConfigError("strategy: x_unpack=true, but neither operand is quantized; leave it out")
    dtype = adjust_dtypes(problem, device, tile, precision, allow_codes=False).lhs
    if forced.x_unpack is None:
        register = heuristic.tile_dtypes(problem, device, tile, precision, forced).lhs
        is_large = min(heuristic.planning_m(problem, forced), problem.n) > UNPACK_ROWS
        # Options that shape the unpacking loop show that the caller wants that loop.
        wanted = is_large and register in HALVES and not (forced.block or forced.x_scaling)
        wanted = wanted or (algorithm.specialized and register.itemsize > 1)
    else:
        wanted = forced.x_unpack

    dense, launches, buffers = problem, {}, {}
    for name in quantized if wanted else ():
        launches[name], layout, elements = unpack_launch(problem, name, dtype, device)
        buffers[f"{name}_unpacked"] = (elements, dtype)
        dense = replace(dense, **{name: OperandLayout(layout)})  # type: ignore[arg-type]
    if not forced.x_unpack and sum(count * dtype.itemsize for count, _ in buffers.values()) > MAX_UNPACKED_BYTES:
        return problem, {}, {}
    return dense, launches, buffers
