"""Turns a valid selection into launches: each layer's config, the arguments and the grid."""

import math
from collections.abc import Sequence
from typing import TypeVar

import torch

from ..quant.formats import FLOAT8S
from . import hypercube
from .config import (
    BatchConfig,
    EpilogueConfig,
    GlobalConfig,
    MatmulConfig,
    OperandConfig,
    ReaderConfig,
    ReduceConfig,
    Sizes,
    StageConfig,
    TileConfig,
    UnpackConfig,
    ViewConfig,
)
from .device import REGISTERS, Device
from .dtypes import HALVES
from .launch import Binder, Descriptor, Launch, Pointer, index_dtype
from .lines import line, smallest_tile
from .problem import ALIGNMENT, WHOLE, Layout, Problem, Side
from .selection import Selection, Tiled, cdiv, ceil_power_of_two
from .stage_setup import decodes_zero_code, stage_config

T = TypeVar("T")

TERMS = ("alpha", "bias", "residual")
FP8_PROMOTION = 128  # Hopper sums fp8 products in about 14 bits


def matmul_launches(selection: Selection, unpacked: tuple[str, ...] = ()) -> tuple[Launch, ...]:
    """The matmul, and the reduction after it if K is split. The `unpacked` operands are read from their copies."""
    problem, splits = selection.problem, selection.split_k
    spans = [layout.span(problem.shape(name)) for name, layout in problem.layouts().items()]
    partials = problem.batches * splits * problem.m * problem.n if splits > 1 else 0
    binder = Binder(problem.batch, index_dtype(max(partials, *spans)))

    left, right = (_operand(selection, operand, binder) for operand in selection.operands)
    if not any(decodes_zero_code(operand.side) for operand in selection.operands):
        right = right._replace(stage=right.stage._replace(clear_tail=True))
    for name in unpacked:
        binder.pointers[name] = binder.pointers[name]._replace(name=f"{name}_unpacked")
    if splits > 1:
        binder.pointers["out"] = _bind_partials(problem, binder)
    epilogue = _epilogue(problem, binder)._replace(pieces=selection.pieces) if splits == 1 else None

    block = GlobalConfig(
        left, right, _tile(selection), selection.swap, selection.stages, selection.prefetch, epilogue, binder.index
    )
    config = MatmulConfig(_name(selection), _batch(selection), block)
    steps = cdiv(cdiv(problem.k, selection.depth), splits)
    sizes = Sizes(problem.m, problem.n, problem.k, problem.batches, splits, steps)
    names = ("lhs", "lhs_scale", "lhs_zero", "rhs", "rhs_scale", "rhs_zero", *TERMS, "out")
    matmul = binder.launch("matmul", config, names, sizes, hypercube.grid(selection), selection.warps)
    matmul = matmul._replace(stages=selection.stages, max_registers=_max_registers(selection, block))
    return (matmul,) if splits == 1 else (matmul, _reduce(problem, sizes, binder.index))


def unpack_launch(problem: Problem, name: str, dtype: torch.dtype, device: Device) -> tuple[Launch, Layout, int]:
    """The launch that writes a dense copy of an operand, with that copy's layout and its number of elements."""
    side = problem.side(name)
    parts = [layout for layout in (side.data, side.scale, side.zero) if layout]
    *batch, rows, k = problem.shape(name)
    batch = [size if any(part.axes[axis].block for part in parts) else 1 for axis, size in enumerate(batch)]
    shape = (*batch, rows, k)
    by_rows = line(side.data, shape).axis == -2
    # The copy keeps the contiguous axis of the codes, padded so that a descriptor can read it.
    inner, outer = (rows, k) if by_rows else (k, rows)
    pitch = cdiv(inner, ALIGNMENT) * ALIGNMENT
    *batch_axes, outer_axis, inner_axis = Layout.contiguous(dtype, (*batch, outer, pitch)).axes
    batch_axes = [axis if size > 1 else WHOLE for axis, size in zip(batch_axes, batch, strict=True)]
    copy = Layout(dtype, (*batch_axes, inner_axis, outer_axis) if by_rows else (*batch_axes, outer_axis, inner_axis))

    binder = Binder(tuple(batch), index_dtype(max(layout.span(shape) for layout in (*parts, copy))))
    block = tuple(map(max, (128, 32) if by_rows else (32, 128), smallest_tile(problem, name)))
    stage = stage_config(side, dtype, "operand", device)
    reader = _reader(name, side, stage, shape, "mn", block, by_rows, binder)
    out = binder.view(f"{name}_unpacked", copy, shape, "mn", packed=True)
    label = f"layered_unpack_{_label(side)}_to_{_dtype_name(dtype)}"
    config = UnpackConfig(label, BatchConfig(block[0], block[1], len(batch)), OperandConfig(reader, stage), out)
    blocks = hypercube.checked_count(math.prod(batch) * cdiv(rows, block[0]) * cdiv(k, block[1]))
    names = (name, f"{name}_scale", f"{name}_zero", f"{name}_unpacked")
    launch = binder.launch("unpack", config, names, Sizes(rows, k, 0, math.prod(batch)), (blocks, 1, 1), 4)
    return launch, copy, math.prod(batch) * outer * pitch


