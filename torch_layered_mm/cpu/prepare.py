"""Makes a CPU call's plan a function of its tensors. A repeated call costs an allocation and one native call."""

import functools
import operator
import struct
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..call.call import TENSORS, Call, CheckedCall
from ..call.checks import check
from ..errors import InvalidInputError
from ..problem.problem import WHOLE, Problem
from ..torch_private import BelowAutograd
from . import planner, reference, threads
from .config import ADDRESSES, DIRECT_ROWS, NO_MEMORY, PANEL, KernelConfig, row_count

Run = Callable[[Sequence[Any]], Tensor]
AsCall = Callable[[Sequence[Any]], Call]

LHS_SCALE = TENSORS.index("lhs_scale")
new_empty, _data_ptr = Tensor.new_empty, Tensor.data_ptr


def prepare(call: Call, by_rows: Sequence[int], as_call: AsCall, use_kernels: bool) -> Run:
    """A function that runs calls with this one's key. `as_call` makes the call from the tensors that it is given."""
    checked = check(call)
    by_pytorch = reference.prepare(call, checked, use_kernels and planner.pytorch_multiplies(call.lhs.data.dtype))

    def in_pytorch(tensors: Sequence[Any]) -> Tensor:
        with BelowAutograd():
            return by_pytorch(as_call(tensors), _with_rows(checked, tensors[0].shape[:-1]) if by_rows else checked)

    if not use_kernels:
        return in_pytorch
    try:
        plan = planner.plan(*_stand_in(call, checked, by_rows))
    except planner.NoKernelError:
        return in_pytorch
    if not (plan.rows if by_rows else plan.problem.m in plan.rows):
        return in_pytorch
    if plan.transposed:
        return _transposed(plan, checked, as_call)

    launch = _Launch(plan, plan.kernel, checked.out_shape, in_pytorch if by_rows else None).run
    if plan.decodes_lhs or (by_rows and not call.lhs.is_dense):
        return _with_lhs_ready(launch, plan, bool(by_rows), as_call, in_pytorch)
    return launch


def _with_rows(checked: CheckedCall, rows: Sequence[int]) -> CheckedCall:
    """For an lhs with other dimensions before K."""
    product_shape, out_shape = (*rows, checked.n), (*rows, checked.out_shape[-1])
    return checked._replace(batch=tuple(rows[:-1]), m=rows[-1], product_shape=product_shape, out_shape=out_shape)


def _stand_in(call: Call, checked: CheckedCall, by_rows: Sequence[int]) -> tuple[Call, CheckedCall]:
    """The call with two rows, whose strides hold for any number of them."""
    if not by_rows:
        return call, checked
    tensors = {TENSORS[index]: call.tensors[index] for index in by_rows}
    two_rows = {name: x.new_empty(2, x.shape[-1], device="meta") for name, x in tensors.items()}
    return call.with_arguments(**two_rows), _with_rows(checked, (2,))


