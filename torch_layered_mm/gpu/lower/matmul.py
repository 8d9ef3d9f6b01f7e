"""Turns a valid selection into launches: each layer's config, the arguments and the grid."""

from ...call.call import OPERAND_TENSORS, TERMS
from ...integers import cdiv
from ...problem.problem import OperandLayout
from ...quant.dtypes import FLOAT8S, HALVES
from ..select import hypercube
from ..select.dtypes import decodes_fused
from ..select.resources import epilogue_pieces, max_registers
from ..select.selection import THIN, Selection
from . import grouping, split_k
from .config import BatchConfig, GlobalConfig, MatmulConfig, ScaledConfig, TileConfig
from .epilogue import epilogue_config, with_tma_store
from .launch import AnyRows, Binder, Launch, offset_dtype
from .operands import operand_config
from .stage import decodes_zero_code

FP8_PROMOTION = 128  # Hopper sums fp8 products in about 14 bits


def matmul_launches(selection: Selection) -> tuple[Launch, ...]:
    """The matmul, and the launch that finishes its sums if it doesn't."""
    problem = selection.problem
    spans = [layout.span(problem.shape(name)) for name, layout in problem.layouts().items()]
    spans += [buffer.elements for buffer in split_k.buffers(selection).values()]
    binder = Binder(problem.batch, offset_dtype(max(spans)), problem.gathers_rows)

    left, right = (operand_config(selection, operand, binder) for operand in selection.operands)
    if not any(decodes_zero_code(operand.side) for operand in selection.operands):
        right = right._replace(stage=right.stage._replace(clear_tail=True))
    for copy in selection.copies:
        binder.pointers[copy.side] = binder.pointers[copy.side]._replace(name=copy.buffer)
    if selection.has_epilogue:
        epilogue = epilogue_config(problem, binder)._replace(pieces=epilogue_pieces(selection))
        epilogue = with_tma_store(epilogue, selection, binder) if selection.tma_store else epilogue
    else:
        epilogue, binder.pointers["out"] = None, split_k.bind_partials(problem, binder)

    tile, prefetch = _tile(selection), selection.options.prefetches
    block = GlobalConfig(left, right, tile, selection.swap, selection.stages, prefetch, epilogue, binder.offsets)
    config = MatmulConfig(_name(selection), _batch(selection), block)
    sizes, names = split_k.sizes_of(selection), (*OPERAND_TENSORS["lhs"], *OPERAND_TENSORS["rhs"], *TERMS, "out")
    entry = "matmul"
    if problem.grouping:
        entry, names = grouping.bind(problem, binder, names)
    matmul = binder.launch(entry, config, names, sizes, hypercube.grid(selection), selection.warps)
    # Told no limit, ptxas sometimes spills a few bytes to reach a round number of registers.
    has_limit = selection.device.capabilities.has_register_limit and not selection.algorithm.reader.is_specialized
    matmul = matmul._replace(stages=selection.stages, max_registers=max_registers(selection) if has_limit else None)
    if problem.grouping:
        return grouping.launches(selection, matmul)
    if config.batch.flat_grid and config.batch.partition == 1:
        rows = AnyRows(cdiv(problem.n, selection.block[1]) * selection.split_k)
        is_persistent = selection.cube_count == "sm"
        matmul = matmul._replace(
            any_rows=rows._replace(most=hypercube.persistent_programs(selection)) if is_persistent else rows
        )
    if selection.has_epilogue:
        return (matmul,)
    return matmul, split_k.reduce_launch(problem, sizes, binder.offsets, selection.dependent_launch)


def _tile(selection: Selection) -> TileConfig:
    left, right = selection.operands
    dtypes = selection.dtypes
    return TileConfig(
        selection.algorithm.tile.kind, left.rows, right.rows, selection.depth, dtypes.product, dtypes.total,
        precision="tf32" if selection.uses_tf32 else "ieee",
        promote_every=min(selection.span, FP8_PROMOTION) if dtypes.lhs in FLOAT8S else None,
        promote_steps=dtypes.lhs in FLOAT8S and selection.device.capabilities.has_short_fp8_sums,
        warp_split=selection.warp_split,
        scaled=_scaled(left.side) if dtypes.is_scaled else None,
        opaque_zeros=selection.feeds_wgmma_from_registers,
        merges_scales=not any(side.scale_kind and side.scale_kind.is_power_of_two for side in (left.side, right.side)),
        run=_run(selection),
    )  # fmt: skip


def _run(selection: Selection) -> int:
    """A thread that holds a sub-scale's whole run decodes that once, and not for every eight codes."""
    left, right = selection.operands
    side, is_thin = left.side, selection.on_tensor_cores and not selection.is_async and right.rows <= THIN
    is_in_registers = selection.device.capabilities.has_register_dot and left.register in HALVES and right.as_stored
    if not (is_thin and is_in_registers and side.format and side.packed_axis == -1 and selection.span % 128 == 0):
        return 0
    return (
        32 if side.format.sub else 8 * (len(side.format.planes) > 1 or decodes_fused(side, selection.scaling_of(side)))
    )


def _scaled(side: OperandLayout) -> ScaledConfig:
    assert side.scale_kind is not None
    return ScaledConfig(side.label, side.scale_kind.stored_as)


def _batch(selection: Selection) -> BatchConfig:
    return BatchConfig(
        block_m=selection.block[0],
        block_n=selection.block[1],
        rank=len(selection.problem.batch),
        split=not selection.has_epilogue,
        by_columns=selection.order.endswith("col"),
        swizzle=selection.swizzle,
        partition=selection.options.partition,
        looped=hypercube.is_looped(selection),
        flat_grid=selection.cube_count in ("flattened", "sm"),
        flatten=selection.flatten,
        specialize=selection.algorithm.reader.is_specialized,
        dependent=selection.dependent_launch,
        bins=grouping.bins(selection.problem),
    )


def _name(selection: Selection) -> str:
    problem = selection.problem
    parts = [selection.algorithm.name, problem.lhs.label, problem.rhs.label, "x".join(map(str, selection.block))]
    operator = "layered_gather_mm" if problem.gathers_rows else "layered_outer" if problem.grouping else "layered_mm"
    return "_".join([operator, *parts, *filter(None, [problem.activation if selection.has_epilogue else None])])
