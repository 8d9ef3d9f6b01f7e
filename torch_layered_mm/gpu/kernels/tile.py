"""The tile layer: one multiply-accumulate of a (rows, K) tile by a (cols, K) tile."""

import triton
import triton.language as tl


@triton.jit
def zeros(TILE: tl.constexpr) -> tl.tensor:
    # Products stay spread along K, over warps or a vector's threads, until the loop ends: sums are exchanged once.
    if TILE.warp_split > 1:
        return tl.zeros((TILE.warp_split, TILE.rows, TILE.cols), TILE.product)
    else:
        return tl.zeros((TILE.rows, TILE.depth if TILE.kind == "vecmat" else TILE.cols), TILE.product)


@triton.jit
def opaque(zeros: tl.tensor, k: tl.tensor) -> tl.tensor:
    """The same zeros, from the sign bit of K and an instruction that ptxas can't move or see through."""
    sign = tl.full(zeros.shape, 0, tl.int32) + (k >> 31)
    bits = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [sign], tl.int32, is_pure=False, pack=1)
    return bits.to(zeros.dtype, bitcast=True)


@triton.jit
def by_warps(values: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """(rows, K) as (warp, rows, K / warps)."""
    WARPS: tl.constexpr = TILE.warp_split
    return tl.permute(tl.reshape(values, values.shape[0], WARPS, values.shape[1] // WARPS), 1, 0, 2)


@triton.jit
def _in_runs(values: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Reorders K, which a dot allows, so that each of `mma.sync`'s threads holds RUN neighbours. No data moves.

    Triton gives a thread pair j of two eights that lie 32 apart, for its j-th instruction. Here they are neighbours.
    """
    ROWS: tl.constexpr = values.shape[0]
    DEPTH: tl.constexpr = values.shape[1]
    if RUN == 8:  # two eights, threads, pairs of pairs, pairs
        turned = tl.permute(tl.reshape(values, ROWS, DEPTH // 64, 2, 4, 2, 2, 2), 0, 1, 5, 3, 2, 4, 6)
    else:  # threads, sixteens, pairs of pairs, pairs
        turned = tl.permute(tl.reshape(values, ROWS, DEPTH // 128, 4, 2, 4, 2, 2), 0, 1, 3, 5, 2, 4, 6)
    return tl.reshape(turned, ROWS, DEPTH)


@triton.jit
def multiply_scaled(total: tl.tensor, left: tl.tuple, right: tl.tuple, TILE: tl.constexpr) -> tl.tensor:
    """Block-scaled instructions take the codes and their scales as they were fetched."""
    FORMAT: tl.constexpr = TILE.scaled.format
    left_scale, right_scale = (
        left.scale.to(TILE.scaled.scale, bitcast=True),
        right.scale.to(TILE.scaled.scale, bitcast=True),
    )
    return tl.dot_scaled(left.data, left_scale, FORMAT, tl.trans(right.data), right_scale, FORMAT, total)


@triton.jit
def multiply(total: tl.tensor, left: tl.tensor, right: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    if TILE.kind == "dot":  # one for each K step: on Blackwell two through one accumulator are wrong (triton#10821)
        if TILE.run:
            left, right = _in_runs(left, TILE.run), _in_runs(right, TILE.run)
        if TILE.warp_split > 1:
            first, second = by_warps(left, TILE), tl.permute(by_warps(right, TILE), 0, 2, 1)
        else:
            first, second = left, tl.trans(right)
        return tl.dot(
            first,
            second,
            total,
            input_precision=TILE.precision,
            max_num_imprecise_acc=TILE.promote_every,
            out_dtype=TILE.product,
        )
    elif TILE.kind == "vecmat":
        return total + left * right
    else:
        # Triton turns a sum over the middle axis into a TF32 dot, so K comes first.
        return total + tl.sum(tl.trans(left)[:, :, None] * tl.trans(right)[:, None, :], axis=0)


@triton.jit
def finish(total: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    if TILE.kind == "vecmat":
        total = tl.sum(total, axis=1)[:, None]
    elif TILE.warp_split > 1:
        total = tl.sum(total, axis=0)
    return total