def _operand(selection: Selection, operand: Tiled, binder: Binder) -> OperandConfig:
    name, side, rows, register = operand
    shape, kind = selection.problem.shape(name), selection.algorithm.reader
    stage = stage_config(side, register, selection.scaling_of(side), selection.device)
    # Triton pipelines a tile whose rows are contiguous only if it reaches the dot with no transposition.
    may_turn = kind != "pointers" or stage.packed_rows or operand == selection.operands[1]
    transposed = may_turn and line(side.loaded, shape).axis == -2
    reader = _reader(
        name, side, stage, shape, "mk" if name == "lhs" else "nk", (rows, selection.depth), transposed, binder
    )
    if side.virtual:
        binder.divides("k", side.virtual.line_size)
        return OperandConfig(reader._replace(kind="virtual", function=side.virtual.function), stage)

    # M is left out, since it changes from call to call. A prefetch reaches one step past the end.
    whole_rows = name == "rhs" and shape[-2] % rows == 0
    whole_steps = shape[-1] % selection.depth == 0 and not selection.prefetch
    views = {part: _unmasked(getattr(reader, part), whole_rows, whole_steps) for part in ("data", "scale", "zero")}
    if reader.transposed:
        views["data"] = _unmasked(reader.data, whole_steps, whole_rows)
    reader = reader._replace(kind=kind, precompute=selection.precompute, **views)  # type: ignore[arg-type]
    if selection.stages > 1 and selection.device.sm:
        zero = _pipelined(selection, reader, reader.zero, binder.pointers.get(f"{name}_zero"))
        scale = _pipelined(selection, reader, reader.scale, binder.pointers.get(f"{name}_scale"))
        reader = reader._replace(zero=zero, scale=reader.scale if stage.scaling == "total" else scale)
    if kind != "pointers":
        reader = _described(reader, name, side.loaded, shape, binder)
    return OperandConfig(reader, stage)


def _reader(
    name: str,
    side: Side,
    stage: StageConfig,
    shape: tuple[int, ...],
    sizes: str,
    tile: tuple[int, ...],
    transposed: bool,
    binder: Binder,
) -> ReaderConfig:
    data = side.loaded
    if data.dtype.itemsize == 1 and (stage.decode or side.format):
        data = data._replace(dtype=torch.uint8 if stage.decode else stage.register)
    scale = side.scale._replace(dtype=torch.uint8) if side.scale and stage.scale_decode else side.scale
    order = _turned if transposed else tuple
    return ReaderConfig(
        "pointers", tile[0], tile[1],
        binder.view(name, data._replace(axes=order(data.axes)), order(shape), "".join(order(sizes)), packed=True),
        scale and binder.view(f"{name}_scale", scale, shape, sizes),
        side.zero and binder.view(f"{name}_zero", side.zero, shape, sizes),
        transposed=transposed,
    )  # fmt: skip


def _turned(axes: Sequence[T]) -> tuple[T, ...]:
    return (*axes[:-2], axes[-1], axes[-2])


def _unmasked(view: ViewConfig | None, rows: bool, cols: bool) -> ViewConfig | None:
    return view and view._replace(row=view.row._replace(whole_tiles=rows), col=view.col._replace(whole_tiles=cols))


