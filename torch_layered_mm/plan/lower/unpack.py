"""The launch that unpacks a quantized operand into a transient dense copy."""

import math

import torch

from ...integers import cdiv
from ...quant.dtypes import dtype_name
from ..problem.lines import line, smallest_tile
from ..problem.problem import ALIGNMENT, WHOLE, Layout, Problem
from ..select import hypercube
from ..target.device import Device
from .config import BatchConfig, OperandConfig, Sizes, UnpackConfig
from .launch import Binder, Launch, offset_dtype
from .operands import reader_config
from .stage import stage_config


def unpack_launch(problem: Problem, name: str, dtype: torch.dtype, device: Device) -> tuple[Launch, Layout, int]:
    """The launch that writes a dense copy of an operand, with that copy's layout and its number of elements."""
    side = problem.side(name)
    parts = [layout for layout in (side.data, side.scale, side.zero) if layout]
    *batch, rows, k = problem.shape(name)
    batch = [size if any(part.axes[axis].covers for part in parts) else 1 for axis, size in enumerate(batch)]
    shape = (*batch, rows, k)
    by_rows = line(side.data, shape).axis == -2
    # The copy keeps the contiguous axis of the codes, padded so that a descriptor can read it.
    inner, outer = (rows, k) if by_rows else (k, rows)
    pitch = cdiv(inner, ALIGNMENT) * ALIGNMENT
    *batch_axes, outer_axis, inner_axis = Layout.contiguous(dtype, (*batch, outer, pitch)).axes
    batch_axes = [axis if size > 1 else WHOLE for axis, size in zip(batch_axes, batch, strict=True)]
    copy = Layout(dtype, (*batch_axes, inner_axis, outer_axis) if by_rows else (*batch_axes, outer_axis, inner_axis))

    binder = Binder(tuple(batch), offset_dtype(max(layout.span(shape) for layout in (*parts, copy))))
    block = tuple(map(max, (128, 32) if by_rows else (32, 128), smallest_tile(problem, name)))
    stage = stage_config(side, dtype, "operand", device)
    reader = reader_config(name, side, stage, shape, "mn", block, by_rows, binder)
    out = binder.view(f"{name}_unpacked", copy, shape, "mn", packed=True)
    label = f"layered_unpack_{side.label}_to_{dtype_name(dtype)}"
    config = UnpackConfig(label, BatchConfig(block[0], block[1], len(batch)), OperandConfig(reader, stage), out)
    blocks = hypercube.checked_count(math.prod(batch) * cdiv(rows, block[0]) * cdiv(k, block[1]))
    names = (name, f"{name}_scale", f"{name}_zero", f"{name}_unpacked")
    launch = binder.launch("unpack", config, names, Sizes(rows, k, 0, math.prod(batch)), (blocks, 1, 1), 4)
    return launch, copy, math.prod(batch) * outer * pitch
