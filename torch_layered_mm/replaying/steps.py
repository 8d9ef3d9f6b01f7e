"""A recorded call as plain data: operators on places in numbered storages."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Place(NamedTuple):
    """A tensor, as a part of a storage."""

    storage: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def expanded(self, shape: tuple[int, ...]) -> "Place":
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self._replace(shape=shape, strides=(*[0] * (len(shape) - len(strides)), *strides))

    def resized(self, dim: int, size: int, start: int = 0) -> "Place":
        shape = (*self.shape[:dim], size, *self.shape[dim:][1:])
        return self._replace(shape=shape, offset=self.offset + start * self.strides[dim])

    def tensor(self, storage: torch.UntypedStorage, shift: int = 0) -> Tensor:
        """In a storage that holds it `shift` bytes further on."""
        offset = self.offset + shift // self.dtype.itemsize
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, offset, self.shape, self.strides)


class Step(NamedTuple):
    operator: Any
    args: Any  # with places for tensors
    kwargs: dict[str, Any]
    results: tuple[Any, ...]  # a place for each that has a new storage, and None for the others
    writes: tuple[Place, ...] = ()
    expected: Any = None  # a value that Python read, and that a replay must find again

    @property
    def places(self) -> Iterator[Place]:
        """Those that it is given."""
        return places_in((*self.args, *self.kwargs.values()))

    @property
    def is_pure(self) -> bool:
        """Whether it only makes its results, and the same ones each time."""
        return any(self.results) and not self.writes and not self.is_random

    @property
    def is_random(self) -> bool:
        has_no_dropout = "flash_attention" in self.operator.__name__ and not any(self.args[3:4])
        return torch.Tag.nondeterministic_seeded in self.operator.tags and not has_no_dropout


@dataclass
class Recording:
    steps: list[Step] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)  # of each storage, in bytes
    inputs: list[Place] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    held: dict[int, torch.UntypedStorage] = field(default_factory=dict)  # what outlives a call, such as the weights
    constants: set[int] = field(default_factory=set)  # those of them that were computed from no tensor


def mapped(x: Any, function: Callable[[Any], Any]) -> Any:
    """Of each item of nested lists and tuples, which all become tuples."""
    return tuple([mapped(item, function) for item in x]) if type(x) in (list, tuple) else function(x)


def places_in(items: Any) -> Iterator[Place]:
    for x in items:
        if type(x) is Place:
            yield x
        elif type(x) is tuple:
            yield from places_in(x)
