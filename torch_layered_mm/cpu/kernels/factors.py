"""The scales and the zeros of a weight, as float32. Two levels are multiplied as they are read."""

from collections.abc import Sequence

from ...quant.scales import sub_bits
from ..config import DEPTH, ViewConfig, WeightConfig
from .builder import F32, I32, Value, vector
from .tile import INSTRUCTION_SETS
from .views import Struct, View


class Factors:
    """Either of the two. A stage has them at `staged`, a row for each `group` values of K."""

    def __init__(
        self, own: ViewConfig, config: WeightConfig, call: Struct, task: Struct, staged: Value, group: int
    ) -> None:
        self.b, self.isa = staged.b, INSTRUCTION_SETS[config.tile.instruction_set]
        self.staged, self.group, self.n, sub = staged, group, call["n"], config.sub_scale
        # In a backward pass each position of K has a factor, which a vector's columns share. Those are staged as
        # [vector][position], and broadcast when they are used.
        self.by_position = all(x.blocks[0] % self.isa.lanes == 0 and x.blocks[1] == 1 for x in (own, sub) if x)
        along = (1, call["k"]) if self.by_position else (0, self.n)
        self.view, self.sub = View(own, call, task, *along), sub and View(sub, call, task, *along)
        self.format, self.is_zero = config.tile.format, own == config.zero

    def read(self, column: Value, k0: Value, depth: Value, sub_words: Sequence[Value]) -> None:
        """`sub_words` has the stage's sub-scales, if they are read that way."""
        b, isa, row = self.b, self.isa, 4 * self.isa.columns
        if self.by_position:
            with b.loop(0, depth, 16) as offset:
                for part in range(isa.vectors):
                    first = b.minimum(column + part * isa.lanes, self.n - 1)
                    b.store(self.staged + 4 * (offset + part * DEPTH), self.load(first, k0 + offset, 16))
        elif sub_words:
            self.prefetch(column, k0)
            outer = self.view.load(column, k0, count=isa.columns)
            for at in range(0, DEPTH, self.group):
                b.store(self.staged + at // self.group * row, outer * self.in_words(sub_words, at))
        else:
            with b.loop(0, depth, self.group) as offset:
                self.prefetch(column, k0 + offset)
                b.store(self.staged + offset // self.group * row, self.load(column, k0 + offset, isa.columns))

    def prefetch(self, column: Value, k: Value) -> None:
        self.b.prefetch(self.view.address(column + 2 * self.isa.columns, k))

    def load(self, column: Value, k: Value, count: int, is_inside: bool = False) -> Value:
        outer = self.view.load(column, k, count=count, is_inside=is_inside)
        if self.sub is None:
            return outer
        return outer * self.sub.load_as(
            lambda stored: self.in_words([stored.to(I32)], 0), (column, k), count, is_inside
        )

    def in_words(self, words: Sequence[Value], offset: int) -> Value:
        """The small integer at an offset along K, from 32-bit words of sub-scales."""
        dtype = self.format.sub_dtype
        bits = sub_bits(dtype)
        index, shift = divmod(offset // self.format.sub * 8 * dtype.itemsize + bits * self.is_zero, 32)
        word = words[index]
        return ((word >> shift) & 2**bits - 1 if bits else (word << 24 - shift).signed_shift(24)).to(F32)

    def at(self, offset: Value) -> list[Value]:
        """For each vector of the tile, at an offset along K."""
        b, lanes, parts = self.b, self.isa.lanes, range(self.isa.vectors)
        if self.by_position:
            return [b.load(F32, self.staged + 4 * offset + 4 * part * DEPTH).splat(lanes) for part in parts]
        row = self.staged + offset // self.group * (4 * self.isa.columns)
        return [b.load(vector(F32, lanes), row + 4 * part * lanes) for part in parts]
