"""The launch that unpacks a quantized operand into a transient dense copy."""

import math

from ...call.call import OPERAND_TENSORS
from ...integers import cdiv
from ...problem.lines import line, smallest_tile
from ...quant.dtypes import dtype_name
from ..select import hypercube
from ..select.unpacking import DenseCopy
from ..target.device import Device
from .config import BatchConfig, OperandConfig, Sizes, UnpackConfig
from .launch import Binder, Launch, offset_dtype
from .operands import reader_config
from .stage import stage_config


def unpack_launch(copy: DenseCopy, device: Device) -> Launch:
    name, shape, dtype = copy.side, copy.shape, copy.layout.dtype
    side, (*batch, rows, k) = copy.source.side(name), shape
    along_rows = line(side.data, shape).axis == -2
    binder = Binder(
        tuple(batch), offset_dtype(max(layout.span(shape) for layout in (*side.layouts().values(), copy.layout)))
    )
    block = tuple(map(max, (128, 32) if along_rows else (32, 128), smallest_tile(copy.source, name)))
    stage = stage_config(side, dtype, "operand", device)
    reader = reader_config(name, side, side.loaded, stage, shape, "mn", block, along_rows, binder)
    out = binder.view(copy.buffer, copy.layout, shape, "mn", packed=True)
    label = f"layered_unpack_{side.label}_to_{dtype_name(dtype)}"
    config = UnpackConfig(label, BatchConfig(block[0], block[1], len(batch)), OperandConfig(reader, stage), out)
    blocks = hypercube.checked_count(math.prod(batch) * cdiv(rows, block[0]) * cdiv(k, block[1]))
    names = (*OPERAND_TENSORS[name], copy.buffer)
    return binder.launch("unpack", config, names, Sizes(rows, k, 0, math.prod(batch)), (blocks, 1, 1), 4)
