"""The stage layer, one K step: unpack, subtract the zero, scale, cast to the register dtype and multiply."""

import triton
import triton.language as tl

from . import tile, views
from .decode import decode, decode_scaled, to_float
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
    elif BLOCK.tile.promote_steps:
        return total + tile.multiply(tile.zeros(BLOCK.tile), left_values, right_values, BLOCK.tile)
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
        left = _factors(left_scale, product, BLOCK.left, BLOCK.tile, False)
    if BLOCK.right.stage.scaling == WHEN:
        right = _factors(right_scale, product, BLOCK.right, BLOCK.tile, True)
    if BLOCK.left.stage.scaling == WHEN and BLOCK.right.stage.scaling == WHEN:
        # One scale for the whole tile joins the other's few, which saves a multiplication for each sum.
        if BLOCK.tile.merges_scales and (left_scale.numel == 1 or right_scale.numel == 1):
            product *= left * right
        else:
            product = product * left * right
    elif BLOCK.left.stage.scaling == WHEN:
        product *= left
    elif BLOCK.right.stage.scaling == WHEN:
        product *= right
    return product


@triton.jit
def _factors(
    scale: tl.tensor, product: tl.tensor, OPERAND: tl.constexpr, TILE: tl.constexpr, RIGHT: tl.constexpr
) -> tl.tensor:
    """An operand's scales, shaped to broadcast to a product."""
    values = _scale_values(scale, OPERAND.stage, TILE.total)
    if OPERAND.stage.unit != 1:
        values *= OPERAND.stage.unit
    ROWS: tl.constexpr = 1 if scale.shape[0] == 1 else OPERAND.reader.rows
    if len(product.shape) == 3:
        factors = tl.expand_dims(tl.trans(views.spread(values, ROWS, TILE.warp_split)), 1 if RIGHT else 2)
    elif RIGHT:
        factors = tl.trans(views.spread(values, ROWS, 1))
    else:
        factors = views.spread(values, ROWS, 1)
    return factors


@triton.jit
def values(fetched: Fetched, OPERAND: tl.constexpr) -> tl.tensor:
    """One operand's (rows, K) tile in the register dtype."""
    STAGE: tl.constexpr = OPERAND.stage
    tile = fetched.data
    if STAGE.is_fused:
        step, offset = _steps_and_offsets(fetched, OPERAND)
        high = fetched.high_codes
        if STAGE.packed_rows:
            tile, step, offset = tl.trans(tile), tl.trans(step), tl.trans(offset)
            high = tl.trans(high) if STAGE.decode.high_bits else high
        LINES: tl.constexpr = OPERAND.reader.depth if STAGE.packed_rows else OPERAND.reader.rows
        EIGHTS: tl.constexpr = OPERAND.reader.rows * OPERAND.reader.depth // LINES // 8
        step, offset = views.spread(step, LINES, EIGHTS), views.spread(offset, LINES, EIGHTS)
        tile = decode_scaled(tile, high, step, offset, STAGE.decode)
        tile = tl.trans(tile) if STAGE.packed_rows else tile
    elif STAGE.decode is not None:
        high = fetched.high_codes
        if STAGE.packed_rows:
            high = tl.trans(high) if STAGE.decode.high_bits else high
            tile = tl.trans(decode(tl.trans(tile), high, STAGE.decode))
        else:
            tile = decode(tile, high, STAGE.decode)
        if OPERAND.reader.sub_scale is None:
            tile = _with_zero_and_scale(tile, fetched, OPERAND)
        else:
            tile = _with_sub_scale(tile, fetched, OPERAND)
    return tile.to(STAGE.register)


@triton.jit
def _steps_and_offsets(fetched: Fetched, OPERAND: tl.constexpr) -> tl.tuple:
    """For each run of codes, what makes a decoded one its value: decoded * step + offset."""
    STAGE: tl.constexpr = OPERAND.stage
    DTYPE: tl.constexpr = tl.float64 if STAGE.arithmetic == tl.float64 else tl.float32
    BIAS: tl.constexpr = 0 if STAGE.decode.ptx is None else STAGE.decode.ptx.bias
    if OPERAND.reader.sub_scale is None:
        step = fetched.scale.to(DTYPE)
    elif STAGE.sub_bits:
        step = to_float((fetched.sub_scale & (1 << STAGE.sub_bits) - 1).to(tl.uint8), 0, DTYPE)
    else:
        step = to_float(fetched.sub_scale, 0, DTYPE)
    if OPERAND.reader.sub_scale is not None and STAGE.scaling == "operand":
        step *= views.spread(fetched.scale.to(DTYPE), step.shape[0], step.shape[1])

    if STAGE.sub_bits:
        factor = to_float((fetched.sub_scale >> STAGE.sub_bits).to(tl.uint8), 0, DTYPE)
        offset = factor * -views.spread(fetched.zero.to(DTYPE), step.shape[0], step.shape[1])
        offset = offset - BIAS * step if BIAS else offset
    elif OPERAND.reader.zero is not None:
        offset = -step * views.spread(to_float(fetched.zero, BIAS, DTYPE), step.shape[0], step.shape[1])
    else:
        offset = -BIAS * step
    return step, offset


