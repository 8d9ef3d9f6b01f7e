"""Encoding into 8 bits. It gives the same bits as `quant/encode.py`, on every card."""

import triton
import triton.language as tl


@triton.jit
def scale(high: tl.tensor, low: tl.tensor, DTYPE: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """The smallest scale of this dtype that clips nothing. A constant group is its own scale, and so comes back."""
    wanted = tl.maximum(_divide(high, CONFIG.top), _divide(-low, CONFIG.bottom))
    largest = tl.full((), CONFIG.largest_scale, tl.float32)
    wanted = tl.where((wanted > largest) & (wanted < float("inf")), largest, wanted)
    wanted = tl.maximum(tl.where(high == low, tl.abs(high), wanted), tl.full((), CONFIG.smallest_scale, tl.float32))
    nearest = wanted.to(DTYPE)
    if tl.float32 != DTYPE:
        bits = nearest.to(tl.int16, bitcast=True) + (nearest.to(tl.float32) < wanted).to(tl.int16)
        nearest = bits.to(DTYPE, bitcast=True)
    return nearest


@triton.jit
def codes(values: tl.tensor, scales: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Rounds to nearest, ties to even, by adding a number whose last place is the format's."""
    x = tl.div_rn(values, tl.broadcast_to(scales, values.shape))
    overflows = scales > tl.full((), CONFIG.largest_value / CONFIG.bottom, tl.float32)  # the lowest code would be -inf
    x = tl.minimum(tl.maximum(x, tl.where(overflows, -CONFIG.top, -CONFIG.bottom)), CONFIG.top)
    if CONFIG.mantissa is None:
        return (x + 12582912.0).to(tl.int32, bitcast=True) & 0xFF
    else:
        DROPPED: tl.constexpr = 23 - CONFIG.mantissa
        SMALLEST: tl.constexpr = (129 - (1 << (6 - CONFIG.mantissa))) << 23  # the bits of the least normal value
        bits = x.to(tl.int32, bitcast=True)
        binade = tl.maximum(bits & 0x7F800000, SMALLEST)
        magic = binade + (DROPPED << 23)
        steps = (tl.abs(x) + magic.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - magic
        return (((binade - SMALLEST) >> DROPPED) + steps) | ((bits >> 24) & 0x80)


@triton.jit
def _divide(x: tl.tensor, DIVISOR: tl.constexpr) -> tl.tensor:
    return tl.div_rn(x, tl.full(x.shape, DIVISOR, tl.float32))
