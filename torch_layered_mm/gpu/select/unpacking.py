"""When a quantized operand is first unpacked into a transient dense copy, and how that copy lies."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ...call.algorithms import Algorithm
from ...call.call import SIDES
from ...call.strategy import Strategy
from ...integers import cdiv
from ...problem.lines import line
from ...problem.problem import ALIGNMENT, WHOLE, Layout, OperandLayout, Problem
from ...quant.dtypes import HALVES
from ..target.compiler_faults import overlaps_decoding
from ..target.device import Device

MAX_UNPACKED_BYTES = 2**30


class DenseCopy(NamedTuple):
    side: str
    source: Problem  # which has the operand still quantized
    shape: tuple[int, ...]  # with 1 along the batch dimensions that the operand doesn't vary over
    layout: Layout
    elements: int

    @property
    def buffer(self) -> str:
        return f"{self.side}_unpacked"


def dense_copies(problem: Problem, dtype: torch.dtype) -> tuple[DenseCopy, ...]:
    return tuple(_dense_copy(problem, side, dtype) for side in SIDES if problem.side(side).format)


def with_copies(problem: Problem, copies: Sequence[DenseCopy]) -> Problem:
    sides: dict[str, Any] = {copy.side: OperandLayout(copy.layout) for copy in copies}
    return replace(problem, **sides)


def unpack_rows(device: Device) -> int:
    """The most rows without a copy. Decoding that overlaps the multiply pays for twice as many."""
    return device.capabilities.unpack_rows * (2 if overlaps_decoding(device) else 1)


def is_worth_unpacking(
    m: int, problem: Problem, device: Device, algorithm: Algorithm, register: torch.dtype, forced: Strategy
) -> bool:
    """`register` is the dtype in which the tile would take the operands as they are."""
    if problem.grouping:  # most experts may have no rows
        return False
    if algorithm.reader.is_specialized and register.itemsize > 1:
        return True
    # Options that shape the unpacking loop show that the caller wants that loop.
    return min(m, problem.n) > unpack_rows(device) and register in HALVES and not (forced.block or forced.x_scaling)


def _dense_copy(problem: Problem, name: str, dtype: torch.dtype) -> DenseCopy:
    side = problem.side(name)
    parts = side.layouts().values()
    *batch, rows, k = problem.shape(name)
    batch = [size if any(part.axes[axis].covers for part in parts) else 1 for axis, size in enumerate(batch)]
    shape = (*batch, rows, k)
    along_rows = line(side.data, shape).axis == -2
    # The copy keeps the contiguous axis of the codes, padded so that a descriptor can read it.
    inner, outer = (rows, k) if along_rows else (k, rows)
    pitch = cdiv(inner, ALIGNMENT) * ALIGNMENT
    *batch_axes, outer_axis, inner_axis = Layout.contiguous(dtype, (*batch, outer, pitch)).axes
    batch_axes = [axis if size > 1 else WHOLE for axis, size in zip(batch_axes, batch, strict=True)]
    copy = Layout(dtype, (*batch_axes, inner_axis, outer_axis) if along_rows else (*batch_axes, outer_axis, inner_axis))
    return DenseCopy(name, problem, shape, copy, math.prod(batch) * outer * pitch)
