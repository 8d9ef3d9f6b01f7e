"""`Launch`: one kernel with its arguments, and the binding of tensors' layouts to those arguments."""

import math
from typing import NamedTuple

import torch

from ...problem.lines import line
from ...problem.problem import Layout
from .config import UNIT, AxisConfig, KernelConfig, Sizes, ViewConfig


class Descriptor(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]
    follows_m: bool = False  # its first extent is M


class Pointer(NamedTuple):
    """A tensor argument: which one, and the dtype and alignment in which the kernel sees it."""

    name: str
    dtype: torch.dtype
    alignment: int
    descriptor: Descriptor | None = None


class AnyRows(NamedTuple):
    """How a launch follows M, for a plan that serves a whole class of it."""

    programs: int  # for each block of rows
    most: int = 2**31 - 1  # programs in all
    rows: int | None = None  # in a block, if not the config's
    spare: int = 0  # blocks of rows besides those


class Launch(NamedTuple):
    entry: str  # a function of kernels/entries.py
    config: KernelConfig
    pointers: tuple[Pointer | None, ...]
    sizes: Sizes
    strides: tuple[int, ...]
    size_divisors: Sizes  # what the compiler may assume; it is told nothing else about sizes and strides
    stride_divisors: tuple[int, ...]
    offsets: torch.dtype
    grid: tuple[int, int, int]
    warps: int
    stages: int = 1
    max_registers: int | None = None
    any_rows: AnyRows | None = None
    m_strides: tuple[int, ...] = ()  # the slots of the strides that equal M


class Buffer(NamedTuple):
    """Transient memory that a plan's launches share."""

    elements: int
    dtype: torch.dtype
    purpose: str


def offset_dtype(largest_offset: int) -> torch.dtype:
    return torch.int32 if largest_offset < 2**31 else torch.int64


class Binder:
    """Collects the run-time strides of one launch, and what the line sizes promise about them."""

    def __init__(self, batch: tuple[int, ...], offsets: torch.dtype, lists_rows: bool = False) -> None:
        self.offsets, self.lists_rows = offsets, lists_rows
        self.strides = list(batch) or [1]  # never empty, for the sake of Triton's launchers
        self.stride_divisors = [1] * len(self.strides)
        self.size_divisors = dict.fromkeys(Sizes._fields, 1)
        self.pointers: dict[str, Pointer] = {}
        self.m_strides: list[int] = []

    def view(self, name: str, layout: Layout, shape: tuple[int, ...], sizes: str, packed: bool = False) -> ViewConfig:
        """Binds a tensor whose last two axes run along the two `sizes`, such as "mk"."""
        axis, size = line(layout, shape)
        is_grouped = axis is not None and layout.axes[axis].covers > 1 and not packed
        if is_grouped or (axis == -2 and sizes[0] == "m" and not packed):
            size = 1  # wide loads of these small tensors aren't worth a kernel for each parity of M
        if axis is not None and not is_grouped:
            self.divides(sizes[axis], size * layout.axes[axis].covers)
        self.pointers[name] = Pointer(name, layout.dtype, size * layout.dtype.itemsize)

        configs = []
        for index, (block, stride) in enumerate(layout.axes, -len(shape)):
            if block == 0 or index == axis:
                configs.append(AxisConfig(block, UNIT))
            else:
                if index == -1 and axis == -2 and sizes == "mk" and not packed and shape[index] > block:
                    self.m_strides.append(len(self.strides))  # of scales that are contiguous along M
                configs.append(AxisConfig(block, len(self.strides)))
                self.strides.append(stride if shape[index] > block else 0)  # an unused stride may be any size
                self.stride_divisors.append(size)
        *batch, row, col = configs
        row = row._replace(gathered=self.lists_rows and sizes[0] == "m")
        return ViewConfig(tuple(batch), row, col, self.offsets, packed)

    def divides(self, size: str, divisor: int) -> None:
        self.size_divisors[size] = math.lcm(self.size_divisors[size], divisor)

    def launch(
        self,
        entry: str,
        config: KernelConfig,
        names: tuple[str, ...],
        sizes: Sizes,
        grid: tuple[int, int, int],
        warps: int,
    ) -> Launch:
        pointers = tuple(self.pointers.get(name) for name in names)
        divisors = Sizes(**self.size_divisors), tuple(self.stride_divisors)
        launch = Launch(entry, config, pointers, sizes, tuple(self.strides), *divisors, self.offsets, grid, warps)
        return launch._replace(m_strides=tuple(self.m_strides))
