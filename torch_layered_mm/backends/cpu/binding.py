"""Makes a CPU call's plan a function of its tensors. A repeated call costs an allocation and one native call."""

import math
import os
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, empty

from ...errors import InvalidInputError
from ...plan.call import TENSORS, Call, Signature
from ...plan.problem import WHOLE, Problem
from ...quant.dequantize import dequantize
from . import planner, reference
from .config import ADDRESSES, NO_MEMORY, KernelConfig
from .keys import LHS_FACTORS

Run = Callable[[Sequence[Any]], Tensor]
AsCall = Callable[[Sequence[Any]], Call]

_CPU = torch.device("cpu")


class _Threads:
    """OpenMP's threads don't survive a fork, and a child that waited for them would hang."""

    in_use = lost = False

    def before_fork(self) -> None:
        self.in_use = torch.get_num_threads() > 1

    def in_child(self) -> None:
        self.lost |= self.in_use


_threads = _Threads()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_threads.before_fork, after_in_child=_threads.in_child)


def prepare(call: Call, signature: Signature, by_rows: Sequence[int], as_call: AsCall, use_kernels: bool) -> Run:
    """A function that runs calls with this one's key. `as_call` makes the call from the tensors that it is given."""
    by_pytorch = reference.prepare(call, signature)

    def in_pytorch(tensors: Sequence[Any]) -> Tensor:
        return by_pytorch(as_call(tensors), with_rows(signature, tensors[0].shape[:-1]) if by_rows else signature)

    if not use_kernels:
        return in_pytorch
    try:
        plan = planner.plan(*stand_in(call, signature, by_rows))
    except planner.NoKernelError:
        return in_pytorch
    if plan.most_rows < (1 if by_rows else plan.problem.m):
        return in_pytorch
    if plan.transposed:
        return _transposed(plan, signature, as_call)

    present = [tensor is not None for tensor in call.tensors]
    if plan.decodes_lhs:
        present = [is_there and index not in LHS_FACTORS for index, is_there in enumerate(present)]
    launch, most_rows, out_shape = _launcher(plan, present), plan.most_rows, signature.out_shape
    if plan.decodes_lhs or (by_rows and call.lhs_scheme is not None):
        launch = _with_lhs_ready(launch, plan, as_call)
    if not by_rows:
        return lambda tensors: launch(tensors, plan.problem.m, out_shape)
    columns = out_shape[-1]

    def any_rows(tensors: Sequence[Any]) -> Tensor:
        *rows, _ = tensors[0].shape
        m = math.prod(rows)
        return launch(tensors, m, (*rows, columns)) if 0 < m <= most_rows else in_pytorch(tensors)

    return any_rows


def with_rows(signature: Signature, rows: Sequence[int]) -> Signature:
    """For an lhs with other dimensions before K."""
    shapes = (*rows, signature.n), (*rows, signature.out_shape[-1])
    return Signature(tuple(rows[:-1]), rows[-1], signature.n, signature.k, *shapes, *signature[6:])


def stand_in(call: Call, signature: Signature, by_rows: Sequence[int]) -> tuple[Call, Signature]:
    """The call with two rows, whose strides hold for any number of them."""
    if not by_rows:
        return call, signature
    tensors: dict[str, Any] = {TENSORS[index]: call[index] for index in by_rows}
    two_rows: dict[str, Any] = {name: x.new_empty(2, x.shape[-1], device="meta") for name, x in tensors.items()}
    return call._replace(**two_rows), with_rows(signature, (2,))


Launch = Callable[[Sequence[Any], int, Sequence[int]], Tensor]  # of the tensors, M and the output's shape


def _launcher(plan: planner.CpuPlan, present: Sequence[bool]) -> Launch:
    from . import compiler

    pack = struct.Struct("=" + "".join("q" if is_there else "8x" for is_there in present) + "3q").pack
    constants, dtype = _constants(plan.problem), plan.problem.out.dtype

    def for_kernel(kernel: KernelConfig, again: Launch | None) -> Launch:
        entries: dict[int, compiler.Entry] = {}

        def launch(tensors: Sequence[Any], m: int, shape: Sequence[int]) -> Tensor:
            rows = planner.row_count(m)
            entry = entries.get(rows) or entries.setdefault(rows, compiler.compile_kernel(kernel, rows))
            addresses = [tensor.data_ptr() for tensor in tensors if tensor is not None]
            if 0 in addresses:
                name = [name for name, is_there in zip(TENSORS, present, strict=True) if is_there][addresses.index(0)]
                raise InvalidInputError(f"{name} has no memory, as its storage was freed; expected a tensor with data")
            out = empty(*shape, dtype=dtype, device=_CPU) if shape else empty((), dtype=dtype, device=_CPU)
            status = entry(pack(*addresses, out.data_ptr(), m, _threads.lost) + constants)
            if not status:
                return out
            if status & NO_MEMORY or again is None:
                raise MemoryError(f"no memory for the kernel's copy of the lhs's rows, with K = {plan.problem.k}")
            return torch.where(out.isnan(), again(tensors, m, shape), out)  # the other outputs keep their bits

        return launch

    return for_kernel(plan.kernel, for_kernel(plan.in_float32, None))


def _constants(problem: Problem) -> bytes:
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
            fields += tensor[dim].block or problem.batch[dim], tensor[dim].stride * size
    return struct.pack(f"={len(fields)}q", *fields)


def _with_lhs_ready(launch: Launch, plan: planner.CpuPlan, as_call: AsCall) -> Launch:
    """Decodes a quantized lhs that the kernel can't read, or else gives its scales the strides that were planned."""

    def ready(tensors: Sequence[Any], m: int, shape: Sequence[int]) -> Tensor:
        given = list(tensors)
        if plan.decodes_lhs:
            data, scale, zero, scheme = as_call(tensors).rows_by_k("lhs")
            assert scale is not None and scheme is not None
            given[0] = dequantize(data, scale, zero, scheme, torch.float32).contiguous()
            given = [None if index in LHS_FACTORS else tensor for index, tensor in enumerate(given)]
        else:
            given[LHS_FACTORS[0]] = given[LHS_FACTORS[0]].contiguous()
        return launch(given, m, shape)

    return ready


def _transposed(plan: planner.CpuPlan, signature: Signature, as_call: AsCall) -> Run:
    problem = plan.problem
    launch = _launcher(plan, [name in problem.layouts() for name in TENSORS])

    def run(tensors: Sequence[Any]) -> Tensor:
        call = as_call(tensors)
        swapped = Call(call.rhs, call.lhs, rhs_scale=call.lhs_scale, rhs_zero=call.lhs_zero)
        sums = launch(swapped.tensors, problem.m, (*problem.batch, problem.m, problem.n))
        return reference.finish(sums.mT.contiguous(), call, signature)

    return run
