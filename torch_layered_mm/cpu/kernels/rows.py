"""Packs a block of the lhs's rows, so that the K loop reads them in the order of memory.

The packed lhs has a record for each stage of K and each row, rows innermost:

    DEPTH multiplicands, with zeros past K. Integers are in planes, one for each step that a word of codes becomes
    with integers, for each span: its scale, the sum of its multiplicands, and what the weights' bias takes from a sum

Beside an offset, that sum is already scaled and negated.
"""

import math

import torch

from ..config import DEPTH, RowsConfig, TileConfig
from .builder import F32, I16, I32, Builder, Value, vector
from .numbers import stored_type
from .stage import integers_of, steps_of, wraps
from .views import View, begin_task, row_at

SCALE, SUM, START, NARROW_STARTS = 0, 4, 8, 12  # offsets in a span's header. The last is START for each half of a lane
_SMALLEST_PEAK = 2.0**-100  # below it, a span's scale would leave the normal range


def _header_bytes(tile: TileConfig) -> int:
    return NARROW_STARTS + 4 * wraps(tile)


def record_bytes(tile: TileConfig) -> int:
    return DEPTH * tile.multiplicand.itemsize + (DEPTH // tile.span * _header_bytes(tile) if tile.is_integer else 0)


def word_at(record: Value, offset: Value, tile: TileConfig) -> Value:
    """The first step's multiplicands at an offset along K."""
    return record + (offset * tile.word_bits // 8 if tile.is_integer else 4 * offset)


def step_at(step: int, tile: TileConfig, words: int = 1) -> int:
    """How far from those a later step's are, when so many words are decoded at once."""
    load, plane = divmod(step, steps_of(tile) if tile.is_integer else 1)
    return plane * DEPTH * tile.word_bits // 8 + 4 * words * load


def header_at(record: Value, offset: Value, tile: TileConfig, later: int = 0) -> Value:
    """The header of the span at an offset along K, or of a later one."""
    size = _header_bytes(tile)
    return record + offset // tile.span * size + (DEPTH * tile.multiplicand.itemsize + later * size)


def add_span(total: Value, sums: Value, header: Value, scale: Value, zero: Value | None, tile: TileConfig) -> Value:
    """Integer sums get their zeros and scales here, once for each span."""
    b, value = total.b, sums.to(F32)
    if zero is not None and tile.format.has_offset:
        offset = zero * b.load(F32, header + SUM).splat(total.count)  # apart, or the totals would wait twice as long
        return total + b.fma(value * b.load(F32, header + SCALE).splat(total.count), scale, offset)
    if zero is not None:  # not fused, so that codes equal to their zero give exactly 0
        value -= zero * b.load(F32, header + SUM).splat(total.count)
    return b.fma(value * b.load(F32, header + SCALE).splat(total.count), scale, total)


def generate(name: str, config: RowsConfig) -> Builder:
    b, tile = Builder(), config.tile
    call, task = begin_task(b, name)
    k, rows, packed_lhs = call["k"], task["rows"], task["packed_lhs"]
    data = View(config.data, call, task, axis=1, size=k)
    scales = config.scale and View(config.scale, call, task, axis=1, size=k)
    count = math.gcd(tile.span, config.scale.blocks[1] if config.scale else 0)

    with b.loop(0, k, DEPTH) as k0, b.loop(0, rows) as row, b.loop(0, DEPTH, count) as offset:
        record = packed_lhs + (k0 // DEPTH * rows + row) * record_bytes(tile)
        source, at = row_at(task, row, config.gathered), k0 + offset
        with b.when(at < k):
            x = [data.load(source, at, count=count)]
            scale = scales.scalar(source, at) if scales else None
            if scale is not None and not tile.is_integer:
                x[0] *= scale.splat(count)
            with b.when(at + count > k, x, rarely=True):
                inside = b.constant(vector(I32, count), list(range(count))) < (k - at).to(I32).splat(count)
                x[0] = b.select(inside, x[0], 0)
            values, place = x[0], word_at(record, offset, tile)
            if tile.is_integer:
                values, scale = _rounded(values, tile.multiplicand) if scale is None else (values.to(I32), scale)
                _write_header(header_at(record, offset, tile), values, scale, tile)
                values = values.to(stored_type(tile.multiplicand))
                for step in range(steps := steps_of(tile)):
                    b.store(place + step_at(step, tile), values.pick(range(step, count, steps)))
            else:
                b.store(place, values)
    b.finish()
    return b


def _rounded(x: Value, dtype: torch.dtype) -> tuple[Value, Value]:
    """Integers and their scale, which is NaN where they can't stand for `x`: at inf, NaN and tiny values."""
    b, limit = x.b, torch.iinfo(dtype).max
    bits = b.reduce("smax", x.view(I32) & 0x7FFFFFFF)  # as integers, NaN is the largest
    peak = bits.view(F32)
    fits = (peak >= _SMALLEST_PEAK) & (peak < math.inf)
    if dtype == torch.int16:  # a power of two, so that values with few bits stay exact
        scale = (bits & 0x7F800000).view(F32) * 2.0**-14
    else:
        scale = peak * (1 / limit)
    scaled = b.select(fits, x * (1 / scale).splat(x.count), 0)
    integers = b.minimum(b.math("rint", scaled).to(I32), limit)
    return b.maximum(integers, -limit), b.select(fits | bits.equals(0), scale, math.nan)


def _write_header(header: Value, integers: Value, scale: Value, tile: TileConfig) -> None:
    b, weights = header.b, integers_of(tile)
    total = b.reduce("add", integers)
    b.store(header + SCALE, scale * weights.unit)
    b.store(header + SUM, total.to(F32) * (scale * -1) if tile.format.has_offset else total.to(F32))
    b.store(header + START, total * -weights.bias)
    if wraps(tile):
        half = 16 // tile.word_bits  # of a word's positions
        first = b.reduce("add", integers.pick(at for at in range(integers.count) if at // half % 2 == 0))
        for place, part in enumerate((first, total - first)):
            b.store(header + NARROW_STARTS + 2 * place, (part * -weights.bias).to(I16))
