"""The stage layer, one K step: unpack, subtract the zero, scale, cast to the register dtype and multiply."""

import triton
import triton.language as tl

from . import tile, views
from .decode import decode, to_float
from .readers import Fetched


@triton.jit
def step(total: tl.tensor, left: Fetched, right: Fetched, remaining: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Adds one step's product to the total. `remaining` is how much of K is left, this step included."""
    left_values = values(left, BLOCK.left)
    right_values = values(right, BLOCK.right)
    if BLOCK.right.stage.clear_tail:
        inside = tl.arange(0, BLOCK.tile.depth)[None, :] < remaining
        right_values = tl.where(inside, right_values, tl.zeros_like(right_values))

    if BLOCK.left.stage.scaling == "product" or BLOCK.right.stage.scaling == "product":
        # The step lies inside one group, so scaling its product is both cheaper and exact.
        product = tile.multiply(tile.zeros(BLOCK.tile), left_values, right_values, BLOCK.tile)
        return total + scaled(product, left.scale, right.scale, "product", BLOCK)
    else:
        return tile.multiply(total, left_values, right_values, BLOCK.tile)


@triton.jit
def scaled(
    product: tl.tensor, left_scale: tl.tensor, right_scale: tl.tensor, WHEN: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Multiplies a product by the scale of each operand whose scaling is WHEN."""
    TOTAL: tl.constexpr = BLOCK.tile.total
    product = product.to(TOTAL)
    if BLOCK.left.stage.scaling == WHEN:
        product *= views.spread(_scale_values(left_scale, BLOCK.left.stage, TOTAL), BLOCK.tile.rows, 1)
    if BLOCK.right.stage.scaling == WHEN:
        product *= tl.trans(views.spread(_scale_values(right_scale, BLOCK.right.stage, TOTAL), BLOCK.tile.cols, 1))
    return product


@triton.jit
def values(fetched: Fetched, OPERAND: tl.constexpr) -> tl.tensor:
    """One operand's (rows, K) tile in the register dtype."""
    STAGE: tl.constexpr = OPERAND.stage
    ROWS: tl.constexpr = OPERAND.reader.rows
    DEPTH: tl.constexpr = OPERAND.reader.depth
    tile = fetched.data
    if STAGE.decode is not None:
        if STAGE.packed_rows:
            tile = tl.trans(decode(tl.trans(tile), STAGE.decode))
        else:
            tile = decode(tile, STAGE.decode)
        if OPERAND.reader.zero is not None:
            BIAS: tl.constexpr = 0 if STAGE.decode.ptx is None else STAGE.decode.ptx.bias
            offset = -to_float(fetched.zero, BIAS, tl.float64 if STAGE.arithmetic == tl.float64 else tl.float32)
            offset = views.spread(offset.to(STAGE.arithmetic), ROWS, DEPTH)
            tile = tile.to(STAGE.arithmetic) + offset if STAGE.add is None else _in_pairs(STAGE.add, tile, offset)
        if STAGE.scaling == "operand":
            scale = views.spread(_scale_values(fetched.scale, STAGE, STAGE.arithmetic), ROWS, DEPTH)
            if STAGE.multiply is None:
                tile = tile.to(STAGE.arithmetic) * scale
            else:
                tile = _in_pairs(STAGE.multiply, tile, scale)
    return tile.to(STAGE.register)


@triton.jit
def _scale_values(scale: tl.tensor, STAGE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    if STAGE.scale_decode is not None:
        scale = decode(scale, STAGE.scale_decode)
    return scale.to(DTYPE)


@triton.jit
def _in_pairs(PTX: tl.constexpr, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Left to itself, LLVM takes each pair of 16-bit floats apart and spends an instruction to put it back."""
    bits = tl.inline_asm_elementwise(PTX, "=r,r,r", [first, second], tl.int16, is_pure=True, pack=2)
    return bits.to(first.dtype, bitcast=True)
