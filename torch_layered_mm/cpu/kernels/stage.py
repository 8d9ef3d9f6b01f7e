"""The stage layer: decodes a vector of 32-bit words, one from each column, into vectors of multiplicands.

    word of int4     7 6 5 4 3 2 1 0
    float32          eight vectors:   0, 1, 2, 3, 4, 5, 6, 7
    int16            four vectors:    (4 0), (5 1), (6 2), (7 3)
    int8             two vectors:     (6 4 2 0), (7 5 3 1)

Fields stay where a shift and a mask leave them, and `rows.py` puts the lhs in the same order. The decoders are
generators, so that each vector is computed just before its use and few registers are live.
"""

import itertools
import struct
from collections.abc import Iterator
from typing import NamedTuple

import torch
from llvmlite import ir

from ...quant.formats import Format
from ..config import DEPTH, TileConfig
from .builder import F32, I8, I16, I32, Value, vector
from .numbers import stored_type, to_float32
from .tile import INSTRUCTION_SETS, InstructionSet, dot_of


class Integers(NamedTuple):
    """A format's values as integers: value = (multiplicand - bias) * unit, with multiplicands from 0 to `top`."""

    unit: float
    bias: int
    top: int


def as_integers(format: Format) -> Integers | None:
    """None if its values aren't the multiples of one unit that fit a byte."""
    (bottom, top), unit = format.range(), format.unit
    return None if unit is None else Integers(unit, int(-bottom / unit), int((top - bottom) / unit))


def integers_of(tile: TileConfig) -> Integers:
    """As this instruction set takes them: a signed byte can't hold 128 and more, so those move down."""
    integers = as_integers(tile.format)
    assert integers is not None
    is_too_wide = tile.multiplicand == torch.int8 and dot_of(tile).signed_weights and integers.top > 127
    return integers._replace(bias=integers.bias - 128) if is_too_wide else integers


def steps_of(tile: TileConfig) -> int:
    """How many vectors a word becomes. Of integers, each has every so many of its positions."""
    return 8 * tile.multiplicand.itemsize // tile.word_bits


