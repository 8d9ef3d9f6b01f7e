"""Windows of a tensor, for working through a large one a slab at a time."""

import itertools
from collections.abc import Iterator, Sequence

# Values in a slab: enough to hide the cost of calling an operation, and few enough to stay in a CPU's cache.
SLAB = 2**19

Window = tuple[slice, ...]


def whole(shape: Sequence[int]) -> Window:
    return tuple(slice(0, size) for size in shape)


def spans(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, max(step, 1))]


def windows(shape: Sequence[int], limit: int, units: Sequence[int] | None = None) -> Iterator[Window]:
    """Covers a shape with windows of about `limit` elements, which are cut only at multiples of `units`."""
    steps = [max(min(unit, size), 1) for unit, size in zip(units or [1] * len(shape), shape, strict=True)]
    for step in steps:
        limit //= step
    for dim in reversed(range(len(shape))):
        count = max(min(limit, -(-shape[dim] // steps[dim])), 1)
        steps[dim] *= count
        limit //= count
    return itertools.product(*map(spans, shape, steps))


def broadcast(window: Window, shape: Sequence[int]) -> Window:
    """The part of a tensor that broadcasts to a window."""
    return tuple(slice(0, 1) if size == 1 else span for span, size in zip(window, shape, strict=True))
