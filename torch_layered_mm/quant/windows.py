"""Windows of a tensor, for working through a large one a slab at a time, and the scale blocks inside a window."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

# Values in a slab: enough to hide the cost of calling an operation, and few enough to stay in a CPU's cache.
SLAB = 2**20

Window = tuple[slice, ...]


def slab_size(device: torch.device) -> int:
    """A GPU needs far more work than a CPU to hide a launch."""
    return SLAB if device.type == "cpu" else 16 * SLAB


def whole(shape: Sequence[int]) -> Window:
    return tuple(slice(0, size) for size in shape)


def spans(size: int, step: int, block: int = 1) -> list[slice]:
    """Cuts an axis into spans of at most `step`. Each is whole blocks, or lies inside one block."""
    if block > step:
        starts = [at for first in range(0, size, block) for at in range(first, min(first + block, size), step)]
    else:
        starts = list(range(0, size - size % block, step - step % block))
        starts += [size - size % block] if size % block else []
    return [slice(start, stop) for start, stop in itertools.pairwise([*starts, size])]


def windows(shape: Sequence[int], limit: int, blocks: Sequence[int] | None = None) -> Iterator[Window]:
    """Covers a shape with windows of at most `limit` elements, which respect `blocks` as `spans` does."""
    cuts: list[list[slice]] = []
    for size, block in zip(reversed(shape), reversed(blocks or [1] * len(shape)), strict=True):
        step = max(min(limit, size), 1)
        cuts.insert(0, spans(size, step, block or 1))
        limit //= step
    return itertools.product(*cuts)


def traced_windows(shape: Sequence[int], blocks: Sequence[int]) -> Iterator[Window]:
    """As few as `blocks` allow. A compiler tiles them itself, and a cut would fix a size that may vary."""
    axes = zip(shape, blocks, strict=True)
    return itertools.product(*(spans(size, max(size, x), x) if x > 1 else [slice(0, size)] for size, x in axes))


def broadcast(window: Window, shape: Sequence[int]) -> Window:
    """The part of a tensor that broadcasts to a window."""
    return tuple(slice(0, 1) if size == 1 else span for span, size in zip(window, shape, strict=True))


class Runs:
    """A window cut into runs that share a scale, so that scales broadcast and are not repeated for each value."""

    def __init__(self, window: Window, blocks: Sequence[int]) -> None:
        self._axes = list(zip(window, blocks, strict=True))
        self._lengths = {
            dim: math.gcd(block, span.start, span.stop)
            for dim, (span, block) in reversed(list(enumerate(self._axes)))
            if block > 1 and span.start // block != (span.stop - 1) // block
        }

    def split(self, values: Tensor) -> Tensor:
        """A view of the window's values with one more dimension for each axis that has several runs."""
        for dim, length in self._lengths.items():
            values = values.unflatten(dim, (-1, length))
        return values

    def select(self, part: Tensor) -> Tensor:
        """What broadcasts to the split values, from a tensor with an element for each block.

        It is a view if the window came from `windows` with the same blocks.
        """
        for dim, (span, block) in enumerate(self._axes):
            if part.shape[dim] == 1:
                continue
            length = self._lengths.get(dim, block)
            if length == block:
                first = span.start // block
                part = part.narrow(dim, first, (span.stop - 1) // block + 1 - first)
            else:
                part = part.index_select(dim, torch.arange(span.start, span.stop, length, device=part.device) // block)
        for dim in self._lengths:
            part = part.unsqueeze(dim + 1)
        return part


def reduce_to(shape: Sequence[int], values: Tensor, reduction: Callable[..., Tensor]) -> Tensor:
    """Reduces the dimensions along which `shape` would broadcast to `values`."""
    dims = [dim for dim, size in enumerate(shape) if size != values.shape[dim]]
    return reduction(values, dims, keepdim=True) if dims else values
