"""The K loop for one row of integers, by a weight that is contiguous along K.

One row can't repay a stage. So lanes run along K, as the codes lie, and it is their sums that are transposed, and added
on the way. Integer sums are exact in any order, and spans are added in `global_.py`'s, so the bits are the same.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

from ...integers import cdiv
from ..config import DEPTH, WeightConfig
from .builder import F32, I8, I32, I64, Builder, Value, vector
from .readers import Reader
from .rows import START, add_span, header_at, record_bytes, step_at, word_at
from .stage import decode, halves, integers_of, most_steps, steps_of
from .tile import INSTRUCTION_SETS, dot_of
from .views import begin_task

AHEAD = 2  # vectors of columns between the one that is summed and the one that is prefetched


def serves(config: WeightConfig) -> bool:
    fills_a_vector = DEPTH * config.tile.word_bits >= 32 * INSTRUCTION_SETS[config.tile.instruction_set].lanes
    return config.tile.is_integer and config.along_k and fills_a_vector


def generate(name: str, config: WeightConfig) -> Builder:
    b, tile = Builder(), config.tile
    call, task = begin_task(b, name)
    reader, sums, k = Reader(config, call, task), _Sums(config), call["k"]
    n, packed_lhs, totals = call["n"], task["packed_lhs"], task["totals"]
    lanes, width, planes = reader.isa.lanes, reader.isa.columns, list(filter(None, (reader.codes, reader.high)))

    def add(total: list[Value], column: Value, k0: Value, offsets: Sequence[Value], is_inside: bool) -> None:
        """`sums.depth` values of K at each of these consecutive offsets in the stage that begins at `k0`."""
        record, first, sub_words = packed_lhs + k0 // DEPTH * record_bytes(tile), k0 + offsets[0], []
        for plane in filter(None, (*planes, reader.sub_scales)):
            plane.prefetch(column + AHEAD * lanes, k0, lanes)
        if reader.sub_scales:
            sub_words = reader.sub_scales.first_words(column, first, lanes)
            outer = [x.view.load(column, k0, count=lanes, is_inside=is_inside) for x in reader.factors]
            for factors in reader.factors:
                factors.prefetch(column, k0)

        def factors_at(done: int) -> list[Value]:
            if sub_words:
                return [each * x.in_words(sub_words, done) for x, each in zip(reader.factors, outer, strict=True)]
            for factors in reader.factors:
                factors.prefetch(column, first + done)
            return [x.load(column, first + done, lanes, is_inside) for x in reader.factors]

        for turn, offset in enumerate(offsets):
            sources = []
            for plane in planes:
                start, length = (
                    plane.address(column, k0) + offset // 8 * plane.bits,
                    b.index(sums.depth * plane.bits // 8),
                )
                sources.append([start, plane.stride] if is_inside else plane.readable(start, lanes, length))
            for index, span in enumerate(sums.of(sources, word_at(record, offset, tile))):
                done, header = turn * sums.depth + index * tile.span, header_at(record, offset, tile, index)
                with nullcontext() if is_inside else b.when(first + done < k, total):
                    scale, zero, *_ = *factors_at(done), None
                    start = b.load(I32, header + START).splat(lanes) if integers_of(tile).bias else 0
                    total[0] = add_span(total[0], span + start, header, scale, zero, tile)

    with b.loop(0, cdiv(reader.columns, width) * width, lanes) as first:
        column, total = reader.first_column + first, [b.constant(vector(F32, lanes), 0)]
        whole = b.select(column + lanes <= n, k & -DEPTH, 0)  # these need no check of an edge
        with b.when(whole > 0, total), b.loop(0, whole, DEPTH, total) as k0:
            add(total, column, k0, [b.index(offset) for offset in range(0, DEPTH, sums.depth)], is_inside=True)
        with b.when(whole < k, total), b.loop(whole, k, sums.depth, total) as at:
            add(total, column, at & -DEPTH, [at % DEPTH], is_inside=False)
        b.store(totals + 4 * first, total[0])
    b.finish()
    return b


class _Sums:
    """Multiplies `depth` values of K, which are whole vectors and whole spans, in a vector's worth of columns."""

    def __init__(self, config: WeightConfig) -> None:
        self.tile, self.dot = config.tile, dot_of(config.tile)
        self.isa = INSTRUCTION_SETS[self.tile.instruction_set]
        self.lanes, self.per_word = self.isa.lanes, 32 // self.tile.word_bits
        self.words = vector(I32, self.lanes)
        self.depth = max(self.tile.span, self.lanes * self.per_word)
        self.span_lanes = min(self.tile.span // self.per_word, self.lanes)
        self.steps = self.depth // self.per_word // self.lanes * steps_of(self.tile)  # that a column takes
        # Narrow sums are folded late, once there are fewer of them: in this many columns' at once.
        self.folded = max(1, min(most_steps(self.tile) // self.steps, self.span_lanes)) if self.dot.is_narrow else 1

    def of(self, sources: list[list[Value]], first: Value) -> list[Value]:
        """For each span, its sum in each column.

        `sources` has each plane's address and stride, and `first` is the address of the lhs's multiplicands.
        """
        b, fold, (lines, strides) = first.b, self.dot.fold, zip(*sources, strict=True)
        x = [b.load(self.words, first + step_at(step, self.tile, self.lanes)) for step in range(self.steps)]

        def of_next(count: int) -> dict[int, Value]:
            nonlocal lines
            if count == 1:  # stepping one pointer beats LLVM's choice, a spilled one for each column
                own, lines = lines, tuple(b.opaque(line + stride) for line, stride in zip(lines, strides, strict=True))
                return {0: self._along_k(own, x)}
            sums = self._merged(of_next(count // 2), of_next(count // 2), count // 2)
            return {word: fold(each) for word, each in sums.items()} if fold and count == self.folded else sums

        sums = of_next(self.lanes)
        return [sums[word] for word in sorted(sums)]

    def _decoded(self, lines: tuple[Value, ...], at: int) -> Iterator[Value]:
        """The vector of words that lies so many bytes into the first plane."""
        b, high = lines[0].b, None
        if len(lines) > 1:
            copies = self.tile.word_bits // self.tile.format.planes["high_codes"]
            high = self._repeated(lines[1] + at // copies, copies)
        return decode(b.load(self.words, lines[0] + at), high, self.tile)

    def _repeated(self, address: Value, copies: int) -> Value:
        """Each byte so many times. A load gives each 128 bits their source, so that no shuffle crosses them."""
        b, size = address.b, 4 * self.lanes // copies
        source = b.load(vector(I8, size), address)
        if size > 16 or self.lanes == 4:
            return source.pick(index // copies for index in range(4 * self.lanes))
        everywhere = source.view(I64).pick(index % (size // 8) for index in range(self.lanes // 2)).view(I8)
        places = b.opaque(b.constant(everywhere.type, [at // copies for at in range(everywhere.count)]), "v")
        return b.call(self.isa.look_up_bytes, places.type, everywhere, places)

    def _along_k(self, lines: tuple[Value, ...], x: list[Value]) -> Value:
        b, dot, room = lines[0].b, self.dot, most_steps(self.tile)
        places = range(0, self.depth // self.per_word * 4, 4 * self.lanes)
        weights = (step for at in places for step in self._decoded(lines, at))
        runs = []
        for first in range(0, self.steps, room):
            sums = b.constant(vector(dot.element, self.lanes * dot.sums_per_lane), 0)
            for values in x[first : first + room]:
                sums = dot.step(sums, next(weights), values)
            runs.append(dot.fold(sums) if dot.fold and self.folded == 1 else sums)
        return functools.reduce(operator.add, runs)

    def _merged(self, left: dict[int, Value], right: dict[int, Value], columns: int) -> dict[int, Value]:
        """A step of the transposition. Each side has that many columns, and its vectors by their first word."""
        merged, distance = {}, {1: 2, 2: 1}.get(columns, columns)  # between the words that it parts
        for word, x in left.items():
            low, high = (half.view(x.element) for half in _parted(x.view(I32), right[word].view(I32), columns))
            if distance < self.span_lanes:  # LLVM would make it a horizontal addition, which is slower than its parts
                merged[word] = x.b.opaque(low, self.isa.register) + high
            else:
                merged |= {word: low, word + distance: high}
        return merged


def _parted(left: Value, right: Value, columns: int) -> list[Value]:
    """Shuffles are cheap within 128 bits, and between whole blocks of 128 bits."""
    if columns < 4:
        return halves(left, right, 32 * columns)
    return [left.pick((at for at in range(2 * left.count) if at // 4 % 2 == odd), right) for odd in (0, 1)]
