"""The config of one operand: how it is read, and how its stage makes values of it."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from ...call.call import PART_ARGUMENTS
from ...integers import cdiv
from ...problem.lines import line
from ...problem.problem import ALIGNMENT, WHOLE, Axis, Layout, OperandLayout
from ...quant.part_table import WORD_PARTS
from ..select.selection import Selection, Tiled
from .config import OperandConfig, ReaderConfig, StageConfig, ViewConfig
from .launch import Binder, Descriptor, Pointer
from .stage import stage_config

T = TypeVar("T")


def operand_config(selection: Selection, operand: Tiled, binder: Binder) -> OperandConfig:
    name, side, rows, register = operand
    shape, (kind, has_descriptors, _) = selection.problem.shape(name), selection.algorithm.reader
    stage = stage_config(side, register, selection.scaling_of(side), selection.device)
    # Triton pipelines a tile whose rows are contiguous only if it reaches the dot with no transposition.
    may_transpose = has_descriptors or stage.packed_rows or operand == selection.operands[1]
    transposed = may_transpose and line(side.loaded, shape).axis == -2
    takes_words = stage.decode and stage.decode.ptx and stage.decode.high_bits and not has_descriptors
    data = _as_words(side, shape) if takes_words else side.loaded
    reader = reader_config(
        name, side, data, stage, shape, "mk" if name == "lhs" else "nk", (rows, selection.depth), transposed, binder
    )
    if side.virtual:
        binder.divides("k", side.virtual.line_size)
        return OperandConfig(reader._replace(kind="virtual", function=side.virtual.function), stage)

    # M is left out, since it changes from call to call. A prefetch reaches one step past the end.
    whole_rows = name == "rhs" and shape[-2] % rows == 0
    has_fixed_k = selection.problem.gathers_rows or not selection.problem.grouping
    whole_steps = has_fixed_k and shape[-1] % selection.depth == 0 and not selection.options.prefetches
    views = {part: _unmasked(getattr(reader, part), whole_rows, whole_steps) for part in side.layouts()}
    if reader.transposed:
        views["data"] = _unmasked(reader.data, whole_steps, whole_rows)
    reader = reader._replace(kind=kind, precompute=selection.precompute, **views)  # type: ignore[arg-type]
    if selection.stages > 1 and not selection.dtypes.is_scaled and selection.device.capabilities.has_async_loads:
        pipelined: dict[str, Any] = {
            part: _pipelined(selection, reader, getattr(reader, part), binder.pointers.get(argument))
            for part, argument in PART_ARGUMENTS[name].items()
            if part not in WORD_PARTS and (part != "scale" or stage.scaling != "total")
        }
        reader = reader._replace(**pipelined)
    if has_descriptors:
        reader = _described(reader, name, side.loaded, shape, binder)
    return OperandConfig(reader, stage)


def reader_config(
    name: str,
    side: OperandLayout,
    data: Layout,
    stage: StageConfig,
    shape: tuple[int, ...],
    sizes: str,
    tile: tuple[int, ...],
    transposed: bool,
    binder: Binder,
) -> ReaderConfig:
    if data.dtype.itemsize == 1 and (stage.decode or side.format):
        data = data._replace(dtype=torch.uint8 if stage.decode else stage.register)
    others = dict(side.others) | ({"high_codes": side.loaded_high} if side.loaded_high else {})
    if side.scale and (stage.scale_decode or stage.scaling == "native"):
        others["scale"] = side.scale._replace(dtype=torch.uint8)
    order = _transposed if transposed else tuple
    codes = binder.view(name, data._replace(axes=order(data.axes)), order(shape), "".join(order(sizes)), packed=True)
    views: dict[str, Any] = {
        part: binder.view(PART_ARGUMENTS[name][part], x, shape, sizes, packed=part in WORD_PARTS)
        for part, x in others.items()
    }
    return ReaderConfig("pointers", tile[0], tile[1], codes, **views, transposed=transposed)


def _as_words(side: OperandLayout, shape: tuple[int, ...]) -> Layout:
    """The decoder of two planes takes eight codes in a word, which would otherwise be put together from bytes."""
    data, packed = side.loaded, side.packed_axis
    axis, size = line(data, shape)
    if side.word_bits != 4 or data.dtype != torch.uint8 or axis != packed or size < 4:
        return data
    axes = [Axis(covers, stride // 4) for covers, stride in data.axes]
    axes[packed] = Axis(8, 1)
    return Layout(torch.int32, tuple(axes), data.alignment)


def _transposed(axes: Sequence[T]) -> tuple[T, ...]:
    return (*axes[:-2], axes[-1], axes[-2])


def _unmasked(view: ViewConfig | None, rows: bool, cols: bool) -> ViewConfig | None:
    return view and view._replace(row=view.row._replace(whole_tiles=rows), col=view.col._replace(whole_tiles=cols))


def _pipelined(
    selection: Selection, reader: ReaderConfig, view: ViewConfig | None, pointer: Pointer | None
) -> ViewConfig | None:
    """Asks for enough copies of a step's scales or zeros to give each thread four bytes."""
    if view is None or pointer is None or pointer.alignment < 4 or not view.row.is_contiguous or view.col.covers == 0:
        return view
    size = reader.rows * reader.depth // math.gcd(reader.depth, view.col.covers) * pointer.dtype.itemsize
    copies = max(1, 4 * selection.threads // size)
    return view._replace(copies=copies) if copies <= 4 and pointer.dtype.itemsize < 4 else view


def _described(reader: ReaderConfig, name: str, layout: Layout, shape: tuple[int, ...], binder: Binder) -> ReaderConfig:
    batched = any(axis != WHOLE for axis in layout.axes[:-2])
    matrix_axes = (-1, -2) if reader.transposed else (-2, -1)
    order = (0, *matrix_axes) if batched else matrix_axes
    extents = tuple(shape[axis] // layout.axes[axis].covers for axis in order)
    tile = (1, reader.rows, reader.depth)
    box = tuple(tile[axis] // layout.axes[axis].covers for axis in order)
    # A single row has no stride of its own, and a descriptor wants one.
    pitch = layout.axes[order[-2]].stride or cdiv(extents[-1], ALIGNMENT) * ALIGNMENT
    binder.strides[reader.data.row.slot] = pitch
    descriptor = Descriptor(
        extents,
        (layout.axes[0].stride, pitch, 1) if batched else (pitch, 1),
        box,
        follows_m=name == "lhs" and order == (-2, -1),
    )
    binder.pointers[name] = binder.pointers[name]._replace(
        alignment=ALIGNMENT, descriptor=descriptor if reader.kind == "host_tma" else None
    )
    return reader._replace(batched=batched)
