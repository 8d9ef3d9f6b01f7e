"""Plans for the table's cases, and their compilation on all cores."""

import multiprocessing
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from torch_layered_mm.backends.gpu.planning import choose_plan
from torch_layered_mm.call.checks import check
from torch_layered_mm.plan.lower.launch import Launch
from torch_layered_mm.plan.planner import Plan
from torch_layered_mm.plan.problem.problem import describe
from torch_layered_mm.plan.target.device import Device
from torch_layered_mm.tuning.cases import Case, make_call


def plan_of(case: Case, device: Device, strategy: str | None = None) -> Plan:
    call = make_call(case, "meta")._replace(strategy=strategy)
    signature = check(call)
    return choose_plan(describe(call, signature), signature.strategy, device)


def identity(launch: Launch, device: Device) -> tuple[Any, ...]:
    """Equal for launches that share a compiled kernel."""
    pointers = tuple(pointer and pointer._replace(descriptor=None) for pointer in launch.pointers)
    return device.arch, launch._replace(pointers=pointers, sizes=None, strides=None, grid=None)


def for_each_kernel(work: Callable[[Launch, Device], Any], plans: Iterable[Plan]) -> dict[tuple[Any, ...], Any]:
    """Runs `work` once for each distinct kernel, in other processes. What they compile stays in Triton's cache."""
    kernels = {
        identity(launch, plan.selection.device): (launch, plan.selection.device)
        for plan in plans
        for launch in plan.launches
    }
    workers = min(len(os.sched_getaffinity(0)), 16)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        return dict(zip(kernels, pool.map(work, *zip(*kernels.values(), strict=True)), strict=True))
