"""`tune`: times candidate plans on the user's own card, and stores the winners."""

import math
import time
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from ..backends import cache
from ..backends.choice import current_backend
from ..call.checks import check
from ..call.strategy import Strategy
from ..errors import InvalidInputError, UnavailableError
from ..gpu.planner import Plan
from ..gpu.runtime import devices
from ..gpu.tuning import table
from ..gpu.tuning.search import search
from ..gpu.tuning.timer import median_seconds
from ..problem.describe import describe
from ..progress import with_bar
from ..quant.scheme import Scheme
from .cases import Case, expected, is_right, make_call
from .timer import rotated
from .warming import TOKENS, cases_of, checked_tokens


class Tuned(NamedTuple):
    case: str
    strategy: str
    seconds: float
    untuned_seconds: float
    candidates: int


def tune(
    work: torch.nn.Module | Iterable[tuple[int, int, int]],
    *,
    tokens: Iterable[int] | None = None,
    dtype: torch.dtype | None = None,
    scheme: Scheme | str | None = None,
    seconds: float = 300,
    progress: bool | None = None,
) -> list[Tuned]:
    """Times candidate plans on the current GPU. Winners are stored as they are found, and later calls use them.

    Args:
        work: a model, whose linear layers and experts are tuned, or (M, N, K) shapes.
        tokens: for a model, the values of M.
        dtype: for shapes, that of the dense operands. The default is bfloat16.
        scheme: for shapes, the weight's.
        seconds: about how long it may take in all.
        progress: shows a bar; by default only in a terminal or a notebook.
    """
    if isinstance(work, torch.nn.Module):
        if dtype is not None or scheme is not None:
            raise InvalidInputError("dtype and scheme are given with a model, which has its own; expected neither")
        cases = cases_of(work, checked_tokens(TOKENS if tokens is None else tokens))
    else:
        if tokens is not None:
            raise InvalidInputError("tokens is given with shapes, whose M says the same; expected it with a model only")
        shapes, text = list(work), None if scheme is None else str(Scheme.parse(scheme))
        for shape in shapes:
            sizes = shape if isinstance(shape, tuple | list) else ()
            if len(sizes) != 3 or not all(type(size) is int and size > 0 for size in sizes):
                raise InvalidInputError(f"work holds {shape!r}; expected a model, or (M, N, K) of positive integers")
        cases = [Case(m, n, k, dtype or torch.bfloat16, text) for m, n, k in shapes]
    return tune_cases(cases, seconds, progress)


def tune_cases(
    cases: list[Case],
    seconds: float,
    progress: bool | None,
    device: torch.device | None = None,
    measure: Callable[..., float] = median_seconds,
) -> list[Tuned]:
    if not isinstance(seconds, int | float) or not seconds > 0:
        raise InvalidInputError(f"seconds is {seconds!r}; expected a positive number")
    device = device or gpu_to_time()
    deadline, results = time.monotonic() + seconds, []
    for done, case in enumerate(with_bar(cases, "Tuning", "shape", progress)):
        left = deadline - time.monotonic()
        if left <= 0:
            warnings.warn(f"the {seconds} s ran out with {len(cases) - done} shapes untuned", stacklevel=3)
            break
        result, key = tune_case(case, left / (len(cases) - done), device, measure)
        results.append(result)
        table.store(devices.launcher_for(device, current_backend()).device, {key: Strategy.parse(result.strategy)})
        cache.forget_plans()
    return results


def gpu_to_time() -> torch.device:
    if (gpu := devices.current_gpu()) is None:
        raise UnavailableError("tuning times kernels on a GPU, and PyTorch sees none")
    if torch.cuda.is_current_stream_capturing():
        raise UnavailableError("tuning synchronizes, which a CUDA graph capture forbids; tune before the capture")
    return gpu


def tune_case(case: Case, seconds: float, device: torch.device, measure: Callable[..., float]) -> tuple[Tuned, str]:
    """The best plan found in the time, and the case's key in the table."""
    deadline, launcher = time.monotonic() + seconds, devices.launcher_for(device, current_backend())
    exact, sample = make_call(case, device, exact=True), make_call(case, device)
    checked, want, tf32 = check(exact), expected(exact), devices.allows_tf32()
    problem = describe(exact, checked)
    if case.top_k:
        exact, sample = (call._replace(lhs=call.lhs.with_own_rows()) for call in (exact, sample))
    copies = rotated(sample.tensors)

    def timed(plan: Plan) -> float:
        run = launcher.bind(plan, checked.out_shape)
        if not is_right(run(exact.tensors), want, case.activation):
            warnings.warn(f"{plan.strategy} gives wrong results for {case}; please report this", stacklevel=2)
            return math.inf
        return measure(lambda *tensors: run(tensors), copies)

    best, timings = search(problem, launcher.device, tf32, timed, deadline)
    if timings[best] == math.inf:
        raise UnavailableError(
            f"no plan gives exact results for {case} on {launcher.device.name}; run `layered-mm doctor`"
        )
    untuned, *_ = timings.values()
    return Tuned(str(case), str(best), timings[best], untuned, len(timings)), table.key(problem, None, tf32)
