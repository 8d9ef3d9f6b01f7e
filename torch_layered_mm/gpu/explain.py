"""A GPU's plan and its reasons, as titled lines."""

import math
from collections.abc import Iterator, Sequence

from ..problem.explanation import Explanation, Section
from ..problem.lines import line, line_sizes, problem_line, view_line_sizes
from ..problem.problem import ALIGNMENT
from ..quant.dtypes import dtype_name
from .lower.config import MatmulConfig, OperandConfig
from .planner import Plan
from .runtime import devices

_SCALINGS = {
    "operand": "values scaled",
    "product": "each step's product scaled",
    "total": "the sum scaled",
    "native": "codes and scales passed to block-scaled instructions",
}


def explain(plan: Plan, compile: bool = False, first: Sequence[Section] = ()) -> Explanation:
    sections = [*first, *_overview(plan), *_layers(plan), *_launches(plan, compile), *_notes(plan)]
    sections += [(f"not {name}", reason) for name, reason in plan.lost.items()]
    return Explanation.of(sections, plan.strategy, plan.problem)


def _overview(plan: Plan) -> Iterator[Section]:
    problem, device = plan.problem, plan.selection.device
    yield "problem", str(problem)
    memory = f"{device.shared_bytes} bytes of shared memory"
    yield "device", f"{device.name}: {device.multiprocessors} multiprocessors, {memory}"
    yield "strategy", str(plan.strategy)
    yield "reason", plan.reason
    for title, sizes in (("line sizes", line_sizes(problem)), ("view line sizes", view_line_sizes(problem))):
        yield title, ", ".join(f"{name} {size}" for name, size in sizes._asdict().items())


def _layers(plan: Plan) -> Iterator[Section]:
    selection = plan.selection
    for config in (launch.config for launch in plan.launches if isinstance(launch.config, MatmulConfig)):
        block, tile = config.block, config.block.tile
        order = selection.order + (f" in strips of {selection.swizzle}" if selection.swizzle > 1 else "")
        if plan.problem.gathers_rows:
            yield "ids", "sorted by two launches first" if config.batch.bins else "read by each block, so nothing sorts"
        blocks = f"blocks of {selection.block[0]} x {selection.block[1]}, K in {selection.split_k} slice(s)"
        yield (
            "batch",
            f"{blocks}, order {order}, cube count {selection.cube_count}, runs of {selection.options.partition}",
        )
        steps = f"K steps of {tile.depth} in {block.stages} stage(s), read by {block.left.reader.kind}"
        ahead = ", fetched a step ahead into registers" if block.prefetch else ""
        yield "global", f"{steps}, {dtype_name(block.offsets)} offsets{ahead}"
        for operand, stage in zip(selection.operands, (block.left, block.right), strict=True):
            yield f"stage, {operand.name}", _stage(stage)
        sizes = f"{tile.rows} x {tile.cols} x {tile.depth}, {selection.operands[0].name} on the left"
        how = f", K split among {tile.warp_split} warps" * (tile.warp_split > 1) + ", as TF32" * (
            tile.precision == "tf32"
        )
        yield "tile", f"{tile.kind}, {sizes}, summed in {dtype_name(tile.product)}{how}"


def _stage(operand: OperandConfig) -> str:
    stage, steps = operand.stage, []
    if stage.decode:
        bits, high = stage.decode.bits, stage.decode.high_bits
        planes = f" in planes of {bits - high} and {high}" if high else ""
        steps.append(f"{bits}-bit codes{planes} unpacked in {'inline PTX' if stage.decode.ptx else 'plain Triton'}")
    if operand.reader.sub_scale:
        steps.append("sub-scales applied")
    if operand.reader.zero:
        steps.append("offset subtracted" if stage.sub_bits else "zero point subtracted")
    if stage.scaling:
        steps.append(_SCALINGS[stage.scaling])
    return ", ".join(
        [*steps, "multiplied as stored" if stage.scaling == "native" else f"multiplied as {dtype_name(stage.register)}"]
    )


def _launches(plan: Plan, compile: bool) -> Iterator[Section]:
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


def _notes(plan: Plan) -> Iterator[Section]:
    problem = plan.problem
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
