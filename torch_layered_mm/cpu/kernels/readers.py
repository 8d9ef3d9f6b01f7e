"""Readers: bring one stage of the weight, DEPTH values of K by one tile of columns, into scratch memory.

Whatever the stored layout, the stage holds 32-bit words of consecutive codes along K, a column in each lane:

    words    [word][column]     int32
    scales   [group][column]    float32, and the zeros likewise
    panel    [step][column]     the decoded multiplicands, when many rows share them
"""

import math
from collections.abc import Iterator

from llvmlite import ir

from ...integers import cdiv
from ..config import DEPTH, ViewConfig, WeightConfig
from .builder import F32, I32, I64, Value, vector
from .stage import interleave
from .tile import INSTRUCTION_SETS
from .views import Struct, View

LINE = 64  # bytes in a cache line


class StageLayout:
    """Where each part lies in a stage's memory."""

    def __init__(self, config: WeightConfig) -> None:
        tile = config.tile
        self.row = 4 * INSTRUCTION_SETS[tile.instruction_set].columns  # bytes of a word from each column
        self.group = math.gcd(tile.span, config.scale.blocks[1] if config.scale else 0)  # what shares a staged scale
        self.code_bytes = DEPTH * tile.format.bits // 32 * self.row
        self.words = 0
        self.scales = self.words + self.code_bytes
        self.zeros = self.scales + DEPTH // self.group * self.row
        self.panel = self.zeros + DEPTH // self.group * self.row
        self.edge = self.panel + DEPTH * tile.multiplicand.itemsize // 4 * self.row
        self.size = self.edge + self.code_bytes + LINE


