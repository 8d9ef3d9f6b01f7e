"""A kernel with its array, in which places stand for addresses."""

import ctypes
import enum
import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..cpu.compiler import Function, load
from ..cpu.processor import host
from .kernels.nest import OUTER, Operand
from .steps import Place

THREAD_WORK = 2**15  # the least that is worth a thread, in elements of a cheap operator
_LONG_ROW = 1024


class Setting(enum.Enum):
    """A word that each call fills in."""

    ONE_THREAD, THREADS = range(2)


class Launch(NamedTuple):
    entry: int
    words: Sequence[int | Place | Setting]
    may_give_up: bool = False
    work: int = 0  # of a product that can share its threads with others


def address_of(entry: Any) -> int:
    return ctypes.cast(entry, ctypes.c_void_p).value or 0


@functools.cache
def compiled(generate: Callable[..., Any], *config: Any) -> int:
    return address_of(load([Function(generate, config)], host().instruction_sets[0]))


def float_bits(value: float) -> int:
    return struct.unpack("=i", bytes(ctypes.c_float(value)))[0]


class Draft(NamedTuple):
    """A launch whose kernel isn't compiled yet."""

    function: Function
    words: Sequence[int | Place | Setting]

    def launch(self) -> Launch:
        return Launch(compiled(self.function.generate, *self.function.config), self.words)


def over_rows(*arguments: Any, **options: Any) -> Launch | None:
    draft = draft_over_rows(*arguments, **options)
    return draft and draft.launch()


def draft_over_rows(
    kernel: tuple[Any, ...], places: Sequence[Place], extras: Sequence[int] = (), cost: int = 1, keeps: int = 1
) -> Draft | None:
    """`kernel` is its generator and settings. The places have one shape, whose last `keeps` dimensions stay apart."""
    axes = [(size, [x.strides[dim] for x in places]) for dim, size in enumerate(places[0].shape)]
    free = len(axes) - keeps
    axes = [*_merged(axes[:free], in_any_order=not keeps), *axes[free:]] or [(1, [1] * len(places))]
    if (
        not keeps
        and len(axes) == 1
        and cost * axes[0][0] > THREAD_WORK
        and (length := math.gcd(axes[0][0], _LONG_ROW)) >= 64
    ):
        axes = [(axes[0][0] // length, [length * stride for stride in axes[0][1]]), (length, axes[0][1])]  # for threads
    if len(axes) > OUTER + 1:
        return None
    sizes, strides = zip(*[(1, [0] * len(places))] * (OUTER + 1 - len(axes)), *axes, strict=True)
    words: list[Any] = [Setting.ONE_THREAD, 1 + THREAD_WORK // (cost * sizes[-1]), 0, math.prod(sizes[:-1]), *sizes[1:]]
    operands = []
    for place, own in zip(places, zip(*strides, strict=True), strict=True):
        words += place, *(stride * place.dtype.itemsize for stride in own)
        operands.append(Operand(place.dtype, {0: "repeated", 1: "contiguous"}.get(own[-1], "strided")))
    return Draft(Function(kernel[0], (*kernel[1:], tuple(operands))), [*words, *extras])


def _merged(axes: list[tuple[int, list[int]]], in_any_order: bool) -> list[tuple[int, list[int]]]:
    merged: list[tuple[int, list[int]]] = []
    for size, strides in sorted(axes, key=lambda axis: -axis[1][0]) if in_any_order else axes:
        if merged and merged[-1][1] == [size * stride for stride in strides]:
            merged[-1] = merged[-1][0] * size, strides
        elif size > 1:
            merged.append((size, strides))
    return merged
