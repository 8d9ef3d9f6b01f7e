"""`Program`: a prepared call of a CPU kernel, as data that native code can run too."""

import functools
import operator
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..problem.problem import WHOLE, Problem
from . import notice, threads
from .config import ADDRESSES, DIRECT_ROWS, NO_MEMORY, PANEL, WEIGHT_WORDS, KernelConfig, row_count
from .processor import NOT_EXECUTABLE

new_empty, _data_ptr = Tensor.new_empty, Tensor.data_ptr


@dataclass
class Program:
    """An entry takes one array of int64: the address of each slot's tensor or 0, the output's, M, whether to keep to
    one thread, and then `constants`. It returns 0, or bits of `config.py`.

    The leading sizes of one tensor may vary from call to call. Their product is the count. The caller has checked
    that the tensors have their memory.
    """

    kernel: KernelConfig
    slots: tuple[int | None, ...]  # for each of `INPUTS`, its position among the call's tensors
    constants: bytes
    shaper: int  # the position of that tensor
    fixed: slice  # those of its sizes that don't vary
    counts: range  # for which there is an entry
    rows_each: int  # M is the count times this
    strip_rows_each: int  # and the tallest strip has the count times this
    out_shape: tuple[int, ...]  # after the leading sizes
    out_dtype: torch.dtype
    in_float32: KernelConfig  # computes the outputs that integers couldn't hold
    otherwise: Callable[[Sequence[Any]], Tensor]  # runs the other counts

    def __post_init__(self) -> None:
        self._entries: dict[int, Callable[[bytes], int]] = {}
        self._pick = operator.itemgetter(*(slot for slot in self.slots if slot is not None))
        self._pack = struct.Struct("=" + "".join("8x" if slot is None else "q" for slot in self.slots) + "3q").pack

    def entry(self, count: int) -> Callable[[bytes], int] | None:
        """A ctypes function, which is compiled when it is first wanted. None if the process may no longer do that."""
        from .compiler import can_execute, compile_kernel

        if not can_execute():
            if self.kernel.weight.scale:
                notice.warn_once(NOT_EXECUTABLE)
            return None
        return self._entries.setdefault(
            row_count(count), compile_kernel(self.kernel, row_count(count * self.strip_rows_each))
        )

    def __call__(self, tensors: Sequence[Any]) -> Tensor:
        leading = [*tensors[self.shaper].shape]
        del leading[self.fixed]
        if (count := prod(leading)) not in self.counts:
            return self.otherwise(tensors)
        if (entry := self._entries.get(count if count <= DIRECT_ROWS else PANEL) or self.entry(count)) is None:
            return self.otherwise(tensors)
        lhs, shape, dtype = tensors[0], (*leading, *self.out_shape), self.out_dtype
        # A keyword doubles its time.
        out = new_empty(lhs, *shape) if shape and lhs.dtype is dtype else new_empty(lhs, shape, dtype=dtype)
        addresses = map(_data_ptr, self._pick(tensors))
        status = entry(self._pack(*addresses, _data_ptr(out), count * self.rows_each, threads.lost) + self.constants)
        return self._recompute_nonfinite(out, status, tensors) if status else out

    def run(self, count: int, addresses: Sequence[int]) -> bool:
        """On the addresses of the slots' tensors and of the output. Whether that is complete."""
        entry = self._entries.get(count if count <= DIRECT_ROWS else PANEL) or self.entry(count)
        return bool(entry and not entry(self._pack(*addresses, count * self.rows_each, threads.lost) + self.constants))

    def _recompute_nonfinite(self, out: Tensor, status: int, tensors: Sequence[Any]) -> Tensor:
        if status & NO_MEMORY:
            raise MemoryError(f"no memory for the kernel's copy of the rows of lhs, of shape {tuple(tensors[0].shape)}")
        return torch.where(out.isnan(), self._exact(tensors), out)  # the other outputs keep their bits

    @functools.cached_property
    def _exact(self) -> "Program":
        return replace(self, kernel=self.in_float32)


def constants_of(problem: Problem) -> bytes:
    """PLAN_FIELDS, and BATCH_FIELDS for each batch dimension."""
    words = problem.rhs.loaded, problem.rhs.loaded_high, problem.rhs.others.get("sub_scale")
    planes = dict(zip(WEIGHT_WORDS.values(), words, strict=True))
    layouts, rank = problem.layouts() | planes, len(problem.batch)
    tensors = [layouts.get(name) for name in ADDRESSES]
    axes = [(x.axes, x.dtype.itemsize) if x else ((WHOLE,) * (rank + 2), 0) for x in tensors]
    fields = [problem.n, problem.k, problem.batches, rank]
    for plane in planes.values():
        last = plane._replace(axes=plane.axes[-2:]).span((problem.n, problem.k)) if plane else 0
        fields.append((last + 1) * plane.dtype.itemsize if plane else 0)
    fields += [axis.stride * size for tensor, size in axes for axis in tensor[-2:]]
    for dim in reversed(range(rank)):
        fields.append(problem.batch[dim])
        for tensor, size in axes:
            fields += tensor[dim].covers or problem.batch[dim], tensor[dim].stride * size
    return struct.pack(f"={len(fields)}q", *fields)
