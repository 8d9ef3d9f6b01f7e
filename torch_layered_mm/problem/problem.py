"""`Problem`: the sizes of a product and where each of its tensors keeps each value."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ..call.activations import sums_per_output
from ..call.call import OPERAND_TENSORS, SIDES, SLOTS, TERMS
from ..call.checks import MAX_EXTENT as MAX_EXTENT
from ..call.checks import check_extents
from ..quant.dtypes import dtype_name
from ..quant.formats import Format
from ..quant.scales import SCALE_KINDS, ScaleKind

ALIGNMENT = 16


class Axis(NamedTuple):
    """Logical position `i` is stored at `i // covers * stride`, and `covers` is 0 if one entry serves the whole axis.

    This one rule serves plain data (1), packing (`num_quants`), scale groups and broadcasting.
    """

    covers: int
    stride: int


WHOLE = Axis(0, 0)


class Layout(NamedTuple):
    dtype: torch.dtype
    axes: tuple[Axis, ...]  # (*batch, rows, columns)
    alignment: int = ALIGNMENT  # of the first element, in bytes

    @staticmethod
    def contiguous(dtype: torch.dtype, shape: tuple[int, ...]) -> "Layout":
        return Layout(dtype, tuple(Axis(1, math.prod(shape[index + 1 :])) for index in range(len(shape))))

    def span(self, shape: tuple[int, ...]) -> int:
        """The largest offset, in elements."""
        return sum(
            (size - 1) // block * stride for size, (block, stride) in zip(shape, self.axes, strict=True) if block
        )


class Virtual(NamedTuple):
    """A caller's own Triton function in place of a tensor."""

    function: Any
    line_size: int


class OperandLayout(NamedTuple):
    """One operand, seen as (*batch, rows, K)."""

    data: Layout
    others: Mapping[str, Layout] = {}  # as in `Operand`
    format: Format | None = None
    packed_axis: int = -1
    virtual: Virtual | None = None

    def layouts(self) -> dict[str, Layout]:
        """The parts that are present."""
        return {"data": self.data, **self.others}

    @property
    def scale(self) -> Layout | None:
        return self.others.get("scale")

    @property
    def zero(self) -> Layout | None:
        return self.others.get("zero")

    @property
    def scale_kind(self) -> ScaleKind | None:
        return SCALE_KINDS[self.scale.dtype] if self.scale else None

    @property
    def num_quants(self) -> int:
        return self.data.axes[self.packed_axis].covers

    @property
    def per_unit(self) -> int:
        """The fewest values that a kernel decodes together. Two planes go by whole words, of eight values at least."""
        high = self.others.get("high_codes")
        return max(high.axes[self.packed_axis].covers, 8) if high else self.num_quants

    @property
    def loaded(self) -> Layout:
        return self.data if self.format is None else self._as_loaded(self.data)

    @property
    def loaded_high(self) -> Layout | None:
        return self._as_loaded(self.others["high_codes"]) if "high_codes" in self.others else None

    def _as_loaded(self, plane: Layout) -> Layout:
        """Words as bytes where possible, which keeps a tile in registers."""
        width, (per_word, step) = plane.dtype.itemsize, plane.axes[self.packed_axis]
        if width > 1 and step != 1:
            return plane
        as_bytes = [Axis(block, stride * width) for block, stride in plane.axes]
        as_bytes[self.packed_axis] = Axis(per_word // width, step)
        return Layout(torch.uint8, tuple(as_bytes), plane.alignment)

    @property
    def label(self) -> str:
        return self.format.name if self.format else dtype_name(self.data.dtype)

    @property
    def bits(self) -> int:
        return self.format.bits if self.format else 8 * self.data.dtype.itemsize

    @property
    def word_bits(self) -> int:
        """Of a value in the data, which may be only the first plane."""
        return self.format.planes["codes"] if self.format else self.bits

    @property
    def group(self) -> int:
        """How many positions of K share a scale; 0 if all do, or if there is no scale."""
        return self.scale.axes[-1].covers if self.scale else 0


class Grouping(NamedTuple):
    """Each batch is an expert, and has only some positions of one axis, which are known when the kernel runs."""

    axis: str  # "m": the rows whose id it is. "k": a range of K, in the gradient of its weight
    ids: torch.dtype = torch.int32


@dataclass(frozen=True)
class Problem:
    batch: tuple[int, ...]
    m: int
    n: int
    k: int
    lhs: OperandLayout
    rhs: OperandLayout
    out: Layout
    sum_dtype: torch.dtype
    epilogue_dtype: torch.dtype
    alpha: Layout | None = None
    bias: Layout | None = None
    residual: Layout | None = None
    activation: str | None = None
    writer: Virtual | None = None
    grouping: Grouping | None = None

    def __post_init__(self) -> None:
        check_extents(self.m, self.n, self.k, self.batches)

    @property
    def batches(self) -> int:
        return math.prod(self.batch)

    @property
    def gathers_rows(self) -> bool:
        return self.grouping is not None and self.grouping.axis == "m"

    @property
    def busy_batches(self) -> int:
        return min(self.batches, self.m) if self.gathers_rows else self.batches

    @property
    def sums_per_output(self) -> int:
        return sums_per_output(self.activation)

    @property
    def kind(self) -> str:
        if self.k == 1:
            return "scalar product" if 1 in (self.m, self.n) else "outer product"
        if self.m == 1:
            return "inner product" if self.n == 1 else "vector-matrix product"
        return "matrix-vector product" if self.n == 1 else "general product"

    @property
    def is_empty(self) -> bool:
        return self.batches * self.m * self.n == 0

    def __str__(self) -> str:
        if self.gathers_rows:
            sizes = f"{self.m} ids among {self.batches} experts, N={self.n} K={self.k}"
            return f"grouped product, {sizes}, to {dtype_name(self.out.dtype)}"
        batch = f", batch {self.batch}" if self.batch else ""
        return f"{self.kind}, M={self.m} N={self.n} K={self.k}{batch}, to {dtype_name(self.out.dtype)}"

    def side(self, name: str) -> OperandLayout:
        return self.lhs if name == "lhs" else self.rhs

    def layouts(self) -> dict[str, Layout]:
        """Every tensor that is present, under the name of its argument."""
        found = {name: getattr(self, name) for name in (*TERMS, "out")}
        for side in SIDES:
            found |= {name: self.side(side).layouts().get(SLOTS[name].part) for name in OPERAND_TENSORS[side]}
        return {name: layout for name, layout in found.items() if layout is not None}

    def with_layouts(self, layouts: Mapping[str, Layout], **fields: Any) -> "Problem":
        for side in SIDES:
            parts = {SLOTS[name].part: layout for name, layout in layouts.items() if owner_of(name) == side}
            parts = self.side(side).layouts() | parts
            fields[side] = self.side(side)._replace(data=parts.pop("data"), others=parts)
        fields |= {name: layout for name, layout in layouts.items() if owner_of(name) == "epilogue"}
        return replace(self, **fields)

    def shape(self, name: str) -> tuple[int, ...]:
        """The logical shape that the named tensor's axes index."""
        if owner_of(name) in SIDES:
            return (*self.batch, self.m if owner_of(name) == "lhs" else self.n, self.k)
        return (*self.batch, self.m, self.n if name in ("alpha", "bias") else self.n // self.sums_per_output)


def owner_of(name: str) -> str:
    return "epilogue" if name == "out" else SLOTS[name].owner
