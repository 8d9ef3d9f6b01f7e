"""The loops that all these kernels share: over rows, in four dimensions and on PyTorch's threads, and along a row."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from ...cpu.kernels.builder import F32, I32, I64, Builder, Type, Value, vector
from ...cpu.kernels.numbers import from_float32, stored_type, to_float32

LANES = 8
OUTER = 4  # dimensions
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# The array. Then come the address and the strides in bytes of each tensor, and last what else the kernel wants.
HEADER = ("one_thread", "grain", "status", "rows", *(f"size{dim}" for dim in range(1, OUTER)), "length")
PER_TENSOR = OUTER + 2


class Operand(NamedTuple):
    dtype: torch.dtype
    along: str  # a row is "contiguous", "repeated" or "strided"


class Row:
    def __init__(self, operand: Operand, address: Value, stride: Value) -> None:
        self.b, self.dtype, self.along, self.address = address.b, operand.dtype, operand.along, address
        self.stride = {"contiguous": self.dtype.itemsize, "repeated": 0}.get(operand.along, stride)

    def load(self, index: Value, lanes: int, kind: Type = F32) -> Value:
        stored, address = stored_type(self.dtype), self.address + index * self.stride
        x = (
            self.b.load(stored, address).splat(lanes)
            if self.along == "repeated"
            else self.b.load(vector(stored, lanes), address)
        )
        return to_float32(x, self.dtype) if self.dtype in FLOATS else x.to(kind, self.dtype.is_signed)

    def store(self, index: Value, x: Value) -> None:
        x = x.equals(0).equals(0) if self.dtype == torch.bool else x
        stored = from_float32(x, self.dtype) if self.dtype in FLOATS else x.to(stored_type(self.dtype), signed=False)
        self.b.store(self.address + index * self.stride, stored)


class Nest(NamedTuple):
    """What a kernel's body has for one row."""

    b: Builder
    rows: list[Row]
    length: Value
    number: Value  # of the row, in the innermost of the outer dimensions
    array: Value
    lanes: int

    def extra(self, at: int, kind: Type = I64) -> Value:
        return self.b.load(kind, self.array + 8 * (len(HEADER) + PER_TENSOR * len(self.rows) + at))

    def give_up(self, condition: Value) -> None:
        with self.b.when(condition, rarely=True):
            self.b.store(self.array + 8 * HEADER.index("status"), 1)

    def each(self, body: Callable[[Value, int], None]) -> None:
        """`body(index, lanes)` on whole vectors, and then on what is left."""
        for lanes, first, stop in self._spans():
            with self.b.when(first < stop), self.b.loop(first, stop, lanes) as index:
                body(index, lanes)

    def reduce(self, start: float, join: Callable[[Value, Value], Value], term: Callable[[Value, int], Value]) -> Value:
        """As a vector of one lane."""
        total = self.b.constant(vector(F32, 1), start)
        for lanes, first, stop in self._spans():
            partial = [self.b.constant(vector(F32, lanes), start)]
            with self.b.when(first < stop, partial), self.b.loop(first, stop, lanes, partial) as index:
                partial[0] = join(partial[0], term(index, lanes))
            total = join(total, across(partial[0], join))
        return total

    def _spans(self) -> list[tuple[int, Value, Value]]:
        whole = self.length & -self.lanes
        return [(self.lanes, self.b.index(0), whole), (1, whole, self.length)][: 1 + (self.lanes > 1)]


def across(x: Value, join: Callable[[Value, Value], Value]) -> Value:
    while x.count > 1:
        x = join(x.pick(range(x.count // 2)), x.pick(range(x.count // 2, x.count)))
    return x


def spread(x: Value, lanes: int) -> Value:
    return x.pick([0] * lanes)


@contextmanager
def each_row(b: Builder, name: str, operands: Sequence[Operand], lanes: int = LANES) -> Iterator[Nest]:
    def field(array: Value, name: str) -> Value:
        return b.load(I64, array + 8 * HEADER.index(name))

    first, last, array = b.function(worker := f"{name}_worker", 3)
    *sizes, length = (field(array, name) for name in HEADER[-OUTER:])
    words = [b.load(I64, array + 8 * (len(HEADER) + at)) for at in range(PER_TENSOR * len(operands))]
    with b.loop(first, last) as row:
        position, rows = [row], []
        for size in reversed(sizes):
            position[:1] = position[0] // size, position[0] % size
        for at, operand in enumerate(operands):
            address, *strides, along = words[at * PER_TENSOR :][:PER_TENSOR]
            rows.append(Row(operand, sum((x * y for x, y in zip(position, strides, strict=True)), address), along))
        yield Nest(b, rows, length, position[-1], array, 1 if any(x.along == "strided" for x in operands) else lanes)
    b.finish()

    (array,) = b.function(name, 1)
    count, grain = field(array, "rows"), field(array, "grain")
    is_small = (count <= grain) | (field(array, "one_thread") > 0)
    with b.when(is_small):
        b.call(worker, I64, 0, count, array)
    with b.when(is_small.equals(0)):
        b.call("torch_parallel_for", I32, 0, count, grain, b.address_of(worker), array)
    b.finish(field(array, "status"))
