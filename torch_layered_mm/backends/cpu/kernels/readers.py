"""Readers: bring one stage of the weight, DEPTH values of K by one tile of columns, into scratch memory.

Whatever the stored layout, the stage holds 32-bit words of consecutive codes along K, a column in each lane:

    words    [word][column]     int32
    scales   [group][column]    float32, and the zeros likewise
    panel    [step][column]     the decoded multiplicands, when many rows share them
"""

import math

from ..config import DEPTH, ViewConfig, WeightConfig
from .builder import I32, I64, Value, cdiv, ir, vector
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


class Reader:
    def __init__(self, config: WeightConfig, call: Struct, task: Struct) -> None:
        self.b, self.config, self.layout = call.address.b, config, StageLayout(config)
        self.isa, self.bits = INSTRUCTION_SETS[config.tile.instruction_set], config.tile.format.bits
        self.stage, self.codes = task["stage"], task["rhs"]
        self.end = self.codes + call["rhs_bytes"]
        self.stride = call["rhs_stride0" if config.along_k else "rhs_stride1"]  # between lines of memory
        parts: list[tuple[ViewConfig | None, int]] = [(config.scale, self.layout.scales), (config.zero, self.layout.zeros)]
        self.factors = [(View(part, call, task, axis=0, size=call["n"]), at) for part, at in parts if part]

    def read(self, column: Value, k0: Value, depth: Value) -> None:
        (self._read_along_k if self.config.along_k else self._read_along_n)(column, k0, depth)
        if self.factors:
            self._read_factors(column, k0, depth)

    def _read_along_k(self, column: Value, k0: Value, depth: Value) -> None:
        """Each column's words are contiguous, so squares of them are transposed in registers."""
        b, lanes, row = self.b, self.isa.lanes, self.layout.row
        side = min(LINE, DEPTH * self.bits // 8)
        length = cdiv(depth * self.bits, 8 * side) * side
        source, stride = self._readable(self.codes + column * self.stride + k0 * self.bits // 8, self.isa.columns, length)
        with b.loop(0, self.isa.columns, lanes) as first, b.loop(0, length, side) as offset:
            corner, target = source + first * stride + offset, self.stage + offset // 4 * row + first * 4
            # A column's line is used up at once: with a stride of 4 KiB, those of 16 columns would evict each other.
            quads = []
            for i in range(4):
                lines = [corner + stride * at for at in range(i, lanes, 4)]
                quads.append([b.concatenate([b.load(vector(I32, 4), x + at) for x in lines]) for at in range(0, side, 16)])
            words = (word for four in zip(*quads, strict=True) for word in interleave(list(four), 32))
            for index, word in enumerate(words):
                b.store(target + index * row, word)

    def _read_along_n(self, column: Value, k0: Value, depth: Value) -> None:
        """A line of memory holds a field for each column, and those of a few lines make a word."""
        b, lanes, field = self.b, self.isa.lanes, self.config.field_bits
        lines_per_word, words = 32 // field, cdiv(depth * self.bits, 32)
        start = self.codes + k0 * self.bits // field * self.stride + column * field // 8
        source, stride = self._readable(start, words * lines_per_word, b.index(self.isa.columns * field // 8))
        with b.loop(0, words) as index:
            lines = [source + (index * lines_per_word + at) * stride for at in range(lines_per_word)]
            for line in lines:
                b.prefetch(line + 2 * LINE)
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

    def _readable(self, start: Value, lines: Value | int, length: Value) -> list[Value]:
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

    def _read_factors(self, column: Value, k0: Value, depth: Value) -> None:
        b, isa, group = self.b, self.isa, self.layout.group
        with b.loop(0, depth, group) as offset:
            for view, part in self.factors:
                b.prefetch(view.address(column + 2 * isa.columns, k0 + offset))
                for first in range(0, isa.columns, isa.lanes):
                    values = view.load(column + first, k0 + offset, count=isa.lanes)
                    b.store(self.stage + part + offset // group * self.layout.row + first * 4, values)
