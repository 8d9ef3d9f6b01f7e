"""The global layer: the one K loop, which sums a block of the output into `totals`, as [tile][row][column].

A few rows multiply the weights as they are decoded. More rows decode a stage once into a panel, and then take it a
tile of rows at a time. Both do the same operations in the same order, so a row's bits don't depend on M.
"""

import itertools
from collections.abc import Callable, Iterator

from ..config import DEPTH, PANEL, WeightConfig
from .builder import F32, I32, I64, Builder, Value, cdiv, vector
from .readers import LINE, Reader
from .rows import SCALE, START, SUM, header_at, record_bytes
from .stage import decode, integers_of
from .tile import INSTRUCTION_SETS, dot_of
from .views import begin_task

RUN_STEPS = 8  # steps in the unrolled body of the innermost loop

# The multiplicands of a run that starts at an offset in the stage: for each step, a vector for each part of the tile.
Weights = Callable[[Value], Iterator[tuple[Value, ...]]]


def generate(name: str, config: WeightConfig, row_count: int) -> Builder:
    """`row_count` is the exact number of rows, or PANEL."""
    b, isa = Builder(), INSTRUCTION_SETS[config.tile.instruction_set]
    call, task = begin_task(b, name)
    reader, k, first_column, columns = Reader(config, call, task), call["k"], task["first_column"], task["columns"]
    rows, tiles = b.index(row_count or task["rows"]), cdiv(columns, isa.columns)
    records, totals, layout = task["records"], task["totals"], reader.layout
    b.call("memset", I64, totals, b.constant(I32, 0), tiles * rows * layout.row)
    next_block = reader.codes + (first_column + columns) * reader.stride
    row_tiles = cdiv(rows, isa.rows) if row_count == PANEL else b.index(1)
    pace = layout.code_bytes // row_tiles

    with b.loop(0, k, DEPTH) as k0, b.loop(0, tiles) as tile:
        depth = b.minimum(k - k0, DEPTH)
        reader.read(first_column + tile * isa.columns, k0, depth)
        stage = _Stage(config, reader, depth)
        stage_records = records + k0 // DEPTH * rows * record_bytes(config.tile)
        tile_totals = totals + tile * rows * layout.row
        # The next block's codes are fetched in the order of memory, and evenly, as each stage is multiplied.
        ahead = next_block + (k0 // DEPTH * tiles + tile) * layout.code_bytes if config.along_k else None
        if row_count != PANEL:
            stage.multiply(stage.decoded, row_count, stage_records, tile_totals, ahead, b.index(layout.code_bytes))
        else:
            stage.fill_panel()
            for count, first, stop in _row_tiles(rows, isa.rows):
                with b.when(first < stop), b.loop(first, stop, count) as row:
                    place = stage_records + row * record_bytes(config.tile), tile_totals + row * layout.row
                    share = None if ahead is None else ahead + row // isa.rows * pace
                    stage.multiply(stage.from_panel, count, *place, share, pace)
    b.finish()
    return b


def _row_tiles(rows: Value, tallest: int) -> Iterator[tuple[int, Value, Value]]:
    """Whole tiles, and then shorter ones for what is left: the height, the first row and the end of each kind."""
    first = rows.b.index(0)
    for count in dict.fromkeys((tallest, tallest // 2, 1)):
        stop = rows - (rows - first) % count
        yield count, first, stop
        first = stop


class _Stage:
    """The arithmetic on a stage that has been read. Offsets count values of K from its start."""

    def __init__(self, config: WeightConfig, reader: Reader, depth: Value) -> None:
        self.b, self.config, self.tile, self.depth = depth.b, config, config.tile, depth
        self.isa, self.layout, self.memory = reader.isa, reader.layout, reader.stage
        self.dot, self.parts = dot_of(self.tile), range(0, self.layout.row, 4 * self.isa.lanes)
        self.per_word, self.per_step = 32 // self.tile.format.bits, 4 // self.tile.multiplicand.itemsize
        self.floats = vector(F32, self.isa.lanes)
        self.multiplicands = vector(I32, self.isa.lanes) if self.tile.is_integer else self.floats
        self.run = self.per_word  # values of K in the innermost loop's body
        if self.tile.is_integer:
            steps = RUN_STEPS
            while self.dot.is_narrow and steps * 2 * integers_of(self.tile).top * 128 > 2**15:
                steps //= 2
            self.run = min(self.tile.span, steps * self.per_step)

    def decoded(self, offset: Value) -> Iterator[tuple[Value, ...]]:
        words = self.memory + offset // self.per_word * self.layout.row
        for word in range(self.run // self.per_word):
            loaded = (self.b.load(vector(I32, self.isa.lanes), words + (word * self.layout.row + at)) for at in self.parts)
            steps = zip(*(decode(part, self.tile) for part in loaded), strict=True)
            yield from steps if self.tile.is_integer else self._dequantized(steps, offset)

    def _dequantized(self, steps: Iterator[tuple[Value, ...]], offset: Value) -> Iterator[tuple[Value, ...]]:
        """float32 weights are scaled before they multiply, so their range and their NaNs are a dense product's."""
        config, layout = self.config, self.layout
        for position, values in enumerate(steps):
            if position % layout.group == 0:
                zeros = config.zero and self._factors(layout.zeros, offset + position)
                scales = config.scale and self._factors(layout.scales, offset + position)
            if zeros:
                values = tuple(value - zero for value, zero in zip(values, zeros, strict=True))
            if scales:
                values = tuple(value * scale for value, scale in zip(values, scales, strict=True))
            if config.ragged:  # what lies past K may be NaN
                inside = (offset + position).to(I32).splat(self.isa.lanes) < self.depth.to(I32).splat(self.isa.lanes)
                values = tuple(self.b.select(inside, value, 0) for value in values)
            yield values

    def _factors(self, part: int, offset: Value) -> list[Value]:
        row = self.memory + offset // self.layout.group * self.layout.row
        return [self.b.load(self.floats, row + (part + at)) for at in self.parts]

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

    def multiply(
        self, weights: Weights, rows: int, records: Value, totals: Value, ahead: Value | None, fetch: Value
    ) -> None:
        """Adds the stage's products for `rows` rows to their totals, and prefetches `fetch` bytes from `ahead` on."""
        b, tile = self.b, self.tile
        row_records = [records + row * record_bytes(tile) for row in range(rows)]
        with b.loop(0, self.depth, tile.span) as first:
            headers = [record + header_at(tile, first // tile.span) for record in row_records]
            sums = [start for start in map(self._start, headers) for _ in self.parts]
            with b.loop(first, b.minimum(first + tile.span, self.depth), self.run, sums) as offset:
                if ahead is not None:
                    share = ahead + offset * (fetch // DEPTH)
                    for line in range(0, self.layout.code_bytes * self.run // DEPTH, LINE):
                        b.prefetch(share + line)
                sums[:] = self._run(sums, weights(offset), records + offset * tile.multiplicand.itemsize, rows)
            self._add_to_totals(sums, headers, first, totals)

    def _start(self, header: Value) -> Value:
        if self.tile.is_integer and integers_of(self.tile).bias:
            return self.b.load(I32, header + START).splat(self.isa.lanes)
        return self.b.constant(self.multiplicands, 0)

    def _run(self, sums: list[Value], steps: Iterator[tuple[Value, ...]], x: Value, rows: int) -> list[Value]:
        b, dot, lanes = self.b, self.dot, self.isa.lanes
        partial = [b.constant(vector(dot.element, lanes * dot.sums_per_lane), 0)] * len(sums) if dot.fold else list(sums)
        for step, vectors in enumerate(steps):
            for row in range(rows):
                four_bytes = b.load(self.multiplicands.element, x + (row * record_bytes(self.tile) + 4 * step)).splat(lanes)
                for index, weights in enumerate(vectors, row * len(vectors)):
                    partial[index] = dot.step(partial[index], weights, four_bytes)
        if dot.fold is None:
            return partial
        return [total + dot.fold(part) for total, part in zip(sums, partial, strict=True)]

    def _add_to_totals(self, sums: list[Value], headers: list[Value], offset: Value, totals: Value) -> None:
        b, lanes, layout = self.b, self.isa.lanes, self.layout
        if self.tile.is_integer:
            scales, zeros = self._factors(layout.scales, offset), self.config.zero and self._factors(layout.zeros, offset)
        for (row, part), value in zip(itertools.product(range(len(headers)), range(len(self.parts))), sums, strict=True):
            place = totals + (row * layout.row + self.parts[part])
            if not self.tile.is_integer:
                b.store(place, b.load(self.floats, place) + value)
                continue
            value = value.to(F32)
            if zeros:  # not fused, so that codes equal to their zero give exactly 0
                value -= zeros[part] * b.load(F32, headers[row] + SUM).splat(lanes)
            value *= b.load(F32, headers[row] + SCALE).splat(lanes)
            b.store(place, b.fma(value, scales[part], b.load(self.floats, place)))
