"""Turns a valid selection into launches: each layer's config, the arguments and the grid."""

import math

from ...call.call import NAMES, TERMS
from ...quant.dtypes import FLOAT8S, HALVES
from ..select import hypercube
from ..select.resources import blocks_per_sm, epilogue_pieces
from ..select.selection import Selection
from ..target.device import REGISTERS
from . import split_k
from .config import BatchConfig, GlobalConfig, MatmulConfig, TileConfig
from .epilogue import epilogue_config
from .launch import Binder, Launch, offset_dtype
from .operands import operand_config
from .stage import decodes_zero_code

FP8_PROMOTION = 128  # Hopper sums fp8 products in about 14 bits


def matmul_launches(selection: Selection) -> tuple[Launch, ...]:
    """The matmul, and the launch that finishes its sums if it doesn't."""
    problem = selection.problem
    spans = [layout.span(problem.shape(name)) for name, layout in problem.layouts().items()]
    spans += [buffer.elements for buffer in split_k.buffers(selection).values()]
    binder = Binder(problem.batch, offset_dtype(max(spans)))

    left, right = (operand_config(selection, operand, binder) for operand in selection.operands)
    if not any(decodes_zero_code(operand.side) for operand in selection.operands):
        right = right._replace(stage=right.stage._replace(clear_tail=True))
    for copy in selection.copies:
        binder.pointers[copy.side] = binder.pointers[copy.side]._replace(name=copy.buffer)
    if selection.has_epilogue:
        epilogue = epilogue_config(problem, binder)._replace(pieces=epilogue_pieces(selection))
    else:
        epilogue, binder.pointers["out"] = None, split_k.bind_partials(problem, binder)

    block = GlobalConfig(
        left,
        right,
        _tile(selection),
        selection.swap,
        selection.stages,
        selection.options.prefetches,
        epilogue,
        binder.offsets,
    )
    config = MatmulConfig(_name(selection), _batch(selection), block)
    sizes, names = split_k.sizes_of(selection), (*NAMES["lhs"].tensors, *NAMES["rhs"].tensors, *TERMS, "out")
    matmul = binder.launch("matmul", config, names, sizes, hypercube.grid(selection), selection.warps)
    matmul = matmul._replace(stages=selection.stages, max_registers=_max_registers(selection, block))
    return (matmul,) if selection.has_epilogue else (matmul, split_k.reduce_launch(problem, sizes, binder.offsets))


def _tile(selection: Selection) -> TileConfig:
    left, right = selection.operands
    dtypes = selection.dtypes
    return TileConfig(
        selection.algorithm.tile.kind, left.rows, right.rows, selection.depth, dtypes.product, dtypes.total,
        precision="tf32" if selection.uses_tf32 else "ieee",
        promote_every=min(selection.depth, FP8_PROMOTION) if dtypes.lhs in FLOAT8S else None,
    )  # fmt: skip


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
    )


def _max_registers(selection: Selection, block: GlobalConfig) -> int | None:
    """Told no limit, ptxas sometimes spills a few bytes to reach a round number of registers."""
    if not selection.device.capabilities.has_register_limit or selection.algorithm.reader.is_specialized:
        return None
    # A block leaves its neighbours their share of registers, if it is lean enough to do without.
    stages = (block.left.stage, block.right.stage)
    totals = 2 if any(stage.scaling == "product" for stage in stages) else 1
    is_small = totals * math.prod(selection.block[:2]) <= 64 * selection.threads and selection.depth <= 128
    in_halves = all(stage.register in HALVES and (not stage.decode or stage.arithmetic in HALVES) for stage in stages)
    neighbours = blocks_per_sm(selection) if is_small and in_halves else 1
    return min(255, REGISTERS // (selection.threads * neighbours) // 8 * 8)


def _name(selection: Selection) -> str:
    problem = selection.problem
    parts = [selection.algorithm.name, problem.lhs.label, problem.rhs.label, "x".join(map(str, selection.block))]
    return "_".join(["layered_mm", *parts, *filter(None, [problem.activation if selection.has_epilogue else None])])