@triton.jit
def _with_sub_scale(tile: tl.tensor, fetched: Fetched, OPERAND: tl.constexpr) -> tl.tensor:
    STAGE: tl.constexpr = OPERAND.stage
    step, offset = _steps_and_offsets(fetched, OPERAND)
    step = views.spread(step.to(STAGE.arithmetic), tile.shape[0], tile.shape[1])
    if STAGE.sub_bits:
        return tile.to(step.dtype) * step + views.spread(offset, tile.shape[0], tile.shape[1])
    elif STAGE.multiply is None:
        return tile.to(step.dtype) * step
    else:
        return _in_pairs(STAGE.multiply, tile, step)


@triton.jit
def _with_zero_and_scale(tile: tl.tensor, fetched: Fetched, OPERAND: tl.constexpr) -> tl.tensor:
    STAGE: tl.constexpr = OPERAND.stage
    ROWS: tl.constexpr = tile.shape[0]
    DEPTH: tl.constexpr = tile.shape[1]
    if STAGE.multiply_add is not None:
        tile = _with_float_zero(tile, fetched, STAGE)
    elif OPERAND.reader.zero is not None:
        BIAS: tl.constexpr = 0 if STAGE.decode.ptx is None else STAGE.decode.ptx.bias
        offset = -to_float(fetched.zero, BIAS, tl.float64 if STAGE.arithmetic == tl.float64 else tl.float32)
        offset = views.spread(offset.to(STAGE.arithmetic), ROWS, DEPTH)
        tile = tile.to(STAGE.arithmetic) + offset if STAGE.add is None else _in_pairs(STAGE.add, tile, offset)
    if STAGE.scaling == "operand" and STAGE.multiply_add is None:
        scale = views.spread(_scale_values(fetched.scale, STAGE, STAGE.arithmetic), ROWS, DEPTH)
        if STAGE.multiply is None:
            tile = tile.to(STAGE.arithmetic) * scale
        else:
            tile = _in_pairs(STAGE.multiply, tile, scale)
    return tile


@triton.jit
def _with_float_zero(biased: tl.tensor, fetched: Fetched, STAGE: tl.constexpr) -> tl.tensor:
    """(code - zero) * scale in two float16 instructions for each pair, as with an integer zero.

    Beside the decoder's bias the zero rounds to an integer, which is subtracted exactly. The fraction that is left is
    never larger than code - zero, so its product with the scale can be rounded and added.
    """
    ROWS: tl.constexpr = biased.shape[0]
    DEPTH: tl.constexpr = biased.shape[1]
    base = tl.full((), -STAGE.decode.ptx.bias, tl.float16)
    scale, offset = _scale_values(fetched.scale, STAGE, tl.float16), base - fetched.zero
    rest = (base - offset - fetched.zero) * scale
    steps = _in_pairs(STAGE.add, biased, views.spread(offset, ROWS, DEPTH))
    terms = [steps, views.spread(scale, ROWS, DEPTH), views.spread(rest, ROWS, DEPTH)]
    bits = tl.inline_asm_elementwise(STAGE.multiply_add, "=r,r,r,r", terms, tl.int16, is_pure=True, pack=2)
    return bits.to(tl.float16, bitcast=True)


@triton.jit
def _scale_values(scale: tl.tensor, STAGE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    if STAGE.scale_decode is not None:
        scale = decode(scale, None, STAGE.scale_decode)
    return scale.to(DTYPE)


@triton.jit
def _in_pairs(PTX: tl.constexpr, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Left to itself, LLVM takes each pair of 16-bit floats apart and spends an instruction to put it back."""
    bits = tl.inline_asm_elementwise(PTX, "=r,r,r", [first, second], tl.int16, is_pure=True, pack=2)
    return bits.to(first.dtype, bitcast=True)
