"""The tile layer: one multiply-accumulate of a (rows, K) tile by a (cols, K) tile."""

import triton
import triton.language as tl


@triton.jit
def zeros(TILE: tl.constexpr) -> tl.tensor:
    # A vector's products stay spread along K until the loop ends, so threads exchange sums only once.
    return tl.zeros((TILE.rows, TILE.depth if TILE.kind == "vecmat" else TILE.cols), TILE.product)


@triton.jit
def multiply(total: tl.tensor, left: tl.tensor, right: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    if TILE.kind == "dot":  # one for each K step: on Blackwell two through one accumulator are wrong (triton#10821)
        return tl.dot(
            left,
            tl.trans(right),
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
    return total
