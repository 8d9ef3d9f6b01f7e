"""The order in which `auto` tries the algorithms."""

from ...call.algorithms import ALGORITHMS, Algorithm
from ...quant.dtypes import HALVES
from ..problem.problem import Problem
from ..target.device import Device
from .dtypes import Dtypes, stored_as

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
    if device.capabilities.has_async_dot and as_stored and is_narrow and min(m, problem.n) > TMA_ROWS and not is_short:
        best += ["tma"]
    if invariant:  # only a dot sums in an order that no layout changes
        best = []
    if is_short:
        best += ["simple"]
    best += ["double_buffering", "simple", "double_unit", "simple_unit"]
    return [ALGORITHMS[name] for name in dict.fromkeys([*best, *ALGORITHMS])]
