"""Decoders: from words of codes, packed along the last axis, to the values that they stand for."""

import triton
import triton.language as tl


@triton.jit
def decode(words: tl.tensor, high: tl.tensor, DECODE: tl.constexpr) -> tl.tensor:
    """`high` has the words of the second plane, if there is one."""
    LOW_BITS: tl.constexpr = DECODE.bits - DECODE.high_bits
    if DECODE.decoder == "top_bits":
        return (_split(words, 8, DECODE.bits) << (8 - DECODE.bits)).to(tl.int8, bitcast=True)
    elif DECODE.ptx is not None and DECODE.high_bits:
        return _by_ptx(_eights(words, high, DECODE), 4, 1, DECODE)
    # That PTX takes four bytes at a time, and a tile of scales may have fewer.
    elif DECODE.ptx is not None and words.shape[0] * words.shape[1] * words.dtype.primitive_bitwidth >= 32:
        return _bytes_by_ptx(_octets(words), DECODE)
    else:
        codes = _split(words, words.dtype.primitive_bitwidth, LOW_BITS).to(tl.int32)
        if DECODE.high_bits:
            codes |= _split(high, high.dtype.primitive_bitwidth, DECODE.high_bits).to(tl.int32) << LOW_BITS
        if DECODE.decoder == "signed":
            SIGN: tl.constexpr = 1 << (DECODE.bits - 1)
            values = _small_integer(codes ^ SIGN, SIGN)
        elif DECODE.decoder == "unsigned":
            values = _small_integer(codes, 0)
        elif DECODE.decoder == "e4m3":
            values = tl.where((codes & 0x7F) == 0x7F, float("nan"), _minifloat(codes, 4, 3))
        elif DECODE.decoder == "e5m2":
            values = (codes << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        elif DECODE.decoder == "e2m1":
            values = _minifloat(codes, 2, 1)
        elif DECODE.decoder == "e8m0":
            # 0 is the subnormal 2 ** -127. 0xFF would be inf, which the product by 0 turns into NaN.
            values = tl.maximum(codes << 23, 1 << 22).to(tl.float32, bitcast=True)
            values += values * 0.0
        else:
            values = _look_up(codes, DECODE, 0, 1 << DECODE.bits)
        return values.to(DECODE.dtype)


@triton.jit
def decode_scaled(
    words: tl.tensor, high: tl.tensor, step: tl.tensor, offset: tl.tensor, DECODE: tl.constexpr
) -> tl.tensor:
    """(code + the decoder's bias) * step + offset. Those two are float32, with one for every eight codes."""
    inputs = _eights(words, high, DECODE) + (step, offset)  # noqa: RUF005  (Triton 3.6 has no starred items)
    return _by_ptx(inputs, 4, 1, DECODE)


@triton.jit
def to_float(numbers: tl.tensor, OFFSET: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """numbers + OFFSET, without the slow integer-to-float instruction for integers of up to 32 bits."""
    if numbers.dtype.is_floating() or numbers.dtype == tl.int64 or tl.float64 == DTYPE:
        return numbers.to(DTYPE) + OFFSET
    elif numbers.dtype == tl.int32:
        upper = _small_integer((numbers >> 16) + 0x8000, 0x8000)
        return upper * 65536.0 + _small_integer(numbers & 0xFFFF, -OFFSET)
    elif numbers.dtype == tl.uint8:
        return _small_integer(numbers.to(tl.int32), -OFFSET)
    else:
        return _small_integer(numbers.to(tl.int32) + 0x8000, 0x8000 - OFFSET)


@triton.jit
def _split(words: tl.tensor, WIDTH: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Halves each word until its fields are BITS wide, the low one first. `join` and `reshape` move no data."""
    if WIDTH == BITS:
        return words
    else:
        HALF: tl.constexpr = WIDTH // 2
        MASK: tl.constexpr = (1 << HALF) - 1
        return _split(_interleave(words & MASK, (words >> HALF) & MASK), HALF, BITS)


@triton.jit
def _octets(words: tl.tensor) -> tl.tensor:
    return _split(words, words.dtype.primitive_bitwidth, 8).to(tl.uint8)


@triton.jit
def _eights(words: tl.tensor, high: tl.tensor, DECODE: tl.constexpr) -> tl.tuple:
    """For each plane, words that have the bits of eight codes."""
    LOW_BITS: tl.constexpr = DECODE.bits - DECODE.high_bits
    low = words if words.dtype == tl.int32 and LOW_BITS == 4 else _joined(_octets(words), LOW_BITS)
    if DECODE.high_bits:
        return low, _joined(_octets(high), DECODE.high_bits)
    else:
        return (low,)


@triton.jit
def _joined(octets: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """So many bytes as one word. LLVM sees that they were loaded as one."""
    if COUNT == 1:
        return octets.to(tl.int32)
    else:
        halves = _joined(octets, COUNT // 2)
        low, high = tl.split(tl.reshape(halves, halves.shape[0], halves.shape[1] // 2, 2))
        return low | high << 4 * COUNT


@triton.jit
def _interleave(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.join(even, odd), even.shape[0], 2 * even.shape[1])


@triton.jit
def _small_integer(codes: tl.tensor, OFFSET: tl.constexpr) -> tl.tensor:
    """codes - OFFSET: in the mantissa of 2 ** 23 an integer counts in ones."""
    return (codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + OFFSET)


@triton.jit
def _minifloat(codes: tl.tensor, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    """Lines the fields up with float32's, and corrects the bias by a product, which also normalizes subnormals."""
    WIDTH: tl.constexpr = EXPONENT + MANTISSA
    bits = ((codes >> WIDTH) << 31) | ((codes & ((1 << WIDTH) - 1)) << (23 - MANTISSA))
    return bits.to(tl.float32, bitcast=True) * 2.0 ** (128 - (1 << (EXPONENT - 1)))


@triton.jit
def _look_up(codes: tl.tensor, DECODE: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """A binary search through the table, one bit of the code at each level."""
    if COUNT == 1:
        return tl.full(codes.shape, DECODE.table[FIRST], tl.float32)
    else:
        HALF: tl.constexpr = COUNT // 2
        upper = _look_up(codes, DECODE, FIRST + HALF, HALF)
        return tl.where((codes & HALF) != 0, upper, _look_up(codes, DECODE, FIRST, HALF))


@triton.jit
def _bytes_by_ptx(octets: tl.tensor, DECODE: tl.constexpr) -> tl.tensor:
    TEXT: tl.constexpr = DECODE.ptx.text
    CONSTRAINTS: tl.constexpr = DECODE.ptx.constraints
    if DECODE.bits == 8:
        bits = tl.inline_asm_elementwise(TEXT, CONSTRAINTS, [octets], tl.int16, is_pure=True, pack=4)
        return bits.to(DECODE.dtype, bitcast=True)
    else:
        return _by_ptx([octets], 4 // DECODE.bits, 4, DECODE)


@triton.jit
def _by_ptx(inputs: tl.tuple, PAIRS: tl.constexpr, PACK: tl.constexpr, DECODE: tl.constexpr) -> tl.tensor:
    """For elements that each become so many pairs of values."""
    pairs = tl.inline_asm_elementwise(DECODE.ptx.text, DECODE.ptx.constraints, inputs, registers(PAIRS), True, PACK)
    pairs = _woven(pairs, 0, 1)
    return _interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(DECODE.dtype, bitcast=True)


@triton.constexpr_function
def registers(count: int) -> tuple[tl.dtype, ...]:
    return (tl.int32,) * count


@triton.jit
def _woven(tiles: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """A column from each of `tiles[FIRST::STEP]` in turn."""
    if len(tiles) == STEP:
        return tiles[FIRST]
    else:
        return _interleave(_woven(tiles, FIRST, 2 * STEP), _woven(tiles, FIRST + STEP, 2 * STEP))
