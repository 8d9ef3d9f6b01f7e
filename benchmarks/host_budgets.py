"""The budgets on the host: the cost of a repeated call, and the compilations as M varies."""

import itertools
import time
from collections.abc import Callable

import torch
import triton
import triton.language as tl

import torch_layered_mm as lmm
from benchmarks.compiling import identity, plan_of
from benchmarks.standin import standing_in
from torch_layered_mm.gpu.target.device import Device
from torch_layered_mm.tuning.cases import Case, make_call


@triton.jit
def bare(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, m: int, n: int, k: int,
    a0: int, a1: int, b0: int, b1: int, c0: int, c1: int,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    """Takes what a plain Triton matmul takes. Only its launch matters."""
    tl.store(c, tl.load(a))


def ratio(ours: Callable[[], object], theirs: Callable[[], object], calls: int) -> tuple[float, float]:
    """The least CPU time of a call of each, over rounds that alternate so that both meet the same machine."""
    best = [float("inf")] * 2
    for _ in range(15):
        for index, function in enumerate((ours, theirs)):
            start = time.process_time()
            for _ in range(calls):
                function()
            best[index] = min(best[index], (time.process_time() - start) / calls)
    return best[0], best[1]


def host_time(case: Case) -> tuple[float, float]:
    """A repeated call and a bare Triton launch, both down to a launcher that does nothing."""
    call = make_call(case, "cpu")
    x, weight, scale, scheme = call.lhs.data, call.rhs.data, call.rhs.others.get("scale"), call.rhs.scheme_text
    mm = torch.ops.layered.mm

    def ours() -> object:
        return mm(x, weight, rhs_scale=scale, rhs_scheme=scheme) if scheme else mm(x, weight)

    def theirs() -> object:
        out = torch.empty((case.m, case.n), dtype=x.dtype, device=x.device)
        bare[(1,)](x, weight, out, case.m, case.n, case.k, *x.stride(), *weight.stride(), *out.stride(), 16, 64, 64)
        return out

    with standing_in("h100", record=False), torch.inference_mode():
        ours(), theirs()
        return ratio(ours, theirs, 1000)


def new_m_time(case: Case) -> tuple[float, float]:
    """A call with an M that has not been seen, and a repeated one, after `warmup`."""
    layer = lmm.Linear(case.k, case.n, False, dtype=case.dtype)
    lmm.quantize_model(layer, case.scheme)
    x, counts = torch.empty(8192, case.k, dtype=case.dtype), itertools.count(4097)
    with standing_in("h100", record=False), torch.inference_mode():
        lmm.warmup(layer, up_to=len(x))
        return ratio(lambda: layer(x[: next(counts)]), lambda: layer(x[:4096]), 200)


def compilations(n: int, k: int, scheme: str | None, device: Device) -> int:
    plans = (plan_of(Case(m, n, k, scheme=scheme), device) for m in range(1, 301))
    return len({identity(launch, device) for plan in plans for launch in plan.launches})
