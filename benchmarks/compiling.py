"""Plans for the table's cases, and their compilation on all cores."""

import multiprocessing
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from torch_layered_mm.call.checks import check
from torch_layered_mm.gpu.lower.launch import Launch
from torch_layered_mm.gpu.planner import Plan
from torch_layered_mm.gpu.runtime.machine_code import cuobjdump
from torch_layered_mm.gpu.target.device import Device
from torch_layered_mm.gpu.tuning.choice import choose_plan
from torch_layered_mm.problem.describe import describe
from torch_layered_mm.tuning.cases import Case, make_call

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]+)\*/\s+(?:@\S+\s+)?([\w.]+)(.*?);", re.MULTILINE)


def plan_of(case: Case, device: Device, strategy: str | None = None) -> Plan:
    call = make_call(case, "meta")._replace(strategy=strategy)
    return choose_plan(describe(call, checked := check(call)), checked.strategy, device)


def identity(launch: Launch, device: Device) -> tuple[Any, ...]:
    """Equal for launches that share a compiled kernel."""
    pointers = tuple(pointer and pointer._replace(descriptor=None) for pointer in launch.pointers)
    return device.arch, launch._replace(
        pointers=pointers, sizes=None, strides=None, grid=None, any_rows=None, m_strides=()
    )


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


def main_loop(kernel: Any) -> Counter[str]:
    """The opcodes of the shortest loop that holds an NVIDIA kernel's first multiply-accumulate."""
    code = [(int(at, 16), opcode, rest) for at, opcode, rest in _INSTRUCTION.findall(cuobjdump(kernel, "--dump-sass"))]
    jumps = [(int(re.findall(r"0x\w+", rest)[-1], 16), at) for at, opcode, rest in code if opcode.startswith("BRA")]
    for pattern in (r"\w*MMA", r"[FD]FMA"):
        for at in (at for at, opcode, _ in code if re.match(pattern, opcode)):
            if loops := [(start, end) for start, end in jumps if start <= at <= end]:
                start, end = min(loops, key=lambda loop: loop[1] - loop[0])
                return Counter(opcode for at, opcode, _ in code if start <= at <= end)
    return Counter()
