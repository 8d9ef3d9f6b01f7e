"""From a checked call to its `Problem`."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..call.activations import sums_per_output
from ..call.call import Call, CheckedCall, ids_per_row
from ..quant.dtypes import wide
from ..quant.operand import Operand
from ..quant.part_table import WORD_PARTS
from .problem import ALIGNMENT, MAX_EXTENT, WHOLE, Axis, Grouping, Layout, OperandLayout, Problem, owner_of


def describe(call: Call, checked: CheckedCall) -> Problem:
    """The problem of a checked call. A grouped one's layouts hold for any number of ids."""
    (batch, m, n, k), ids = checked[:4], call.ids
    width = n // sums_per_output(call.epilogue.activation)

    def term(name: str) -> Layout | None:
        if (tensor := call.tensor(name)) is None:
            return None
        # Put back the axes that a 1-D operand dropped, and the rows that an expert's terms lack.
        if call.rhs.data.dim() == 1 and tensor.dim() > 0:
            tensor = tensor.unsqueeze(-1)
        if tensor.dim() > 0 if ids is not None else call.lhs.data.dim() == 1 and tensor.dim() > 1:
            tensor = tensor.unsqueeze(-2)
        return _layout(tensor, (*batch, m if ids is None else 2, width if name == "residual" else n))

    if ids is None:
        lhs, out = (
            _side(call.rows_by_k("lhs"), (*batch, m, k)),
            Layout.contiguous(checked.out_dtype, (*batch, m, width)),
        )
    else:
        lhs, out = _gathered(call.lhs, ids), Layout(checked.out_dtype, (WHOLE, Axis(1, width), Axis(1, 1)))
    problem = Problem(
        batch, m, n, k, lhs, _side(call.rows_by_k("rhs"), (*batch, n, k)), out, checked.sum_dtype,
        checked.epilogue_dtype, term("alpha"), term("bias"), term("residual"), call.epilogue.activation,
    )  # fmt: skip
    return _merge_batches(problem) if ids is None else replace(problem, grouping=Grouping("m", ids.dtype))


def _gathered(lhs: Operand, ids: Tensor) -> OperandLayout:
    """As `Operand.with_own_rows` lays it out."""
    data, scheme, share = lhs.data, lhs.scheme, ids_per_row(lhs.data, ids)

    def layout(name: str, part: Tensor) -> Layout:
        width, covers = part.shape[-1] if part.dim() else 1, scheme.covers(name, data.dtype, 2)[-1] if scheme else 1
        along_k = Axis(covers, 1) if name in WORD_PARTS or width > 1 else WHOLE
        return Layout(part.dtype, (WHOLE, Axis(share or 1, width if share else 0), along_k))

    others = {name: layout(name, part) for name, part in lhs.others.items()}
    return OperandLayout(layout("codes", data), others, scheme.format if scheme else None)


def outer_sums(lhs: Tensor, rhs: Tensor, experts: int, out_dtype: torch.dtype) -> Problem:
    """lhs.T @ rhs over each expert's range of their rows. An operand's batch is the first row of that range."""
    (k, m), n, dtype = lhs.shape, rhs.shape[1], wide(lhs.dtype)
    left, right = (
        OperandLayout(Layout(x.dtype, (Axis(1, x.stride(0)), Axis(1, 1), Axis(1, x.stride(0))))) for x in (lhs, rhs)
    )
    out = Layout.contiguous(out_dtype, (experts, m, n))
    return Problem((experts,), m, n, k, left, right, out, dtype, dtype, grouping=Grouping("k"))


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
    """Data is read in whole tiles, even along a stride of 0."""
    layout = _layout(tensor, shape)
    return layout._replace(axes=(*layout.axes[:-2], *(Axis(1, axis.stride) for axis in layout.axes[-2:])))


def _side(operand: Operand, shape: tuple[int, ...]) -> OperandLayout:
    data, scheme = operand.data, operand.scheme
    if scheme is None:
        return OperandLayout(dense_layout(data, shape))

    def layout(name: str, part: Tensor) -> Layout:
        covers = scheme.covers(name, data.dtype, data.dim())
        if name not in WORD_PARTS:
            return _layout(part, shape, covers)
        *batch, rows, columns = (found := dense_layout(part, shape)).axes
        return found._replace(axes=(*batch, Axis(covers[-2], rows.stride), Axis(covers[-1], columns.stride)))

    others = {name: layout(name, part) for name, part in operand.others.items()}
    return OperandLayout(layout("codes", data), others, scheme.format, scheme.packed_dim)


def _merge_batches(problem: Problem) -> Problem:
    """Merges neighbouring batch dimensions, and the last of them into M, wherever every tensor allows it.

    A (B, 1, K) input to a linear layer thus reads the weight once, not B times.
    """
    layouts = problem.layouts()
    sizes = [*problem.batch, problem.m]
    # The rhs is the same for every row of the lhs.
    axes = {
        name: [*layout.axes[:-2], WHOLE if owner_of(name) == "rhs" else layout.axes[-2]]
        for name, layout in layouts.items()
    }
    for outer in reversed(range(len(problem.batch))):
        pair = sizes[outer], sizes[outer + 1]
        merged = {name: _merge(row[outer], row[outer + 1], *pair) for name, row in axes.items()}
        changes_rhs = any(axis != WHOLE for name, axis in merged.items() if owner_of(name) == "rhs")
        is_last = outer == len(sizes) - 2
        if None in merged.values() or (is_last and changes_rhs) or math.prod(pair) > MAX_EXTENT:
            continue
        sizes[outer : outer + 2] = [math.prod(pair)]
        for name, row in axes.items():
            row[outer : outer + 2] = [merged[name] or WHOLE]

    def rebuilt(name: str) -> Layout:
        *batch, rows = axes[name]
        if owner_of(name) == "rhs":
            rows = layouts[name].axes[-2]
        elif name in ("lhs", "out") and rows == WHOLE:
            rows = Axis(1, 0)
        return layouts[name]._replace(axes=(*batch, rows, layouts[name].axes[-1]))

    return problem.with_layouts({name: rebuilt(name) for name in layouts}, batch=tuple(sizes[:-1]), m=sizes[-1])


def _merge(outer: Axis, inner: Axis, outer_size: int, inner_size: int) -> Axis | None:
    if outer_size == 1:
        return inner
    if inner_size == 1:
        return outer
    if outer == inner == WHOLE or (outer.covers == inner.covers == 1 and outer.stride == inner.stride * inner_size):
        return inner
    return None
