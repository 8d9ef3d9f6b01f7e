"""The global layer: the K loop, which sums a block of the output into `totals`, as [tile][row][column].

A few rows multiply the weights as they are decoded. More rows decode a stage once into a panel, and then take it a
tile of rows at a time. Both do the same operations in the same order, so a row's bits don't depend on M.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import NamedTuple

from ...integers import cdiv
from ..config import DEPTH, PANEL, WeightConfig
from .builder import F32, I8, I32, I64, Builder, Value, vector
from .readers import LINE, Reader
from .rows import NARROW_STARTS, START, add_span, header_at, record_bytes, step_at, word_at
from .stage import decode, integers_of, most_steps, wraps
from .tile import INSTRUCTION_SETS, dot_of
from .views import begin_task

RUN_STEPS = 8  # steps in the unrolled body of the innermost loop

# The multiplicands of a run that starts at an offset in the stage: for each step, a vector for each part of the tile.
Weights = Callable[[Value], Iterator[tuple[Value, ...]]]


class Fetch(NamedTuple):
    """Bytes to prefetch during a multiplication."""

    address: Value
    size: Value | int
    at_most: int  # the largest `size`, known when compiling


def generate(name: str, config: WeightConfig, row_count: int) -> Builder:
    """`row_count` is the exact number of rows, or PANEL."""
    b, isa = Builder(), INSTRUCTION_SETS[config.tile.instruction_set]
    call, task = begin_task(b, name)
    reader, k, first_column, columns = Reader(config, call, task), call["k"], task["first_column"], task["columns"]
    rows, tiles = b.index(row_count or task["rows"]), cdiv(columns, isa.columns)
    packed_lhs, totals, layout = task["packed_lhs"], task["totals"], reader.layout
    b.call("memset", I64, totals, b.constant(I32, 0), tiles * rows * layout.row)
    half, record = layout.code_bytes // 2, record_bytes(config.tile)
    next_block = reader.codes.start + (first_column + columns) * reader.codes.stride
    share = layout.code_bytes // cdiv(rows, isa.rows)

    with b.loop(0, k, DEPTH) as k0, b.loop(0, tiles) as tile:
        column, depth = first_column + tile * isa.columns, b.minimum(k - k0, DEPTH)
        stage = _Stage(config, reader, depth)
        stage_lhs, tile_totals = packed_lhs + k0 // DEPTH * rows * record, totals + tile * rows * layout.row
        # Each stage fetches as much of the next block, in the order of memory and spread over all of its own work.
        ahead = next_block + (k0 // DEPTH * tiles + tile) * layout.code_bytes
        if row_count != PANEL:
            reader.read(column, k0, depth, ahead)
            stage.multiply(stage.decoded, row_count, stage_lhs, tile_totals, Fetch(ahead + half, half, half))
        else:
            reader.read(column, k0, depth, None)
            stage.fill_panel()
            for count, first, stop in _row_tiles(rows, isa.rows):
                with b.when(first < stop), b.loop(first, stop, count) as row:
                    fetch = Fetch(ahead + row // isa.rows * share, share, layout.code_bytes)
                    stage.multiply(
                        stage.from_panel, count, stage_lhs + row * record, tile_totals + row * layout.row, fetch
                    )
    b.finish()
    return b


def _row_tiles(rows: Value, tallest: int) -> Iterator[tuple[int, Value, Value]]:
    """Whole tiles, and then shorter ones for what is left: the height, the first row and the end of each kind."""
    first = rows.b.index(0)
    for count in dict.fromkeys((tallest, 4, 2, 1)):
        stop = rows - (rows - first) % count
        yield count, first, stop
        first = stop


class _Stage:
    """The arithmetic on a stage that has been read. Offsets count values of K from its start."""

    def __init__(self, config: WeightConfig, reader: Reader, depth: Value) -> None:
        self.b, self.config, self.tile, self.depth = depth.b, config, config.tile, depth
        self.isa, self.layout, self.memory = reader.isa, reader.layout, reader.stage
        self.scales, self.zeros, *_ = *reader.factors, None, None
        self.high = reader.high
        self.dot, self.parts = dot_of(self.tile), range(0, self.layout.row, 4 * self.isa.lanes)
        self.per_word, self.per_step = 32 // self.tile.word_bits, 4 // self.tile.multiplicand.itemsize
        self.floats = vector(F32, self.isa.lanes)
        self.multiplicands = vector(I32, self.isa.lanes) if self.tile.is_integer else self.floats
        self.run = self.per_word  # values of K in the innermost loop's body
        if self.tile.is_integer:
            self.run = min(self.tile.span, min(RUN_STEPS, most_steps(self.tile)) * self.per_step)
        self.wraps = wraps(self.tile) and self.tile.span <= RUN_STEPS * self.per_step
        self.run = self.tile.span if self.wraps else self.run

    def decoded(self, offset: Value) -> Iterator[tuple[Value, ...]]:
        words = self.memory + offset // self.per_word * self.layout.row
        for word in range(self.run // self.per_word):
            places = (words + (word * self.layout.row + at) for at in self.parts)
            loaded = (self.b.load(vector(I32, self.isa.lanes), place) for place in places)
            pairs = zip(loaded, self._high(offset + word * self.per_word), strict=True)
            steps = zip(*(decode(low, high, self.tile) for low, high in pairs), strict=True)
            yield from steps if self.tile.is_integer else self._dequantized(steps, offset)

    def _high(self, offset: Value) -> Iterator[Value | None]:
        """The second plane's bytes for the word at an offset. A load at the first of them has them in each lane."""
        if self.high is None:
            yield from [None] * len(self.parts)
            return
        byte, copies = offset * self.high.bits // 8, self.tile.word_bits // self.high.bits
        for at in self.parts:
            loaded = self.b.load(
                vector(I8, 4 * self.isa.lanes), self.high.staged + byte // 4 * self.layout.row + byte % 4 + at
            )
            yield loaded.pick(index - index % 4 + index % 4 // copies for index in range(loaded.count))

    def _dequantized(self, steps: Iterator[tuple[Value, ...]], offset: Value) -> Iterator[tuple[Value, ...]]:
        """float32 weights are scaled before they multiply, so their range and their NaNs are a dense product's."""
        config, layout = self.config, self.layout
        for position, values in enumerate(steps):
            if position % layout.group == 0:
                zeros = self.zeros and self.zeros.at(offset + position)
                scales = self.scales and self.scales.at(offset + position)
            if zeros and not self.tile.format.has_offset:
                values = tuple(value - zero for value, zero in zip(values, zeros, strict=True))
            if zeros and scales and self.tile.format.has_offset:
                values = tuple(map(self.b.fma, values, scales, (zero * -1 for zero in zeros)))
            elif scales:
                values = tuple(value * scale for value, scale in zip(values, scales, strict=True))
            if config.ragged:  # what lies past K may be NaN
                inside = (offset + position).to(I32).splat(self.isa.lanes) < self.depth.to(I32).splat(self.isa.lanes)
                values = tuple(self.b.select(inside, value, 0) for value in values)
            yield values

    def _panel_places(self, offset: Value) -> Iterator[list[Value]]:
        first = self.memory + offset // self.per_step * self.layout.row
        for step in range(self.run // self.per_step):
            yield [first + (self.layout.panel + step * self.layout.row + at) for at in self.parts]

    def fill_panel(self) -> None:
        with self.b.loop(0, self.depth, self.run) as offset:
            for places, values in zip(self._panel_places(offset), self.decoded(offset), strict=True):
                for place, value in zip(places, values, strict=True):
                    self.b.store(place, value)

    def from_panel(self, offset: Value) -> Iterator[tuple[Value, ...]]:
        for places in self._panel_places(offset):
            yield tuple(self.b.load(self.multiplicands, place) for place in places)

    def multiply(self, weights: Weights, rows: int, packed_lhs: Value, totals: Value, fetch: Fetch) -> None:
        """Adds the stage's products for `rows` rows to their totals."""
        b, tile = self.b, self.tile
        row_lhs = [packed_lhs + row * record_bytes(tile) for row in range(rows)]
        size = rows * record_bytes(tile)
        next_lhs = Fetch(packed_lhs + size, size, size)  # those of many rows exceed the cache
        with b.loop(0, self.depth, tile.span) as first:
            headers = [header_at(record, first, tile) for record in row_lhs]
            sums = [start for start in map(self._start, headers) for _ in self.parts]
            runs = b.loop(first, b.minimum(first + tile.span, self.depth), self.run, sums)
            with nullcontext(first) if self.run == tile.span else runs as offset:
                self._prefetch(fetch if self.config.along_k else None, offset, level=2)
                self._prefetch(next_lhs if weights == self.from_panel else None, offset, level=1)
                x = functools.partial(self._multiplicand, word_at(packed_lhs, offset, tile))
                sums[:] = self.dot.run(sums, weights(offset), rows, x, self.wraps)
            self._add_to_totals(sums, headers, first, totals)

    def _multiplicand(self, first: Value, row: int, step: int) -> Value:
        return self.b.load(
            self.multiplicands.element, first + (row * record_bytes(self.tile) + step_at(step, self.tile))
        )

    def _prefetch(self, fetch: Fetch | None, offset: Value, level: int) -> None:
        """One run's share."""
        if fetch is not None:
            for line in range(0, fetch.at_most * self.run // DEPTH, LINE):
                self.b.prefetch(fetch.address + offset * (fetch.size // DEPTH) + line, level)

    def _start(self, header: Value) -> Value:
        if self.tile.is_integer and integers_of(self.tile).bias:
            return self.b.load(I32, header + (NARROW_STARTS if self.wraps else START)).splat(self.isa.lanes)
        return self.b.constant(self.multiplicands, 0)

    def _add_to_totals(self, sums: list[Value], headers: list[Value], offset: Value, totals: Value) -> None:
        b = self.b
        scales, zeros = (x.at(offset) if x and self.tile.is_integer else None for x in (self.scales, self.zeros))
        for index, value in enumerate(sums):
            row, part = divmod(index, len(self.parts))
            total = b.load(self.floats, place := totals + (row * self.layout.row + self.parts[part]))
            if scales is None:
                b.store(place, total + value)
            else:
                b.store(
                    place, add_span(total, value, headers[row], scales[part], zeros[part] if zeros else None, self.tile)
                )
