"""The algorithms, each a choice of parts, and the order in which `auto` tries them."""

from typing import NamedTuple

from ...errors import InvalidConfigError
from ...quant.dtypes import HALVES
from ..problem.problem import Problem
from ..target.device import Device
from .dtypes import Dtypes, stored_as


class Algorithm(NamedTuple):
    name: str
    tile: str
    reader: str
    stages: range
    purpose: str

    @property
    def specialized(self) -> bool:
        return self.reader == "device_tma"


_ONE, _MANY, _ANY = range(1, 2), range(2, 9), range(1, 9)

ALGORITHMS = {
    algorithm.name: algorithm
    for algorithm in (
        Algorithm("tma", "dot", "host_tma", _ANY, "large products whose data goes to the tensor cores as stored"),
        Algorithm("specialized", "dot", "device_tma", _MANY, "large products where the tuner finds it faster than tma"),
        Algorithm("double_buffering", "dot", "pointers", _MANY, "products of several K steps"),
        Algorithm("simple", "dot", "pointers", _ONE, "products of one K step, with nothing to overlap"),
        Algorithm("double_vecmat", "vecmat", "pointers", _MANY, "a vector and a dense matrix"),
        Algorithm("simple_vecmat", "vecmat", "pointers", _ONE, "a short vector and a dense matrix"),
        Algorithm("double_unit", "unit", "pointers", _MANY, "dtypes that the tensor cores lack"),
        Algorithm("simple_unit", "unit", "pointers", _ONE, "outer products, and a K too short for tensor cores"),
        Algorithm("naive", "unit", "pointers", _ONE, "reference, with one output for each thread"),
    )
}


def check_stages(algorithm: Algorithm, stages: int) -> None:
    if stages not in algorithm.stages:
        siblings = (
            other for other in ALGORITHMS.values() if (other.tile, other.reader) == (algorithm.tile, "pointers")
        )
        raise InvalidConfigError(
            f"strategy: {algorithm.name} can't have stages={stages}; use stages={algorithm.stages[0]}, or "
            + next(other.name for other in siblings if stages in other.stages)
        )


SHORT_K = 4  # up to here a tensor core would multiply mostly padding
ONE_STEP = 64
TMA_ROWS = 64  # up to here a call is too short to repay building two descriptors on the host


def ranking(problem: Problem, device: Device, dtypes: Dtypes, m: int, invariant: bool) -> list[Algorithm]:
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
    if device.has_async_dot and as_stored and is_narrow and min(m, problem.n) > TMA_ROWS and not is_short:
        best += ["tma"]
    if invariant:  # only a dot sums in an order that no layout changes
        best = []
    best += ["simple"] * is_short + ["double_buffering", "simple", "double_unit", "simple_unit"]
    return [ALGORITHMS[name] for name in dict.fromkeys([*best, *ALGORITHMS])]
