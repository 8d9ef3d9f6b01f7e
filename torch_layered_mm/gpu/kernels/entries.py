"""The kernels that are launched: the one matmul under three batch layers, and small ones made of the same parts."""

from typing import Any

import triton
import triton.language as tl

from ..lower.config import Sizes
from . import batch, encode, epilogue, global_, groups, readers, split_k, stage, views
from .batch import Block


def profile_name(specialization: Any) -> str:
    return specialization.constants["CONFIG"].name.value


@triton.jit(repr=profile_name)
def matmul(
    lhs: tl.tensor,
    lhs_high_codes: tl.tensor,
    lhs_sub_scale: tl.tensor,
    lhs_scale: tl.tensor,
    lhs_zero: tl.tensor,
    rhs: tl.tensor,
    rhs_high_codes: tl.tensor,
    rhs_sub_scale: tl.tensor,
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
            weight = readers.source(
                rhs,
                (rhs_high_codes, rhs_sub_scale, rhs_scale, rhs_zero),
                strides,
                early.batch,
                early.n,
                sizes.n,
                sizes.k,
                RHS,
            )
            readers.prefetch(weight, early.split * sizes.slice_steps * BLOCK.tile.depth, RHS)
        batch.wait_for_inputs()
    lhs_data = readers.describe(lhs, strides, sizes.m, sizes, LHS)
    rhs_data = readers.describe(rhs, strides, sizes.n, sizes, RHS)

    # A loop of one turn is folded away.
    turns = batch.turns(sizes, BATCH) if BATCH.looped else 1
    for turn in tl.range(0, turns, flatten=BATCH.flatten, warp_specialize=BATCH.specialize):
        block = batch.block(turn, sizes, BATCH)
        _compute(
            block, block.batch, lhs_data, (lhs_high_codes, lhs_sub_scale, lhs_scale, lhs_zero),
            rhs_data, (rhs_high_codes, rhs_sub_scale, rhs_scale, rhs_zero),
            alpha, bias, residual, out, sizes, strides, CONFIG,
        )  # fmt: skip


@triton.jit(repr=profile_name)
def gather_matmul(
    ids: tl.tensor,
    starts: tl.tensor,
    order: tl.tensor,
    lhs: tl.tensor,
    lhs_high_codes: tl.tensor,
    lhs_sub_scale: tl.tensor,
    lhs_scale: tl.tensor,
    lhs_zero: tl.tensor,
    rhs: tl.tensor,
    rhs_high_codes: tl.tensor,
    rhs_sub_scale: tl.tensor,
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
    """A grouped product, with `sizes.m` ids among `sizes.batches` experts."""
    BATCH: tl.constexpr = CONFIG.batch
    cols = tl.cdiv(sizes.n, BATCH.block_n)
    slot, col = batch.place(tl.program_id(0), tl.num_programs(0) // cols, cols, BATCH)
    if BATCH.bins == 0:
        expert, rows = groups.among_few(ids, slot, sizes, BATCH.block_m)
    else:
        expert, rows = groups.among_sorted(starts, order, slot, sizes, BATCH.block_m, BATCH.bins)
    block = Block(expert, tl.full((), 0, tl.int32), rows, col * BATCH.block_n)
    if expert < sizes.batches:
        _compute(
            block, expert, lhs, (lhs_high_codes, lhs_sub_scale, lhs_scale, lhs_zero),
            rhs, (rhs_high_codes, rhs_sub_scale, rhs_scale, rhs_zero),
            alpha, bias, residual, out, sizes, strides, CONFIG,
        )  # fmt: skip
    elif expert == sizes.batches:
        epilogue.write_zeros(out, block, sizes, strides, BATCH.block_m, BATCH.block_n, CONFIG.block.epilogue)


@triton.jit(repr=profile_name)
def outer_sums(
    starts: tl.tensor,
    lhs: tl.tensor,
    rhs: tl.tensor,
    out: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    CONFIG: tl.constexpr,
) -> None:
    """The gradient of a grouped product's weights. Expert e sums over K from `starts[e]` to `starts[e + 1]`."""
    block = batch.block(0, sizes, CONFIG.batch)
    first = tl.load(starts + block.batch)
    own = Sizes(
        sizes.m, sizes.n, tl.load(starts + block.batch + 1) - first, sizes.batches, sizes.splits, sizes.slice_steps
    )
    _compute(
        block, first, lhs, (None, None, None, None), rhs, (None, None, None, None),
        None, None, None, out, own, strides, CONFIG,
    )  # fmt: skip


@triton.jit
def _compute(
    block: Block,
    matrix: tl.tensor,
    lhs: tl.tensor,
    lhs_parts: tl.tuple,
    rhs: tl.tensor,
    rhs_parts: tl.tuple,
    alpha: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    CONFIG: tl.constexpr,
) -> None:
    """One block of the output. `matrix` is the operands' batch."""
    BATCH: tl.constexpr = CONFIG.batch
    BLOCK: tl.constexpr = CONFIG.block
    LHS: tl.constexpr = BLOCK.right.reader if BLOCK.swap else BLOCK.left.reader
    RHS: tl.constexpr = BLOCK.left.reader if BLOCK.swap else BLOCK.right.reader
    a = readers.source(lhs, lhs_parts, strides, matrix, block.m, sizes.m, sizes.k, LHS)
    b = readers.source(rhs, rhs_parts, strides, matrix, block.n, sizes.n, sizes.k, RHS)

    first, last = split_k.steps(block, sizes, BLOCK.tile.depth, BATCH)
    if BLOCK.swap:
        total = tl.trans(global_.accumulate(b, a, first, last, BLOCK))
    else:
        total = global_.accumulate(a, b, first, last, BLOCK)

    if BATCH.split:
        split_k.store(out, total, block, sizes, BATCH, BLOCK.offsets)
    else:
        epilogue.write(total, alpha, bias, residual, out, block, sizes, strides, BLOCK.epilogue, BLOCK.epilogue.pieces)


@triton.jit(repr=profile_name)
def count_ids(ids: tl.tensor, counts: tl.tensor, sizes: tl.tuple, strides: tl.tuple, CONFIG: tl.constexpr) -> None:
    groups.count(ids, counts, sizes, CONFIG.batch.block_m, CONFIG.batch.bins)


@triton.jit(repr=profile_name)
def place_ids(
    ids: tl.tensor,
    counts: tl.tensor,
    starts: tl.tensor,
    order: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    CONFIG: tl.constexpr,
) -> None:
    groups.place(ids, counts, starts, order, sizes, CONFIG.batch.block_m, CONFIG.batch.bins, CONFIG.rows)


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
    high_codes: tl.tensor,
    sub_scale: tl.tensor,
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
    source = readers.source(
        data, (high_codes, sub_scale, scale, zero), strides, block.batch, block.m, sizes.m, sizes.n, READER
    )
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
