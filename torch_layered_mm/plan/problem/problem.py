"""`Problem`: the sizes of a product and where each of its tensors keeps each value."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...call.call import Call, CheckedCall, Operand
from ...errors import InvalidInputError
from ...quant.dtypes import dtype_name
from ...quant.formats import Format

MAX_EXTENT = 2**31 - 2**21  # indices are 32-bit, and the last K slice may reach 2**20 past the end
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
    scale: Layout | None = None
    zero: Layout | None = None
    format: Format | None = None
    packed_axis: int = -1
    virtual: Virtual | None = None

    @property
    def num_quants(self) -> int:
        return self.data.axes[self.packed_axis].covers

    @property
    def loaded(self) -> Layout:
        """The data as the kernel loads it: words as bytes where possible, which keeps the tile in registers."""
        width, axes = self.data.dtype.itemsize, self.data.axes
        if self.format is None or (width > 1 and axes[self.packed_axis].stride != 1):
            return self.data
        as_bytes = [Axis(block, stride * width) for block, stride in axes]
        as_bytes[self.packed_axis] = Axis(self.num_quants // width, axes[self.packed_axis].stride)
        return Layout(torch.uint8, tuple(as_bytes), self.data.alignment)

    @property
    def label(self) -> str:
        return self.format.name if self.format else dtype_name(self.data.dtype)

    @property
    def bits(self) -> int:
        return self.data.dtype.itemsize * 8 // self.num_quants

    @property
    def group(self) -> int:
        """How many positions of K share a scale; 0 if all do, or if there is no scale."""
        return self.scale.axes[-1].covers if self.scale else 0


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

    def __post_init__(self) -> None:
        for name, size in (("M", self.m), ("N", self.n), ("K", self.k), ("the number of batches", self.batches)):
            if size > MAX_EXTENT:
                raise InvalidInputError(f"lhs and rhs: {name} is {size}; the kernels expect at most {MAX_EXTENT}")

    @property
    def batches(self) -> int:
        return math.prod(self.batch)

    @property
    def out_n(self) -> int:
        return self.n // 2 if self.activation == "swiglu" else self.n

    @property
    def kind(self) -> str:
        if self.k == 1:
            return "scalar product" if 1 in (self.m, self.n) else "outer product"
        if self.m == 1:
            return "inner product" if self.n == 1 else "vector-matrix product"
        return "matrix-vector product" if self.n == 1 else "general product"

    def __str__(self) -> str:
        batch = f", batch {self.batch}" if self.batch else ""
        return f"{self.kind}, M={self.m} N={self.n} K={self.k}{batch}, to {dtype_name(self.out.dtype)}"

    def side(self, name: str) -> OperandLayout:
        return self.lhs if name == "lhs" else self.rhs

    def layouts(self) -> dict[str, Layout]:
        """Every tensor that is present, under the name of its argument."""
        found = {"alpha": self.alpha, "bias": self.bias, "residual": self.residual, "out": self.out}
        for name, side in (("lhs", self.lhs), ("rhs", self.rhs)):
            found |= {name: side.data, f"{name}_scale": side.scale, f"{name}_zero": side.zero}
        return {name: layout for name, layout in found.items() if layout is not None}

    def shape(self, name: str) -> tuple[int, ...]:
        """The logical shape that the named tensor's axes index."""
        if name.startswith(("lhs", "rhs")):
            return (*self.batch, self.m if name.startswith("lhs") else self.n, self.k)
        return (*self.batch, self.m, self.n if name in ("alpha", "bias") else self.out_n)