def _pipelined(
    selection: Selection, reader: ReaderConfig, view: ViewConfig | None, pointer: Pointer | None
) -> ViewConfig | None:
    """Asks for enough copies of a step's scales or zeros to give each thread four bytes."""
    if view is None or pointer is None or pointer.alignment < 4 or not view.row.is_contiguous or view.col.block == 0:
        return view
    size = reader.rows * reader.depth // math.gcd(reader.depth, view.col.block) * pointer.dtype.itemsize
    copies = max(1, 4 * selection.threads // size)
    return view._replace(copies=copies) if copies <= 4 and pointer.dtype.itemsize < 4 else view


def _described(reader: ReaderConfig, name: str, layout: Layout, shape: tuple[int, ...], binder: Binder) -> ReaderConfig:
    batched = any(axis != WHOLE for axis in layout.axes[:-2])
    order = [0] * batched + ([-1, -2] if reader.transposed else [-2, -1])
    extents = tuple(shape[axis] // layout.axes[axis].block for axis in order)
    tile = (1, reader.rows, reader.depth)
    box = tuple(tile[axis] // layout.axes[axis].block for axis in order)
    # A single row has no stride of its own, and a descriptor wants one.
    pitch = layout.axes[order[-2]].stride or cdiv(extents[-1], ALIGNMENT) * ALIGNMENT
    binder.strides[reader.data.row.slot] = pitch
    descriptor = Descriptor(extents, (*[layout.axes[0].stride] * batched, pitch, 1), box)
    binder.pointers[name] = binder.pointers[name]._replace(
        alignment=ALIGNMENT, descriptor=descriptor if reader.kind == "host_tma" else None
    )
    return reader._replace(batched=batched)


def _tile(selection: Selection) -> TileConfig:
    left, right = selection.operands
    dtypes = selection.dtypes
    return TileConfig(
        selection.algorithm.tile, left.rows, right.rows, selection.depth, dtypes.product, dtypes.total,
        precision="tf32" if selection.precision == "tf32" else "ieee",
        promote_every=min(selection.depth, FP8_PROMOTION) if dtypes.lhs in FLOAT8S else None,
    )  # fmt: skip


def _batch(selection: Selection) -> BatchConfig:
    return BatchConfig(
        block_m=selection.block[0],
        block_n=selection.block[1],
        rank=len(selection.problem.batch),
        split=selection.split_k > 1,
        by_columns=selection.order.endswith("col"),
        swizzle=selection.swizzle,
        partition=selection.partition,
        looped=hypercube.is_looped(selection),
        flat_grid=selection.cube_count in ("flattened", "sm"),
        flatten=selection.flatten,
        specialize=selection.algorithm.specialized,
    )


def _epilogue(problem: Problem, binder: Binder) -> EpilogueConfig:
    layouts = problem.layouts()
    views = {
        name: binder.view(name, layouts[name], problem.shape(name), "mn") for name in (*TERMS, "out") if name in layouts
    }
    if problem.writer:
        binder.divides("n", problem.writer.line_size)
    if problem.activation == "swiglu":  # the output's and the residual's lines divide N / 2
        for name in ("out", "residual"):
            if name in views and views[name].col.is_contiguous:
                binder.divides("n", 2 * binder.pointers[name].alignment // layouts[name].dtype.itemsize)
    function = problem.writer.function if problem.writer else None
    return EpilogueConfig(problem.epilogue_dtype, problem.activation, *map(views.get, TERMS), views["out"], function)  # type: ignore[arg-type,call-arg]


def _bind_partials(problem: Problem, binder: Binder) -> Pointer:
    binder.divides("n", math.gcd(problem.n, ALIGNMENT // problem.sum_dtype.itemsize))
    return Pointer("partials", problem.sum_dtype, ALIGNMENT)


def _reduce(problem: Problem, sizes: Sizes, index: torch.dtype) -> Launch:
    binder = Binder(problem.batch, index)
    binder.pointers["partials"] = _bind_partials(problem, binder)
    cols = min(max(ceil_power_of_two(problem.n), 2), 256)
    batch = BatchConfig(256 // cols, cols, len(problem.batch))
    config = ReduceConfig("layered_reduce_split_k", batch, _epilogue(problem, binder), index)
    blocks = hypercube.checked_count(problem.batches * cdiv(problem.m, batch.block_m) * cdiv(problem.n, cols))
    return binder.launch("reduce", config, ("partials", *TERMS, "out"), sizes, (blocks, 1, 1), 2)


def _max_registers(selection: Selection, block: GlobalConfig) -> int | None:
    """Told no limit, ptxas sometimes spills a few bytes to reach a round number of registers."""
    if not selection.device.sm or selection.algorithm.specialized:
        return None
    # A block leaves its neighbours their share of registers, if it is lean enough to do without.
    stages = (block.left.stage, block.right.stage)
    totals = 2 if any(stage.scaling == "product" for stage in stages) else 1
    is_small = totals * math.prod(selection.block[:2]) <= 64 * selection.threads and selection.depth <= 128
    in_halves = all(stage.register in HALVES and (not stage.decode or stage.arithmetic in HALVES) for stage in stages)
    neighbours = selection.neighbours if is_small and in_halves else 1
    return min(255, REGISTERS // (selection.threads * neighbours) // 8 * 8)


def _name(selection: Selection) -> str:
    problem = selection.problem
    parts = [selection.algorithm.name, _label(problem.lhs), _label(problem.rhs), "x".join(map(str, selection.block))]
    return "_".join(["layered_mm", *parts, *filter(None, [problem.activation if selection.split_k == 1 else None])])


def _label(side: Side) -> str:
    return side.format.name if side.format else _dtype_name(side.data.dtype)


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
