"""Chooses an algorithm, and all else that a strategy leaves out."""

from dataclasses import replace
from typing import NamedTuple

import torch

from ...call.algorithms import ALGORITHMS, Algorithm, Tile
from ...call.strategy import Strategy
from ...errors import InvalidConfigError
from ...problem.problem import Problem
from ...problem.rows import planning_m
from ...quant.dtypes import HALVES
from ..target.compiler_faults import overlaps_decoding
from ..target.device import Device
from .dtypes import Dtypes, adjust_dtypes, stored_as
from .heuristic import infer, tile_dtypes
from .refusal import Refusal
from .selection import THIN, Selection
from .unpacking import MAX_UNPACKED_BYTES, DenseCopy, dense_copies, is_worth_unpacking, with_copies
from .validate import validate

SHORT_K = 4  # up to here a tensor core would multiply mostly padding
ONE_STEP = 64
TMA_ROWS = 64  # up to here a call is too short to repay building two descriptors on the host


class Choice(NamedTuple):
    selection: Selection
    reason: str  # for its block
    lost: dict[str, str]  # why `auto` passed over each other algorithm


def choose(problem: Problem, forced: Strategy, device: Device, allow_tf32: bool) -> Choice:
    if forced.x_unpack and not (problem.lhs.format or problem.rhs.format):
        raise InvalidConfigError("strategy: x_unpack=true, but neither operand is quantized; leave it out")
    if forced.algorithm != "auto":
        algorithms, blamed = [ALGORITHMS[forced.algorithm]], forced.algorithm
    else:
        algorithms, blamed = _ranked(problem, forced, device, allow_tf32), _meant_by(forced)

    refusals: dict[str, Refusal] = {}
    for algorithm in algorithms:
        precision = _precision(problem, forced, device, algorithm.tile, allow_tf32)
        copies = _copies(problem, forced, device, algorithm, precision)
        selection, reason = infer(with_copies(problem, copies), device, algorithm, precision, forced)
        try:
            validate(selection, forced)
        except Refusal as refusal:
            refusals[algorithm.name] = refusal
            continue
        lost = {other.name: f"it is for {other.purpose}" for other in algorithms if other != algorithm}
        lost |= {name: refusal.reason for name, refusal in refusals.items()}
        return Choice(replace(selection, copies=copies), reason, lost)
    raise refusals[blamed].error()


def _meant_by(forced: Strategy) -> str:
    """The algorithm whose refusal best explains why none can have these options."""
    if forced.x_tma_store:
        return "tma"
    if forced.load_specialization:
        return "specialized"
    return "simple" if forced.stages == 1 else "double_buffering"


def _ranked(problem: Problem, forced: Strategy, device: Device, allow_tf32: bool) -> list[Algorithm]:
    """As the usual algorithm would see the problem."""
    usual = ALGORITHMS["double_buffering"]
    precision = _precision(problem, forced, device, usual.tile, allow_tf32)
    dense = with_copies(problem, _copies(problem, forced, device, usual, precision))
    dtypes = tile_dtypes(dense, device, usual.tile, precision, forced)
    return _ranking(dense, device, dtypes, planning_m(problem, forced), forced)


def _precision(problem: Problem, forced: Strategy, device: Device, tile: Tile, allow_tf32: bool) -> str | None:
    if not any(side.format is None and side.data.dtype == torch.float32 for side in (problem.lhs, problem.rhs)):
        return None
    return forced.precision or ("tf32" if allow_tf32 and device.capabilities.has_tf32 and tile.is_matrix else "ieee")


def _copies(
    problem: Problem, forced: Strategy, device: Device, algorithm: Algorithm, precision: str | None
) -> tuple[DenseCopy, ...]:
    register = tile_dtypes(problem, device, algorithm.tile, precision, forced).lhs
    is_worth_it = is_worth_unpacking(planning_m(problem, forced), problem, device, algorithm, register, forced)
    if not (is_worth_it if forced.x_unpack is None else forced.x_unpack):
        return ()
    dtype = adjust_dtypes(problem, device, algorithm.tile, precision, allow_codes=False).lhs
    copies = dense_copies(problem, dtype)
    fits = sum(copy.elements for copy in copies) * dtype.itemsize <= MAX_UNPACKED_BYTES
    return copies if fits or forced.x_unpack else ()


def _ranking(problem: Problem, device: Device, dtypes: Dtypes, m: int, forced: Strategy) -> list[Algorithm]:
    """The algorithms, best first. `m` is the M to plan for, and `dtypes` are those of a tensor-core tile."""
    matrix = problem.rhs if m == 1 else problem.lhs
    as_stored = stored_as(problem.lhs, dtypes.lhs) and stored_as(problem.rhs, dtypes.rhs)
    is_short = problem.k <= ONE_STEP
    best = []
    if problem.k <= SHORT_K:
        best += ["simple_unit"]
    if 1 in (m, problem.n) and matrix.format is None and matrix.data.dtype.itemsize > 1:
        best += ["simple_vecmat" if is_short else "double_vecmat"]
    is_narrow = dtypes.on_codes or dtypes.lhs in HALVES
    overlaps = overlaps_decoding(device) and stored_as(problem.lhs, dtypes.lhs) and problem.rhs.format is not None
    short = min(m, problem.n)
    repays_descriptors = short > TMA_ROWS if as_stored else overlaps and short > THIN and not forced.block
    if device.capabilities.has_async_dot and is_narrow and repays_descriptors and not is_short:
        best += ["tma"]
    if forced.batch_invariant:  # only a dot sums in an order that no layout changes
        best = []
    if is_short:
        best += ["simple"]
    best += ["double_buffering", "simple", "double_unit", "simple_unit"]
    return [ALGORITHMS[name] for name in dict.fromkeys([*best, *ALGORITHMS])]