def describe(call: Call, signature: CheckedCall, out: Tensor | None = None) -> Problem:
    """The problem of a checked call. The output is contiguous unless `out` is given."""
    batch, m, n, k = signature.batch, signature.m, signature.n, signature.k
    out_shape = (*batch, m, n // 2 if call.activation == "swiglu" else n)

    def term(tensor: Tensor | None, shape: tuple[int, ...]) -> Layout | None:
        if tensor is None:
            return None
        # Put back the axes that a 1-D operand dropped.
        if call.rhs.dim() == 1 and tensor.dim() > 0:
            tensor = tensor.unsqueeze(-1)
        if call.lhs.dim() == 1 and tensor.dim() > 1:
            tensor = tensor.unsqueeze(-2)
        return _layout(tensor, shape)

    problem = Problem(
        batch, m, n, k,
        lhs=_side(call.rows_by_k("lhs"), (*batch, m, k)),
        rhs=_side(call.rows_by_k("rhs"), (*batch, n, k)),
        out=_unbroadcast(term(out, out_shape) or Layout.contiguous(signature.out_dtype, out_shape)),
        sum_dtype=signature.sum_dtype,
        epilogue_dtype=signature.epilogue_dtype,
        alpha=term(call.alpha, (*batch, m, n)),
        bias=term(call.bias, (*batch, m, n)),
        residual=term(call.residual, out_shape),
        activation=call.activation,
    )  # fmt: skip
    return _merge_batches(problem)


def _layout(tensor: Tensor, shape: tuple[int, ...], blocks: tuple[int, ...] | None = None) -> Layout:
    axes = [WHOLE] * (len(shape) - tensor.dim())
    for index in range(-tensor.dim(), 0):
        size, stride, block = tensor.shape[index], tensor.stride(index), blocks[index] if blocks else 1
        # One row stays an ordinary axis, so that M = 1 shares its kernel with M = 2.
        is_one_row = index == -2 and shape[index] == 1 and block == 1
        is_whole = (size == 1 and not is_one_row) or (size > 1 and stride == 0)
        axes.append(WHOLE if is_whole else Axis(block, stride if size > 1 else 0))
    # Meta and fake tensors have no address, and are taken as aligned.
    has_address = tensor.untyped_storage().device.type != "meta"
    return Layout(tensor.dtype, tuple(axes), math.gcd(tensor.data_ptr() if has_address else 0, ALIGNMENT))


def dense_layout(tensor: Tensor, shape: tuple[int, ...]) -> Layout:
    return _unbroadcast(_layout(tensor, shape))


def _unbroadcast(layout: Layout) -> Layout:
    """Data is read and written in whole tiles, even along a stride of 0."""
    return layout._replace(axes=(*layout.axes[:-2], *(Axis(1, axis.stride) for axis in layout.axes[-2:])))


def _side(operand: Operand, shape: tuple[int, ...]) -> OperandLayout:
    data, scale, zero, scheme = operand
    packed_axis = -2 if scheme and scheme.mn else -1
    layout = dense_layout(data, shape)
    if scheme is None or scale is None:
        return OperandLayout(layout)
    axes = list(layout.axes)
    axes[packed_axis] = Axis(scheme.num_quants(data.dtype), axes[packed_axis].stride)
    blocks = scheme.blocks(data.dim())
    return OperandLayout(
        layout._replace(axes=tuple(axes)),
        _layout(scale, shape, blocks),
        None if zero is None else _layout(zero, shape, blocks),
        scheme.format,
        packed_axis,
    )


def _merge_batches(problem: Problem) -> Problem:
    """Merges neighbouring batch dimensions, and the last of them into M, wherever every tensor allows it.

    A (B, 1, K) input to a linear layer thus reads the weight once, not B times.
    """
    layouts = problem.layouts()
    sizes = [*problem.batch, problem.m]
    # The rhs is the same for every row of the lhs.
    axes = {
        name: [*layout.axes[:-2], WHOLE if name.startswith("rhs") else layout.axes[-2]]
        for name, layout in layouts.items()
    }
    for outer in reversed(range(len(problem.batch))):
        pair = sizes[outer], sizes[outer + 1]
        merged = {name: _merge(row[outer], row[outer + 1], *pair) for name, row in axes.items()}
        changes_rhs = any(axis != WHOLE for name, axis in merged.items() if name.startswith("rhs"))
        is_last = outer == len(sizes) - 2
        if None in merged.values() or (is_last and changes_rhs) or math.prod(pair) > MAX_EXTENT:
            continue
        sizes[outer : outer + 2] = [math.prod(pair)]
        for name, row in axes.items():
            row[outer : outer + 2] = [merged[name] or WHOLE]

    def rebuilt(name: str) -> Any:
        if name not in layouts:
            return None
        *batch, rows = axes[name]
        if name.startswith("rhs"):
            rows = layouts[name].axes[-2]
        elif name in ("lhs", "out") and rows == WHOLE:
            rows = Axis(1, 0)
        return layouts[name]._replace(axes=(*batch, rows, layouts[name].axes[-1]))

    sides: dict[str, Any] = {
        name: problem.side(name)._replace(
            data=rebuilt(name), scale=rebuilt(f"{name}_scale"), zero=rebuilt(f"{name}_zero")
        )
        for name in ("lhs", "rhs")
    }
    terms = {name: rebuilt(name) for name in ("alpha", "bias", "residual", "out")}
    return replace(problem, batch=tuple(sizes[:-1]), m=sizes[-1], **sides, **terms)


def _merge(outer: Axis, inner: Axis, outer_size: int, inner_size: int) -> Axis | None:
    if outer_size == 1:
        return inner
    if inner_size == 1:
        return outer
    if outer == inner == WHOLE or (outer.covers == inner.covers == 1 and outer.stride == inner.stride * inner_size):
        return inner
    return None
