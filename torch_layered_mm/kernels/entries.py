"""The kernels that are launched: the one matmul, and three small ones made of the same parts."""

from typing import Any

import triton
import triton.language as tl

from . import batch, encode, epilogue, global_, readers, split_k, stage, views


def profile_name(specialization: Any) -> str:
    return specialization.constants["CONFIG"].name.value


@triton.jit(repr=profile_name)
def matmul(
    lhs: tl.tensor,
    lhs_scale: tl.tensor,
    lhs_zero: tl.tensor,
    rhs: tl.tensor,
    rhs_scale: tl.tensor,
    rhs_zero: tl.tensor,
    alpha: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    CONFIG: tl.constexpr,
) -> None:
    BATCH: tl.constexpr = CONFIG.batch
    BLOCK: tl.constexpr = CONFIG.block
    LHS: tl.constexpr = BLOCK.right.reader if BLOCK.swap else BLOCK.left.reader
    RHS: tl.constexpr = BLOCK.left.reader if BLOCK.swap else BLOCK.right.reader
    if BATCH.dependent:
        early = batch.block(0, sizes, BATCH)
        if not BATCH.looped and RHS.kind == "pointers":
            weight = readers.source(rhs, rhs_scale, rhs_zero, strides, early.batch, early.n, sizes.n, sizes.k, RHS)
            readers.prefetch(weight, early.split * sizes.slice_steps * BLOCK.tile.depth, RHS)
        batch.wait_for_inputs()
    lhs_data = readers.describe(lhs, strides, sizes.m, sizes, LHS)
    rhs_data = readers.describe(rhs, strides, sizes.n, sizes, RHS)

    # A loop of one turn is folded away.
    turns = batch.turns(sizes, BATCH) if BATCH.looped else 1
    for turn in tl.range(0, turns, flatten=BATCH.flatten, warp_specialize=BATCH.specialize):
        block = batch.block(turn, sizes, BATCH)
        a = readers.source(lhs_data, lhs_scale, lhs_zero, strides, block.batch, block.m, sizes.m, sizes.k, LHS)
        b = readers.source(rhs_data, rhs_scale, rhs_zero, strides, block.batch, block.n, sizes.n, sizes.k, RHS)

        first, last = split_k.steps(block, sizes, BLOCK.tile.depth, BATCH)
        if BLOCK.swap:
            total = tl.trans(global_.accumulate(b, a, first, last, BLOCK))
        else:
            total = global_.accumulate(a, b, first, last, BLOCK)

        if BATCH.split:
            split_k.store(out, total, block, sizes, BATCH, BLOCK.offsets)
        else:
            epilogue.write(
                total, alpha, bias, residual, out, block, sizes, strides, BLOCK.epilogue, BLOCK.epilogue.pieces
            )


@triton.jit(repr=profile_name)
def reduce(
    partials: tl.tensor,
    alpha: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    CONFIG: tl.constexpr,
) -> None:
    """Finishes a product whose K was split."""
    block = batch.block(0, sizes, CONFIG.batch)
    if CONFIG.batch.dependent:
        batch.wait_for_inputs()
    total = split_k.total(partials, block, sizes, CONFIG.batch, CONFIG.offsets)
    epilogue.write(total, alpha, bias, residual, out, block, sizes, strides, CONFIG.epilogue, 1)


@triton.jit(repr=profile_name)
def unpack(
    data: tl.tensor,
    scale: tl.tensor,
    zero: tl.tensor,
    out: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    CONFIG: tl.constexpr,
) -> None:
    """Writes a dense copy of a quantized operand, whose rows and K are `sizes.m` and `sizes.n`."""
    READER: tl.constexpr = CONFIG.operand.reader
    block = batch.block(0, sizes, CONFIG.batch)
    source = readers.source(data, scale, zero, strides, block.batch, block.m, sizes.m, sizes.n, READER)
    fetched = readers.fetch(source, readers.begin(source, block.n, READER), block.n, CONFIG.operand.stage, READER)
    view = views.matrix(out, strides, block.batch, CONFIG.out)
    views.store(view, (block.m, block.n), (sizes.m, sizes.n), stage.values(fetched, CONFIG.operand), CONFIG.out)


@triton.jit(repr=profile_name)
def quantize(
    x: tl.tensor, codes: tl.tensor, scale: tl.tensor, sizes: tl.tuple, strides: tl.tuple, CONFIG: tl.constexpr
) -> None:
    """Quantizes one group of a few rows. There are `sizes.m` rows of `sizes.n` values, in groups of `sizes.k`."""
    ROWS: tl.constexpr = CONFIG.batch.block_m
    CHUNK: tl.constexpr = CONFIG.batch.block_n
    groups = tl.cdiv(sizes.n, sizes.k)
    row, group = tl.program_id(0) // groups * ROWS, tl.program_id(0) % groups
    first = group * sizes.k
    end = (sizes.m, tl.minimum(first + sizes.k, sizes.n))
    source = views.matrix(x, strides, 0, CONFIG.x)

    # Every chunk is read twice, the second time from the cache.
    high = tl.full((ROWS, CHUNK), -float("inf"), tl.float32)
    low = -high
    for k in range(first, end[1], CHUNK):
        pointers, inside = views.locate(source, (row, k), end, ROWS, CHUNK, CONFIG.x)
        values = tl.load(pointers, mask=inside).to(tl.float32)
        high = tl.where(inside, tl.maximum(high, tl.where(values != values, float("inf"), values)), high)
        low = tl.where(inside, tl.minimum(low, values), low)
    scales = encode.scale(tl.max(high, 1)[:, None], tl.min(low, 1)[:, None], scale.dtype.element_ty, CONFIG)
    views.store(views.matrix(scale, strides, 0, CONFIG.scale), (row, group), (sizes.m, groups), scales, CONFIG.scale)

    for k in range(first, end[1], CHUNK):
        values = views.load(source, (row, k), end, ROWS, CHUNK, CONFIG.x).to(tl.float32)
        encoded = encode.codes(values, scales.to(tl.float32), CONFIG)
        views.store(views.matrix(codes, strides, 0, CONFIG.codes), (row, k), end, encoded, CONFIG.codes)
