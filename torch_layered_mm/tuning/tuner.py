"""`tune`: times rival plans on the user's own card, and stores the winners."""

import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ..backends import cache
from ..backends.choice import current_backend
from ..call.checks import check
from ..call.strategy import Strategy
from ..errors import InvalidInputError, LayeredError, UnavailableError
from ..gpu import planner
from ..gpu.runtime import devices
from ..gpu.tuning import candidates, table
from ..gpu.tuning.choice import allows_tf32
from ..problem.describe import describe
from ..progress import with_bar
from ..quant.scheme import Scheme
from . import timer
from .cases import Case, expected, is_right, make_call
from .warming import TOKENS, cases_of, checked_tokens

WORTH_SWITCHING = 0.98  # a smaller gain is noise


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
    """Times rival plans on the current GPU. Winners are stored as they are found, and later calls use them.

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
            if (
                not isinstance(shape, tuple | list)
                or len(shape) != 3
                or not all(type(n) is int and n > 0 for n in shape)
            ):
                raise InvalidInputError(f"work holds {shape!r}; expected a model, or (M, N, K) of positive integers")
        cases = [Case(m, n, k, dtype or torch.bfloat16, text) for m, n, k in shapes]
    return tune_cases(cases, seconds, progress)


def tune_cases(
    cases: list[Case],
    seconds: float,
    progress: bool | None,
    device: torch.device | None = None,
    measure: Callable[..., float] = timer.median_seconds,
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
        result, key = search(case, left / (len(cases) - done), device, measure)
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


def search(case: Case, seconds: float, device: torch.device, measure: Callable[..., float]) -> tuple[Tuned, str]:
    """The best plan found in the time, and the case's key in the table. Blocks are tried first, then knobs."""
    start = time.monotonic()
    launcher, tf32 = devices.launcher_for(device, current_backend()), allows_tf32()
    exact = make_call(case, device, exact=True)
    checked, want = check(exact), expected(exact)
    problem, sample = describe(exact, checked), make_call(case, device)
    if case.top_k:
        exact, sample = (call._replace(lhs=call.lhs.by_rows()) for call in (exact, sample))
    copies = timer.rotated(sample.tensors)
    timings: dict[Strategy, float] = {}

    def timed(plan: planner.Plan) -> float:
        run = launcher.bind(plan, checked.out_shape)
        if not is_right(run(exact.tensors), want, case.activation):
            warnings.warn(f"{plan.strategy} gives wrong results for {case}; please report this", stacklevel=2)
            return float("inf")
        return measure(lambda *tensors: run(tensors), copies)

    best = untuned = planner.plan(problem, Strategy(), launcher.device, tf32)
    timings[best.strategy] = timed(best)
    rounds: tuple[tuple[Any, float], ...] = (
        (candidates.other_shapes, 0.6),
        (candidates.other_knobs, 0.9),
        (candidates.other_knobs, 1),
    )
    for others, share in rounds:
        for strategy in others(problem, best.selection):
            if time.monotonic() > start + share * seconds:
                break
            if problem.grouping and strategy.option_against_grouping():
                continue
            try:
                plan = planner.plan(problem, strategy, launcher.device, tf32)
                if plan.strategy in timings or plan.warnings:
                    continue
                timings[plan.strategy] = timed(plan)
            except LayeredError:
                continue  # this card or this problem can't have it
            if timings[plan.strategy] < WORTH_SWITCHING * timings[best.strategy]:
                best = plan
    if timings[best.strategy] == float("inf"):
        raise UnavailableError(
            f"no plan gives exact results for {case} on {launcher.device.name}; run `layered-mm doctor`"
        )
    result = Tuned(str(case), str(best.strategy), timings[best.strategy], timings[untuned.strategy], len(timings))
    return result, table.key(problem, None, tf32)
