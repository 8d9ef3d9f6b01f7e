"""Readers: bring one stage of the weight, DEPTH values of K by one tile of columns, into scratch memory.

Whatever the stored layout, the stage holds 32-bit words of consecutive codes along K, a column in each lane:

    words    [word][column]     int32, for each plane
    scales   [group][column]    float32, and the zeros likewise
    panel    [step][column]     the decoded multiplicands, when many rows share them
"""

import itertools
import math
from collections.abc import Iterator

from llvmlite import ir

from ...integers import cdiv
from ...quant.formats import Format
from ..config import DEPTH, WEIGHT_WORDS, WeightConfig
from .builder import I32, I64, Value, vector
from .factors import Factors
from .stage import interleave
from .tile import INSTRUCTION_SETS
from .views import Struct

LINE = 64  # bytes in a cache line
SQUARE = 16  # the fewest bytes of each column that are transposed at once


def _stage_bytes(format: Format, part: str) -> int:
    """Of one column."""
    return DEPTH // format.sub * format.sub_dtype.itemsize if part == "sub_scale" else DEPTH * format.planes[part] // 8


class StageLayout:
    """Where each part lies in a stage's memory."""

    def __init__(self, config: WeightConfig) -> None:
        tile = config.tile
        self.row = 4 * INSTRUCTION_SETS[tile.instruction_set].columns  # bytes of a word from each column
        factors = [view.blocks[1] for view in (config.scale, config.sub_scale) if view]
        self.group = math.gcd(tile.span, *factors)  # what shares a staged scale
        parts = [part for part in WEIGHT_WORDS if part in tile.format.parts]
        sizes = [max(_stage_bytes(tile.format, part), SQUARE) // 4 * self.row for part in parts]
        self.code_bytes = sizes[0]
        self.words = dict(zip(parts, itertools.accumulate(sizes, initial=0), strict=False))
        self.scales = sum(sizes)
        self.zeros = self.scales + DEPTH // self.group * self.row
        self.panel = self.zeros + DEPTH // self.group * self.row
        self.edge = self.panel + DEPTH * tile.multiplicand.itemsize // 4 * self.row
        self.size = self.edge + sum(sizes) + LINE


class Reader:
    def __init__(self, config: WeightConfig, call: Struct, task: Struct) -> None:
        self.config, self.layout, self.isa = config, StageLayout(config), INSTRUCTION_SETS[config.tile.instruction_set]
        self.stage, self.first_column, self.columns = task["stage"], task["first_column"], task["columns"]
        self.codes = Plane("codes", self, call, task)
        self.high = Plane("high_codes", self, call, task) if "high_codes" in self.layout.words else None
        self.sub_scales = Plane("sub_scale", self, call, task) if config.reads_sub_scales_as_words else None
        self.factors = [
            Factors(view, config, call, task, self.stage + place, self.layout.group)
            for view, place in ((config.scale, self.layout.scales), (config.zero, self.layout.zeros))
            if view
        ]

    def read(self, column: Value, k0: Value, depth: Value, ahead: Value | None) -> None:
        """Along K and with `ahead`, it also prefetches half as many bytes as its first plane has, from there on."""
        self.codes.read(column, k0, depth, ahead)
        if self.high:
            self.high.read(column, k0, depth, None)
        for plane in filter(None, (self.high, self.sub_scales)) if self.config.along_k else ():
            plane.prefetch(column + self.isa.columns, k0, self.isa.columns)
        sub_words = self.sub_scales.first_words(column, k0, self.isa.columns) if self.sub_scales else []
        for factors in self.factors:
            factors.read(column, k0, depth, sub_words)


class Plane:
    """Reads a part that has so many bits for each value: a plane of the codes, or sub-scales."""

    def __init__(self, part: str, reader: Reader, call: Struct, task: Struct) -> None:
        config, self.b, self.isa, self.row = reader.config, call.address.b, reader.isa, reader.layout.row
        format, name = config.tile.format, WEIGHT_WORDS[part]
        self.bits, self.stage_bytes = format.planes.get(part, 0), _stage_bytes(format, part)
        self.along_k, self.field_bits = (
            config.along_k,
            dict(zip(format.planes, config.field_bits, strict=True)).get(part, 0),
        )
        self.first_column, self.columns = reader.first_column, reader.columns
        self.staged = reader.stage + reader.layout.words[part]
        self.edge = self.staged + reader.layout.edge
        self.start = task[name]
        self.end = self.start + call[f"{name}_bytes"]
        self.stride = call[f"{name}_stride{0 if config.along_k else 1}"]  # between lines of memory

    def read(self, column: Value, k0: Value, depth: Value, ahead: Value | None) -> None:
        if self.along_k:
            self._read_along_k(column, k0, depth, ahead)
        else:
            self._read_along_n(column, k0, depth)

    def address(self, column: Value, k: Value) -> Value:
        """This and the next two are for a part that is contiguous along K."""
        return self.start + column * self.stride + k * self.stage_bytes // DEPTH

    def prefetch(self, column: Value, k0: Value, columns: int) -> None:
        """A stage's share of so many columns, in the order of memory."""
        first = self.start + column * self.stride + k0 // DEPTH * (self.stage_bytes * columns)
        for line in range(0, columns * self.stage_bytes, LINE):
            self.b.prefetch(first + line)

    def first_words(self, column: Value, k: Value, columns: int) -> list[Value]:
        """The four words from `k` on, each with a lane for each column."""
        line, stride = self.readable(self.address(column, k), columns, self.b.index(SQUARE))
        vectors = [list(self._transposed(lines, SQUARE)) for lines in self._lines(line, stride, columns)]
        return [self.b.concatenate(words) for words in zip(*vectors, strict=True)]

    def _lines(self, line: Value, stride: Value, columns: int) -> Iterator[list[Value]]:
        """The addresses for each vector. Stepping one pointer beats LLVM's choice, a spilled one for each column."""
        for _ in range(0, columns, self.isa.lanes):
            lines = []
            for _ in range(self.isa.lanes):
                lines.append(line := self.b.opaque(line))
                line += stride
            yield lines

    def _read_along_k(self, column: Value, k0: Value, depth: Value, ahead: Value | None) -> None:
        """Each column's words are contiguous, so squares of them are transposed in registers."""
        b, isa, row, side = self.b, self.isa, self.row, min(LINE, self.stage_bytes)
        length = cdiv(depth * self.bits, 8 * side) * side
        source, stride = self.readable(self.address(column, k0), isa.columns, length)
        with b.loop(0, length, side) as offset:
            for part, lines in enumerate(self._lines(source + offset, stride, isa.columns)):
                first = part * isa.lanes
                for index, word in enumerate(self._transposed(lines, side)):
                    b.store(self.staged + offset // 4 * row + (index * row + first * 4), word)
                    done = first * side + index * 4 * isa.lanes  # bytes of this square
                    if ahead is not None and done % (2 * LINE) == 0:
                        b.prefetch(ahead + offset * (isa.columns // 2) + done // 2)

    def _transposed(self, lines: list[Value], size: int) -> Iterator[Value]:
        """Word i of every line, for each i. Loads do the first step of it, as each fills half a vector.

        A vector's worth of a line is loaded at once: at a stride of 4 KiB, the other lines would evict it in between.
        """
        b, lanes = self.b, self.isa.lanes
        piece, reach = vector(I32, min(max(lanes // 2, 4), size // 4)), min(size, 4 * lanes)

        def quads(every_fourth: list[Value], start: int) -> Iterator[Value]:
            for at in range(start, start + reach, 4 * piece.count):
                whole = b.concatenate([b.load(piece, line + at) for line in every_fourth])
                for quad in range(0, piece.count, 4):
                    yield whole.pick(first + i for first in range(quad, whole.count, piece.count) for i in range(4))

        for start in range(0, size, reach):
            for four in zip(*(list(quads(lines[i::4], start)) for i in range(4)), strict=True):
                yield from interleave(list(four), 32)

    def _read_along_n(self, column: Value, k0: Value, depth: Value) -> None:
        """A line of memory holds a field for each column, and those of a few lines make a word."""
        b, lanes, field = self.b, self.isa.lanes, self.field_bits
        lines_per_word, words = 32 // field, cdiv(depth * self.bits, 32)
        start = self.start + k0 * self.bits // field * self.stride + column * field // 8
        source, stride = self.readable(start, words * lines_per_word, b.index(self.isa.columns * field // 8))
        # The block's next stages are fetched in the order of memory, an equal share with each tile of this one.
        width, step = (
            cdiv(self.columns, self.isa.columns) * self.isa.columns * field // 8,
            min(LINE, 4 * self.isa.columns),
        )
        skipped = (column - self.first_column) * (DEPTH * self.bits // 8)
        next_line = (k0 + DEPTH) * self.bits // field + skipped // width
        cursor = [self.start + next_line * self.stride + self.first_column * field // 8, skipped % width]
        with b.loop(0, words, carried=cursor) as index:
            lines = [source + (index * lines_per_word + at) * stride for at in range(lines_per_word)]
            for _ in range(4 * self.isa.columns // step):
                b.prefetch(cursor[0] + cursor[1])
                is_done = cursor[1] + step >= width
                cursor[:] = (
                    b.select(is_done, cursor[0] + self.stride, cursor[0]),
                    b.select(is_done, 0, cursor[1] + step),
                )
            for first in range(0, self.isa.columns, lanes):
                word = b.constant(vector(I32, lanes), 0)
                for at, line in enumerate(lines):
                    word |= self._spread(line, first) << at * field
                b.store(self.staged + index * self.row + first * 4, word)

    def _spread(self, line: Value, first: int) -> Value:
        """The fields from the `first` on, each in a lane of its own."""
        b, lanes, field = self.b, self.isa.lanes, self.field_bits
        address, skipped = line + first * field // 8, first * field % 8
        if field >= 8:
            return b.load(vector(ir.IntType(field), lanes), address).to(I32, signed=False)
        width = min(32, max(lanes * field, 8))
        pieces = b.load(vector(ir.IntType(width), cdiv(lanes * field, width)), address).to(I32, signed=False)
        shifts = b.constant(vector(I32, lanes), [skipped + lane * field % width for lane in range(lanes)])
        return (pieces.pick(lane * field // width for lane in range(lanes)) >> shifts) & 2**field - 1

    def readable(self, start: Value, lines: Value | int, length: Value) -> list[Value]:
        """The address and the stride at which `lines` of `length` bytes may be read.

        Reading past N or K inside the tensor is harmless, as nothing uses those codes. At its end they are copied.
        """
        b, source = self.b, [start, self.stride]
        with b.when(start + (lines - 1) * self.stride + length > self.end, source, rarely=True):
            with b.loop(0, lines) as index:
                line = start + index * self.stride
                with b.when(line < self.end):
                    b.call("memcpy", I64, self.edge + index * length, line, b.minimum(length, self.end - line))
            source[:] = self.edge, length
        return source
