"""A kernel's arguments, and views that hide a tensor's dtype, strides, blocks and edges from the layers."""

from collections.abc import Callable, Sequence

from ..config import ADDRESSES, CALL_FIELDS, PLAN_FIELDS, ViewConfig
from .builder import I64, Builder, Value, ValueLike, vector
from .numbers import stored_type, to_float32

# What the batch layer hands to the others: one matrix of each tensor, a block of its output, and scratch memory.
TASK_FIELDS = (*ADDRESSES, "first_row", "rows", "first_column", "columns", "packed_lhs", "totals", "stage", "order")


class Struct:
    """Named int64 fields in memory."""

    def __init__(self, address: Value, fields: Sequence[str]) -> None:
        self.address, self.fields = address, fields
        self.size = 8 * len(fields)

    def place(self, name: str) -> Value:
        return self.address + 8 * self.fields.index(name)

    def __getitem__(self, name: str) -> Value:
        return self.address.b.load(I64, self.place(name))

    def __setitem__(self, name: str, value: ValueLike) -> None:
        self.address.b.store(self.place(name), value)


def call_at(address: Value) -> Struct:
    return Struct(address, CALL_FIELDS + PLAN_FIELDS)


def begin_task(b: Builder, name: str) -> tuple[Struct, Struct]:
    """Starts a function that the batch layer calls, and gives the call's arguments and the task."""
    call, task = b.function(name, 2)
    return call_at(call), Struct(task, TASK_FIELDS)


def row_at(task: Struct, index: Value, gathered: bool) -> Value:
    """The row of the lhs and of the output that a task has at this index."""
    place = task["first_row"] + index
    return index.b.load(I64, task["order"] + 8 * place) if gathered else place


class View:
    """A matrix that is read in vectors along one `axis`, whose length is `size`."""

    def __init__(self, config: ViewConfig, call: Struct, task: Struct, axis: int, size: Value) -> None:
        self.b, self.config, self.axis, self.size = size.b, config, axis, size
        self.base, self.strides = task[config.name], [call[f"{config.name}_stride{i}"] for i in (0, 1)]
        self.element = stored_type(config.dtype)
        self.is_contiguous = config.contiguous[axis]
        if self.is_contiguous:
            self.strides[axis] = self.b.index(config.dtype.itemsize)

    def address(self, *position: Value) -> Value:
        axes = zip(position, self.config.blocks, self.strides, strict=True)
        return sum((index // block * stride for index, block, stride in axes if block), self.base)

    def scalar(self, *position: Value) -> Value:
        return to_float32(self.b.load(self.element, self.address(*position)), self.config.dtype)

    def load(self, *position: Value, count: int, is_inside: bool = False) -> Value:
        """As float32, from a multiple of `count` on. Past the end, the last value repeats."""
        return self.load_as(lambda stored: to_float32(stored, self.config.dtype), position, count, is_inside)

    def load_as(
        self, convert: Callable[[Value], Value], position: Sequence[Value], count: int, is_inside: bool
    ) -> Value:
        def one(index: Value) -> Value:
            return convert(self.b.load(self.element, self.address(*self._moved(position, index))))

        b, block, first = self.b, self.config.blocks[self.axis], position[self.axis]
        if block % count == 0:
            return one(first).splat(count)
        if block > 1 and count % block == 0 and block >= 8:
            return b.concatenate([one(first + at).splat(block) for at in range(0, count, block)])
        if block > 1 or not self.is_contiguous:
            source = [self._gather(position, count)]
        else:
            source = [self.address(*position)]
            if not is_inside:
                with b.when(first + count > self.size, source, rarely=True):
                    source[0] = self._gather(position, count)
        return convert(b.load(vector(self.element, count), source[0]))

    def store(self, *position: Value, values: Value) -> None:
        """Values of the stored type, into a contiguous matrix, up to its edge."""
        b, size = self.b, self.config.dtype.itemsize
        target, left, edge = self.address(*position), self.size - position[self.axis], b.stack(values.count * size)
        is_cut = left < values.count
        b.store(b.select(is_cut, edge, target), values)
        with b.when(is_cut, rarely=True):
            b.call("memcpy", I64, target, edge, left * size)

    def _gather(self, position: Sequence[Value], count: int) -> Value:
        """Copies the values side by side, and gives their address."""
        b, size = self.b, self.config.dtype.itemsize
        copy = b.stack(count * size)
        with b.loop(0, count) as lane:
            moved = self._moved(position, position[self.axis] + lane)
            b.store(copy + lane * size, b.load(self.element, self.address(*moved)))
        return copy

    def _moved(self, position: Sequence[Value], index: Value) -> list[Value]:
        return [self.b.minimum(index, self.size - 1) if axis == self.axis else at for axis, at in enumerate(position)]
