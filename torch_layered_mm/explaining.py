"""`explain`: the plan of a call and its reasons, for the GPU at hand or for one that is not there."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .backends import current_backend
from .call.checks import check
from .call.strategy import Strategy
from .cpu import explain as cpu
from .gpu.lower.config import MatmulConfig, OperandConfig
from .gpu.planner import Plan
from .gpu.runtime import devices
from .gpu.target.device import Device, named_device
from .gpu.tuning.choice import plan_call
from .op.front import typed_call
from .problem.describe import describe
from .problem.lines import LineSizes, line, line_sizes, problem_line, view_line_sizes
from .problem.problem import ALIGNMENT, Problem
from .quant.dtypes import dtype_name
from .tensor.unwrapping import unwrap

DEFAULT_GPU = "h100"
_SCALINGS = {
    "operand": "values scaled",
    "product": "each step's product scaled",
    "total": "the sum scaled",
    "native": "codes and scales passed to block-scaled instructions",
}


@dataclass(frozen=True)
class Explanation:
    """Print it to read it. `strategy` is complete: passed back, it gives the same kernel."""

    strategy: str
    line_sizes: LineSizes
    view_line_sizes: LineSizes
    text: str

    def __repr__(self) -> str:
        return self.text


def explain(*tensors: Any, gpu: str | None = None, compile: bool = False, **options: Any) -> Explanation:
    """Plans a call without running it.

    Args:
        tensors, options: the arguments of `mm`, and `ids=` for those of `gather_mm`. Meta tensors count as aligned.
        gpu: the card to plan for, or "cpu" for this processor. By default it is the card at hand, else an H100, and
            for CPU tensors a first line says what runs them here.
        compile: adds each GPU kernel's registers, spills and shared memory, and needs no GPU either. For the CPU it
            compiles the kernel, and adds the time that this took.
    """
    call = unwrap(typed_call(*tensors, **options))
    checked, backend = check(call), current_backend()
    if (gpu.lower() if isinstance(gpu, str) else gpu) == "cpu" or (gpu is None and backend == "reference"):
        sections = cpu.explain(call, checked, use_kernels=backend != "reference", compile=compile)
        return _explanation(sections, checked.strategy, describe(call, checked))
    device = named_device(gpu) if gpu is not None else _device_at_hand(call.lhs.data)
    plan = plan_call(call, checked, device)
    here = []
    if gpu is None and backend == "auto" and call.lhs.data.is_cpu:
        runs = dict(cpu.explain(call, checked, use_kernels=True, compile=False))["runs on"]
        here = [("on this CPU", f'{runs}; gpu="cpu" says more. What follows is for a GPU')]
    return explanation(plan, compile, here)


def explanation(plan: Plan, compile: bool = False, first: Sequence[tuple[str, str]] = ()) -> Explanation:
    sections = [*first, *_overview(plan), *_layers(plan), *_launches(plan, compile), *_notes(plan)]
    sections += [(f"not {name}", reason) for name, reason in plan.lost.items()]
    return _explanation(sections, plan.strategy, plan.problem)


def _explanation(sections: Sequence[tuple[str, str]], strategy: Strategy, problem: Problem) -> Explanation:
    width = max(len(title) for title, _ in sections)
    text = "\n".join(f"{title:{width}}  {body}" for title, body in sections)
    return Explanation(str(strategy), line_sizes(problem), view_line_sizes(problem), text)


def _device_at_hand(lhs: Tensor) -> Device:
    backend = current_backend()
    runs_kernels = lhs.is_cuda or (lhs.is_cpu and backend != "auto")
    device = lhs.device if runs_kernels else None if backend == "interpreter" else devices.current_gpu()
    return named_device(DEFAULT_GPU) if device is None else devices.launcher_for(device, backend).device


def _overview(plan: Plan) -> Iterator[tuple[str, str]]:
    problem, device = plan.problem, plan.selection.device
    yield "problem", str(problem)
    yield (
        "device",
        f"{device.name}: {device.multiprocessors} multiprocessors, {device.shared_bytes} bytes of shared memory",
    )
    yield "strategy", str(plan.strategy)
    yield "reason", plan.reason
    for title, sizes in (("line sizes", line_sizes(problem)), ("view line sizes", view_line_sizes(problem))):
        yield title, ", ".join(f"{name} {size}" for name, size in sizes._asdict().items())


def _layers(plan: Plan) -> Iterator[tuple[str, str]]:
    selection = plan.selection
    for config in (launch.config for launch in plan.launches if isinstance(launch.config, MatmulConfig)):
        block, tile = config.block, config.block.tile
        order = selection.order + (f" in strips of {selection.swizzle}" if selection.swizzle > 1 else "")
        if plan.problem.gathers_rows:
            yield "ids", "sorted by two launches first" if config.batch.bins else "read by each block, so nothing sorts"
        yield (
            "batch",
            (
                f"blocks of {selection.block[0]} x {selection.block[1]}, K in {selection.split_k} slice(s), "
                f"order {order}, cube count {selection.cube_count}, runs of {selection.options.partition}"
            ),
        )
        yield (
            "global",
            (
                f"K steps of {tile.depth} in {block.stages} stage(s), read by {block.left.reader.kind}, "
                f"{dtype_name(block.offsets)} offsets"
                + (", fetched a step ahead into registers" if block.prefetch else "")
            ),
        )
        for operand, stage in zip(selection.operands, (block.left, block.right), strict=True):
            yield f"stage, {operand.name}", _stage(stage)
        yield (
            "tile",
            (
                f"{tile.kind}, {tile.rows} x {tile.cols} x {tile.depth}, {selection.operands[0].name} on the left, "
                f"summed in {dtype_name(tile.product)}"
                + (f", K split among {tile.warp_split} warps" if tile.warp_split > 1 else "")
                + (", as TF32" if tile.precision == "tf32" else "")
            ),
        )


def _stage(operand: OperandConfig) -> str:
    stage, steps = operand.stage, []
    if stage.decode:
        steps.append(
            f"{stage.decode.bits}-bit codes unpacked in {'inline PTX' if stage.decode.ptx else 'plain Triton'}"
        )
    if operand.reader.zero:
        steps.append("zero point subtracted")
    if stage.scaling:
        steps.append(_SCALINGS[stage.scaling])
    return ", ".join(
        [*steps, "multiplied as stored" if stage.scaling == "native" else f"multiplied as {dtype_name(stage.register)}"]
    )


def _launches(plan: Plan, compile: bool) -> Iterator[tuple[str, str]]:
    device = plan.selection.device
    for launch in plan.launches:
        text = f"{launch.config.name}: grid {' x '.join(map(str, launch.grid))}, {launch.warps} warps"
        if compile:
            used = devices.compiled_resources(launch, device)
            text += f"; {used.registers} registers, {used.spill_bytes} bytes of spills, "
            text += f"{used.shared_bytes} of shared memory"
        yield "launch", text
    if not plan.launches:
        yield "launch", "none: the output is empty"
    for count, dtype, purpose in plan.buffers.values():
        yield "extra memory", f"{count * dtype.itemsize} bytes for {purpose}"


def _notes(plan: Plan) -> Iterator[tuple[str, str]]:
    problem = plan.problem
    for warning in plan.warnings:
        yield "warning", warning
    for name, free in (("lhs", "M"), ("rhs", "N")):
        side, shape = problem.side(name), problem.shape(name)
        if side.virtual or (name == "lhs" and problem.gathers_rows) or min(shape[-2:]) <= side.num_quants:
            continue
        axis, size = problem_line(problem, name)
        if side.format and axis != side.packed_axis:
            yield "slower", f"the codes of {name} are not contiguous along {'K' if side.packed_axis == -1 else free}"
        elif size * side.data.dtype.itemsize < ALIGNMENT:
            yield "slower", f"the address, strides or extent of {name} allow no {ALIGNMENT}-byte loads"
        if side.scale and math.prod(axis.covers for axis in side.scale.axes[-2:]) == side.group > 1:
            if line(side.scale, shape).axis != -2:
                yield "slower", f"the scales of {name} are not contiguous along {free}"
