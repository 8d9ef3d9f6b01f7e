"""`explain`: the plan of a call and its reasons, for the GPU at hand or for one that is not there."""

from typing import Any

import torch
from torch import Tensor

from .backends import CPU_BACKENDS, current_backend
from .backends.prepare import current_processor
from .call.checks import check
from .cpu import explain as on_cpu
from .gpu import explain as on_gpu
from .gpu.runtime import devices
from .gpu.target.device import Device, named_device
from .gpu.tuning.choice import choose_plan
from .op.front import typed_call
from .problem.describe import describe
from .problem.explanation import Explanation
from .tensor.unwrapping import unwrap

DEFAULT_GPU = "h100"
_CPU, _WITH_PLANS = torch.device("cpu"), ("cpu", "cuda", "meta")


def explain(*tensors: Any, gpu: str | None = None, compile: bool = False, **options: Any) -> Explanation:
    """Plans a call without running it.

    Args:
        tensors, options: the arguments of `mm`, and `ids=` for those of `gather_mm`. Meta tensors count as aligned.
        gpu: the card to plan for, or "cpu" for this processor. By default it is the card at hand, else an H100, and
            for CPU tensors a first line says what runs them here. Tensors on MPS and the like get their own answer.
        compile: adds each GPU kernel's registers, spills and shared memory, and needs no GPU either. For the CPU it
            compiles the kernel, and adds the time that this took.
    """
    call, _ = unwrap(typed_call(*tensors, **options))
    checked, backend = check(call), current_backend()
    is_for_cpu = (gpu.lower() if isinstance(gpu, str) else gpu) == "cpu"
    has_no_kernels = gpu is None and backend in CPU_BACKENDS and call.lhs.data.device.type not in _WITH_PLANS
    if is_for_cpu or has_no_kernels or (gpu is None and backend == "reference"):
        processor = current_processor(call.lhs.data.device if has_no_kernels else _CPU)
        sections = on_cpu.explain(call, checked, processor, compile)
        return Explanation.of(sections, checked.strategy, describe(call, checked))
    device = named_device(gpu) if gpu is not None else _device_at_hand(call.lhs.data)
    plan = choose_plan(describe(call, checked), checked.strategy, device, devices.allows_tf32())
    here = []
    if gpu is None and backend == "auto" and call.lhs.data.is_cpu:
        runs = dict(on_cpu.explain(call, checked, current_processor(_CPU)))["runs on"]
        here = [("on this CPU", f'{runs}; gpu="cpu" says more. What follows is for a GPU')]
    return on_gpu.explain(plan, compile, here)


def _device_at_hand(lhs: Tensor) -> Device:
    backend = current_backend()
    runs_kernels = lhs.is_cuda or (lhs.is_cpu and backend != "auto")
    device = lhs.device if runs_kernels else None if backend == "interpreter" else devices.current_gpu()
    return named_device(DEFAULT_GPU) if device is None else devices.launcher_for(device, backend).device
