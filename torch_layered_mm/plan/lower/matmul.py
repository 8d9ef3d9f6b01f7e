"""Turns a valid selection into launches: each layer's config, the arguments and the grid."""

import math

import torch

from ...integers import cdiv, ceil_power_of_two
from ...quant.dtypes import FLOAT8S, HALVES
from ..problem.problem import ALIGNMENT, Problem
from ..select import hypercube
from ..select.selection import Selection
from ..target.device import REGISTERS
from .config import BatchConfig, EpilogueConfig, GlobalConfig, MatmulConfig, ReduceConfig, Sizes, TileConfig
from .launch import Binder, Launch, Pointer, offset_dtype
from .operands import operand_config
from .stage import decodes_zero_code

TERMS = ("alpha", "bias", "residual")
FP8_PROMOTION = 128  # Hopper sums fp8 products in about 14 bits


def matmul_launches(selection: Selection, unpacked: tuple[str, ...] = ()) -> tuple[Launch, ...]:
    """The matmul, and the reduction after it if K is split. The `unpacked` operands are read from their copies."""
    problem, splits = selection.problem, selection.split_k
    spans = [layout.span(problem.shape(name)) for name, layout in problem.layouts().items()]
    partials = problem.batches * splits * problem.m * problem.n if splits > 1 else 0
    binder = Binder(problem.batch, offset_dtype(max(partials, *spans)))

    left, right = (operand_config(selection, operand, binder) for operand in selection.operands)
    if not any(decodes_zero_code(operand.side) for operand in selection.operands):
        right = right._replace(stage=right.stage._replace(clear_tail=True))
    for name in unpacked:
        binder.pointers[name] = binder.pointers[name]._replace(name=f"{name}_unpacked")
    if splits > 1:
        binder.pointers["out"] = _bind_partials(problem, binder)
    epilogue = _epilogue(problem, binder)._replace(pieces=selection.pieces) if splits == 1 else None

    block = GlobalConfig(
        left, right, _tile(selection), selection.swap, selection.stages, selection.prefetch, epilogue, binder.offsets
    )
    config = MatmulConfig(_name(selection), _batch(selection), block)
    steps = cdiv(cdiv(problem.k, selection.depth), splits)
    sizes = Sizes(problem.m, problem.n, problem.k, problem.batches, splits, steps)
    names = ("lhs", "lhs_scale", "lhs_zero", "rhs", "rhs_scale", "rhs_zero", *TERMS, "out")
    matmul = binder.launch("matmul", config, names, sizes, hypercube.grid(selection), selection.warps)
    matmul = matmul._replace(stages=selection.stages, max_registers=_max_registers(selection, block))
    return (matmul,) if splits == 1 else (matmul, _reduce(problem, sizes, binder.offsets))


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
    alpha, bias, residual = map(views.get, TERMS)
    return EpilogueConfig(problem.epilogue_dtype, problem.activation, alpha, bias, residual, views["out"], function)


def _bind_partials(problem: Problem, binder: Binder) -> Pointer:
    binder.divides("n", math.gcd(problem.n, ALIGNMENT // problem.sum_dtype.itemsize))
    return Pointer("partials", problem.sum_dtype, ALIGNMENT)


def _reduce(problem: Problem, sizes: Sizes, offsets: torch.dtype) -> Launch:
    binder = Binder(problem.batch, offsets)
    binder.pointers["partials"] = _bind_partials(problem, binder)
    cols = min(max(ceil_power_of_two(problem.n), 2), 256)
    batch = BatchConfig(256 // cols, cols, len(problem.batch))
    config = ReduceConfig("layered_reduce_split_k", batch, _epilogue(problem, binder), offsets)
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
    neighbours = selection.blocks_per_sm if is_small and in_halves else 1
    return min(255, REGISTERS // (selection.threads * neighbours) // 8 * 8)


def _name(selection: Selection) -> str:
    problem = selection.problem
    parts = [selection.algorithm.name, problem.lhs.label, problem.rhs.label, "x".join(map(str, selection.block))]
    return "_".join(["layered_mm", *parts, *filter(None, [problem.activation if selection.split_k == 1 else None])])
