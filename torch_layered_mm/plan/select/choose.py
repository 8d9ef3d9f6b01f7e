"""Chooses an algorithm, and all else that a strategy leaves out."""

from dataclasses import replace
from typing import NamedTuple

import torch

from ...call.algorithms import ALGORITHMS, Algorithm, Tile
from ...call.strategy import Strategy
from ...errors import InvalidConfigError
from ..problem.problem import Problem
from ..target.device import Device
from .dtypes import adjust_dtypes
from .heuristic import infer, planning_m, tile_dtypes
from .ranking import ranking
from .refusal import Refusal
from .selection import Selection
from .unpacking import MAX_UNPACKED_BYTES, DenseCopy, dense_copies, is_worth_unpacking, with_copies
from .validate import validate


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
        algorithms = _ranked(problem, forced, device, allow_tf32)
        blamed = "specialized" if forced.load_specialization else "simple" if forced.stages == 1 else "double_buffering"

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


def _ranked(problem: Problem, forced: Strategy, device: Device, allow_tf32: bool) -> list[Algorithm]:
    """As the usual algorithm would see the problem."""
    usual = ALGORITHMS["double_buffering"]
    precision = _precision(problem, forced, device, usual.tile, allow_tf32)
    dense = with_copies(problem, _copies(problem, forced, device, usual, precision))
    dtypes = tile_dtypes(dense, device, usual.tile, precision, forced)
    return ranking(dense, device, dtypes, planning_m(problem, forced), bool(forced.batch_invariant))


def _precision(problem: Problem, forced: Strategy, device: Device, tile: Tile, allow_tf32: bool) -> str | None:
    if not any(side.format is None and side.data.dtype == torch.float32 for side in (problem.lhs, problem.rhs)):
        return None
    return forced.precision or ("tf32" if allow_tf32 and device.capabilities.has_tf32 and tile.is_matrix else "ieee")


def _copies(
    problem: Problem, forced: Strategy, device: Device, algorithm: Algorithm, precision: str | None
) -> tuple[DenseCopy, ...]:
    register = tile_dtypes(problem, device, algorithm.tile, precision, forced).lhs
    is_worth_it = is_worth_unpacking(planning_m(problem, forced), problem, algorithm, register, forced)
    if not (is_worth_it if forced.x_unpack is None else forced.x_unpack):
        return ()
    dtype = adjust_dtypes(problem, device, algorithm.tile, precision, allow_codes=False).lhs
    copies = dense_copies(problem, dtype)
    fits = sum(copy.elements for copy in copies) * dtype.itemsize <= MAX_UNPACKED_BYTES
    return copies if fits or forced.x_unpack else ()