def most_steps(tile: TileConfig) -> int:
    """How many steps a sum holds before it must be folded."""
    return 1 << (2**15 // (2 * integers_of(tile).top * 128)).bit_length() - 1 if dot_of(tile).is_narrow else DEPTH


def wraps(tile: TileConfig) -> bool:
    """Whether a span too long for a narrow sum fits one that starts at what the bias takes, and wraps on its way."""
    if not tile.is_integer or tile.takes_codes or tile.span // 4 != 2 * most_steps(tile):
        return False
    _, bias, top = integers_of(tile)
    return max(bias, top - bias) * 127 * tile.span // 2 < 2**15


def decode(words: Value, high: Value | None, tile: TileConfig) -> Iterator[Value]:
    """With a second plane, `high` has for each byte of the words that plane's byte for the same codes."""
    if high is not None:
        return _from_bytes(_joined(words, high, tile.format, INSTRUCTION_SETS[tile.instruction_set]), tile)
    to_floats, to_integers = DECODERS[tile.format.kind]
    if not tile.is_integer:
        return to_floats(words, tile.format, INSTRUCTION_SETS[tile.instruction_set])
    assert to_integers is not None
    return to_integers(words, tile)


def _fields(words: Value, bits: int, width: int) -> Iterator[Value]:
    """Each field of every `width` bits, moved to their low end."""
    mask = sum((2**bits - 1) << at for at in range(0, 16, width))
    for shift in range(0, width, bits):
        field = words.view(I16) >> shift
        yield (field if shift + bits == 16 or bits == width else field & mask).view(I32)


def _integer_multiplicands(words: Value, tile: TileConfig) -> Iterator[Value]:
    bits = tile.format.bits
    flip = integers_of(tile).bias % 2**bits  # adding half the range flips a field's top bit
    flipped = words ^ sum(flip << at for at in range(0, 32, bits))
    return _fields(flipped, bits, 8 * tile.multiplicand.itemsize)


def _table_multiplicands(words: Value, tile: TileConfig) -> Iterator[Value]:
    unit, bias, _ = integers_of(tile)
    entries, isa = [int(value / unit) + bias for value in tile.format.table], INSTRUCTION_SETS[tile.instruction_set]
    return _from_bytes((_look_up_bytes(entries, codes, isa) for codes in _fields(words, 4, 8)), tile)


def _joined(words: Value, high: Value, format: Format, isa: InstructionSet) -> Iterator[Value]:
    """The int8 multiplicands of two planes. Each byte's share of the high bits looks up what its codes lack."""
    b, (low_bits, high_bits) = words.b, format.planes.values()
    share, sign = 8 // low_bits * high_bits, 0 if format.has_zero else 1 << high_bits - 1
    places = [byte * share % 8 for byte in range(high.count)]
    nibbles = high.pick(
        (byte + high.count * (at // 4) for byte, at in enumerate(places)), (high.view(I16) >> 4).view(I8)
    )
    index = nibbles & b.constant(high.type, [2**share - 1 << at % 4 for at in places])
    for step, low in enumerate(_fields(words, low_bits, 8)):
        fields = ((nibble | nibble >> share) >> step * high_bits & 2**high_bits - 1 for nibble in range(16))
        yield low | _look_up_bytes([(field ^ sign) << low_bits for field in fields], index, isa).view(I32)


def _from_bytes(vectors: Iterator[Value], tile: TileConfig) -> Iterator[Value]:
    """Any multiplicands, from the int8 ones."""
    if tile.multiplicand == torch.int8:
        yield from vectors
        return
    as_bytes = [x.view(I32) for x in vectors]
    if tile.is_integer:
        for fields in zip(*(_fields(part, 8, 16) for part in as_bytes), strict=True):
            yield from fields
        return
    bias = int(-tile.format.range()[0])
    for shift, part in itertools.product(range(0, 32, 8), as_bytes):
        value = ((part >> shift) & 0xFF).to(F32)
        yield value - bias if bias else value


def _integer_floats(words: Value, format: Format, isa: InstructionSet) -> Iterator[Value]:
    bits, is_signed = format.bits, format.range()[0] < 0
    if isa.look_up_floats and bits <= 4:  # a shift and a look-up are fewer than two shifts and a conversion
        half = 2 ** (bits - 1) if is_signed else 0
        yield from _look_up_floats([(code + half) % 2**bits - half for code in range(16)], words, bits, isa)
        return
    for shift in range(0, 32, bits):
        if is_signed:
            yield (words << 32 - bits - shift).signed_shift(32 - bits).to(F32)
        else:
            yield ((words >> shift) & 2**bits - 1).to(F32)


def _table_floats(words: Value, format: Format, isa: InstructionSet) -> Iterator[Value]:
    if isa.look_up_floats:
        yield from _look_up_floats(list(format.table), words, 4, isa)
        return
    # One look-up for each byte of an entry. Interleaving the four transposes each 4 x 4 bytes, so do that first too.
    turned = words.view(I8).pick(i - i % 16 + i % 4 * 4 + i % 16 // 4 for i in range(4 * isa.lanes))
    planes = list(zip(*(struct.pack("<f", value) for value in format.table), strict=True))
    even, odd = _fields(turned, 4, 8)
    for codes in halves(even, odd, 32):  # a word's first four positions, then its last four
        yield from (x.view(F32) for x in interleave([_look_up_bytes(list(plane), codes, isa) for plane in planes], 8))


def _floats(words: Value, format: Format, isa: InstructionSet) -> Iterator[Value]:
    assert format.dtype is not None
    if format.dtype == torch.bfloat16:  # each half of a lane is the upper half of a float32
        yield from ((words << 16).view(F32), (words & ~0xFFFF).view(F32))
        return
    count, lanes = 32 // format.bits, isa.lanes
    by_position = (lane * count + position for position in range(count) for lane in range(lanes))
    values = to_float32(words.view(stored_type(format.dtype)).pick(by_position), format.dtype)
    for position in range(count):
        yield values.pick(range(position * lanes, (position + 1) * lanes))


# For each kind of format: its decoder to float32, and to integers.
DECODERS = {
    "signed": (_integer_floats, _integer_multiplicands),
    "unsigned": (_integer_floats, _integer_multiplicands),
    "table": (_table_floats, _table_multiplicands),
    "float": (_floats, None),
}


def _look_up_bytes(entries: list[int], codes: Value, isa: InstructionSet) -> Value:
    table = codes.b.constant(vector(I8, 4 * isa.lanes), entries * (isa.lanes // 4))
    return codes.b.call(isa.look_up_bytes, table.type, table, codes.view(I8)) if any(entries) else table


def _look_up_floats(entries: list[float], words: Value, bits: int, isa: InstructionSet) -> Iterator[Value]:
    assert isa.look_up_floats is not None
    table = words.b.constant(vector(F32, 16), entries)
    for shift in range(0, 32, bits):
        yield words.b.call(isa.look_up_floats, table.type, table, words >> shift)


def interleave(vectors: list[Value], bits: int) -> list[Value]:
    """Takes `bits` from each of four vectors in turn, within each 128 bits, as x86's unpack and NEON's zip do."""

    first, second, third, fourth = vectors
    pairs = zip(halves(first, second, bits), halves(third, fourth, bits), strict=True)
    return [half.view(I32) for left, right in pairs for half in halves(left, right, 2 * bits)]


def halves(left: Value, right: Value, bits: int) -> list[Value]:
    """The same for two vectors."""
    left, right = left.view(ir.IntType(bits)), right.view(ir.IntType(bits))
    count, piece = left.count, 128 // bits
    low = [first + i // 2 + i % 2 * count for first in range(0, count, piece) for i in range(piece)]
    return [left.pick(low, right), left.pick([index + piece // 2 for index in low], right)]