class Factors:
    """The scales, or the zeros, of a stage."""

    def __init__(self, config: ViewConfig, reader: "Reader", call: Struct, task: Struct, place: int) -> None:
        self.b, self.isa, self.layout, self.staged = reader.b, reader.isa, reader.layout, reader.stage + place
        # In a backward pass each position of K has a factor, which a vector's columns share. Those are staged as
        # [vector][position], and broadcast when they are used.
        self.by_position = config.blocks[0] % self.isa.lanes == 0 and config.blocks[1] == 1
        self.n = call["n"]
        self.view = View(config, call, task, *((1, call["k"]) if self.by_position else (0, self.n)))

    def read(self, column: Value, k0: Value, depth: Value) -> None:
        b, isa, view, group = self.b, self.isa, self.view, self.layout.group
        if self.by_position:
            with b.loop(0, depth, 16) as offset:
                for part in range(isa.vectors):
                    first = b.minimum(column + part * isa.lanes, self.n - 1)
                    b.store(self.staged + 4 * (offset + part * DEPTH), view.load(first, k0 + offset, count=16))
            return
        with b.loop(0, depth, group) as offset:
            b.store(self.staged + offset // group * self.layout.row, self.load(column, k0 + offset, isa.columns))

    def load(self, column: Value, k: Value, count: int, is_inside: bool = False) -> Value:
        self.b.prefetch(self.view.address(column + 2 * self.isa.columns, k))
        return self.view.load(column, k, count=count, is_inside=is_inside)

    def at(self, offset: Value) -> list[Value]:
        """For each vector of the tile, at an offset along K."""
        b, lanes, parts = self.b, self.isa.lanes, range(self.isa.vectors)
        if self.by_position:
            return [b.load(F32, self.staged + 4 * offset + 4 * part * DEPTH).splat(lanes) for part in parts]
        row = self.staged + offset // self.layout.group * self.layout.row
        return [b.load(vector(F32, lanes), row + 4 * part * lanes) for part in parts]


class Reader:
    def __init__(self, config: WeightConfig, call: Struct, task: Struct) -> None:
        self.b, self.config, self.layout = call.address.b, config, StageLayout(config)
        self.isa, self.bits = INSTRUCTION_SETS[config.tile.instruction_set], config.tile.format.bits
        self.stage, self.codes = task["stage"], task["rhs"]
        self.first_column, self.columns = task["first_column"], task["columns"]
        self.end = self.codes + call["rhs_bytes"]
        self.stride = call["rhs_stride0" if config.along_k else "rhs_stride1"]  # between lines of memory
        self.scales = config.scale and Factors(config.scale, self, call, task, self.layout.scales)
        self.zeros = config.zero and Factors(config.zero, self, call, task, self.layout.zeros)

    def read(self, column: Value, k0: Value, depth: Value, ahead: Value | None) -> None:
        """Along K and with `ahead`, it also prefetches half as many bytes as it reads, from there on."""
        if self.config.along_k:
            self._read_along_k(column, k0, depth, ahead)
        else:
            self._read_along_n(column, k0, depth)
        for factors in filter(None, (self.scales, self.zeros)):
            factors.read(column, k0, depth)

    def _read_along_k(self, column: Value, k0: Value, depth: Value, ahead: Value | None) -> None:
        """Each column's words are contiguous, so squares of them are transposed in registers."""
        b, isa, row = self.b, self.isa, self.layout.row
        side = min(LINE, DEPTH * self.bits // 8)
        length = cdiv(depth * self.bits, 8 * side) * side
        source, stride = self.readable(self.codes + column * self.stride + k0 * self.bits // 8, isa.columns, length)
        with b.loop(0, length, side) as offset:
            line = source + offset
            for first in range(0, isa.columns, isa.lanes):
                lines = []
                for _ in range(isa.lanes):  # stepping one pointer beats LLVM's choice, a spilled one for each column
                    lines.append(line := b.opaque(line))
                    line += stride
                for index, word in enumerate(self._transposed(lines, side)):
                    b.store(self.stage + offset // 4 * row + (index * row + first * 4), word)
                    done = first * side + index * 4 * isa.lanes  # bytes of this square
                    if ahead is not None and done % (2 * LINE) == 0:
                        b.prefetch(ahead + offset * (isa.columns // 2) + done // 2)

    def _transposed(self, lines: list[Value], size: int) -> Iterator[Value]:
        """Word i of every line, for each i. Loads do the first step of it, as each fills half a vector.

        A vector's worth of a line is loaded at once: at a stride of 4 KiB, the other lines would evict it in between.
        """
        b, lanes = self.b, self.isa.lanes
        piece, reach = vector(I32, max(lanes // 2, 4)), min(size, 4 * lanes)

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
        b, lanes, field = self.b, self.isa.lanes, self.config.field_bits
        lines_per_word, words = 32 // field, cdiv(depth * self.bits, 32)
        start = self.codes + k0 * self.bits // field * self.stride + column * field // 8
        source, stride = self.readable(start, words * lines_per_word, b.index(self.isa.columns * field // 8))
        # The block's next stages are fetched in the order of memory, an equal share with each tile of this one.
        width, step = (
            cdiv(self.columns, self.isa.columns) * self.isa.columns * field // 8,
            min(LINE, 4 * self.isa.columns),
        )
        skipped = (column - self.first_column) * (DEPTH * self.bits // 8)
        next_line = (k0 + DEPTH) * self.bits // field + skipped // width
        cursor = [self.codes + next_line * self.stride + self.first_column * field // 8, skipped % width]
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
                    word |= self._spread(line + first * field // 8) << at * field
                b.store(self.stage + index * self.layout.row + first * 4, word)

    def _spread(self, address: Value) -> Value:
        """Consecutive fields, each in a lane of its own."""
        b, lanes, field = self.b, self.isa.lanes, self.config.field_bits
        if field >= 8:
            return b.load(vector(ir.IntType(field), lanes), address).to(I32, signed=False)
        width = min(32, lanes * field)
        pieces = b.load(vector(ir.IntType(width), lanes * field // width), address).to(I32, signed=False)
        shifts = b.constant(vector(I32, lanes), [lane * field % width for lane in range(lanes)])
        return (pieces.pick(lane * field // width for lane in range(lanes)) >> shifts) & 2**field - 1

    def readable(self, start: Value, lines: Value | int, length: Value) -> list[Value]:
        """The address and the stride at which `lines` of `length` bytes may be read.

        Reading past N or K inside the tensor is harmless, as nothing uses those codes. At its end they are copied.
        """
        b, source = self.b, [start, self.stride]
        with b.when(start + (lines - 1) * self.stride + length > self.end, source, rarely=True):
            edge = self.stage + self.layout.edge
            with b.loop(0, lines) as index:
                line = start + index * self.stride
                with b.when(line < self.end):
                    b.call("memcpy", I64, edge + index * length, line, b.minimum(length, self.end - line))
            source[:] = edge, length
        return source