class _Launch:
    """Runs a kernel. With `other_rows`, M is read from the lhs, and that function takes those that have no kernel."""

    def __init__(
        self, plan: planner.CpuPlan, kernel: KernelConfig, out_shape: tuple[int, ...], other_rows: Run | None
    ) -> None:
        self.plan, self.kernel, self.out_shape, self.other_rows = plan, kernel, out_shape, other_rows
        self.names = [name for name in TENSORS if name in plan.problem.layouts()]
        self.pick = operator.itemgetter(*map(TENSORS.index, self.names))
        self.pack = struct.Struct("=" + "".join("q" if name in self.names else "8x" for name in TENSORS) + "3q").pack
        self.constants, self.dtype = constants_of(plan.problem), plan.problem.out.dtype
        self.entries: dict[int, Callable[[bytes], int]] = {}

    def run(self, tensors: Sequence[Any]) -> Tensor:
        lhs = tensors[0]
        if self.other_rows is None:
            m, out = self.plan.problem.m, new_empty(lhs, self.out_shape, dtype=self.dtype)
        else:
            *rows, _ = lhs.shape
            if (m := prod(rows)) not in self.plan.rows:
                return self.other_rows(tensors)
            shape, same_dtype = (*rows, self.out_shape[-1]), lhs.dtype is self.dtype  # a keyword doubles the time
            out = new_empty(lhs, *shape) if same_dtype else new_empty(lhs, *shape, dtype=self.dtype)
        addresses = [*map(_data_ptr, self.pick(tensors))]
        if 0 in addresses:
            raise freed(self.names[addresses.index(0)])
        entry = self.entries.get(m if m <= DIRECT_ROWS else PANEL) or self._compile(m)
        status = entry(self.pack(*addresses, _data_ptr(out), m, threads.lost) + self.constants)
        return self._mend(out, status, tensors) if status else out

    def _compile(self, m: int) -> Callable[[bytes], int]:
        from .compiler import compile_kernel

        return self.entries.setdefault(row_count(m), compile_kernel(self.kernel, row_count(m)))

    def _mend(self, out: Tensor, status: int, tensors: Sequence[Any]) -> Tensor:
        return mended(out, status, lambda: self._in_float32.run(tensors))

    @functools.cached_property
    def _in_float32(self) -> "_Launch":
        return _Launch(self.plan, self.plan.in_float32, self.out_shape, self.other_rows)


def freed(name: str) -> InvalidInputError:
    return InvalidInputError(f"{name} has no memory, as its storage was freed; expected a tensor with data")


def mended(out: Tensor, status: int, in_float32: Callable[[], Tensor]) -> Tensor:
    """The output of a kernel whose result is not 0."""
    if status & NO_MEMORY:
        raise MemoryError("no memory for the kernel's copy of the lhs's rows")
    return torch.where(out.isnan(), in_float32(), out)  # the other outputs keep their bits


def constants_of(problem: Problem) -> bytes:
    """PLAN_FIELDS, and BATCH_FIELDS for each batch dimension."""
    layouts = problem.layouts() | {"rhs": problem.rhs.loaded}
    rank, weight = len(problem.batch), layouts["rhs"]
    tensors = [layouts.get(name) for name in ADDRESSES]
    axes = [(x.axes, x.dtype.itemsize) if x else ((WHOLE,) * (rank + 2), 0) for x in tensors]
    weight_bytes = (weight._replace(axes=weight.axes[-2:]).span((problem.n, problem.k)) + 1) * weight.dtype.itemsize
    fields = [problem.n, problem.k, problem.batches, rank, weight_bytes]
    fields += [axis.stride * size for tensor, size in axes for axis in tensor[-2:]]
    for dim in reversed(range(rank)):
        fields.append(problem.batch[dim])
        for tensor, size in axes:
            fields += tensor[dim].covers or problem.batch[dim], tensor[dim].stride * size
    return struct.pack(f"={len(fields)}q", *fields)


def _with_lhs_ready(launch: Run, plan: planner.CpuPlan, by_rows: bool, as_call: AsCall, in_pytorch: Run) -> Run:
    """Decodes a quantized lhs that the kernel can't read, or else gives its scales the strides that were planned."""

    def with_scales(tensors: Sequence[Any]) -> Tensor:
        return launch([x.contiguous() if index == LHS_SCALE else x for index, x in enumerate(tensors)])

    def with_values(tensors: Sequence[Any]) -> Tensor:
        lhs = as_call(tensors).rows_by_k("lhs")
        if by_rows and prod(lhs.data.shape[:-1]) not in plan.rows:
            return in_pytorch(tensors)
        with BelowAutograd():
            return launch([lhs.dequantize(torch.float32).contiguous(), *tensors[1:]])

    return with_values if plan.decodes_lhs else with_scales


def _transposed(plan: planner.CpuPlan, checked: CheckedCall, as_call: AsCall) -> Run:
    problem = plan.problem
    launch = _Launch(plan, plan.kernel, (*problem.batch, problem.m, problem.n), None)

    def run(tensors: Sequence[Any]) -> Tensor:
        call = as_call(tensors)
        sums = launch.run(Call(call.rhs, call.lhs).tensors)
        with BelowAutograd():
            return reference.finish(sums.mT.contiguous(), call, checked)

    return run
