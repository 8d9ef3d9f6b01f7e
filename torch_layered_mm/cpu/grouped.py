"""Makes a grouped product's plan a function of its tensors: one native call for all the experts."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..call.call import GROUPED_TENSORS, TENSORS, Call
from ..call.checks import check
from ..integers import cdiv
from ..torch_private import BelowAutograd
from . import planner, reference, threads
from . import prepare as binding
from .config import CALL_FIELDS, KernelConfig, row_count
from .prepare import Run, constants_of, freed, mended

_IDS = GROUPED_TENSORS.index("ids")
_pack = struct.Struct(f"={len(CALL_FIELDS)}q").pack


def tallest_strip(ids: Tensor, experts: int) -> int:
    """A token seldom names an expert twice, so decoding compiles only the K loop of one row. More rows take turns."""
    return row_count(max(ids.numel() // ids.shape[-1] if ids.dim() > 1 else ids.numel(), cdiv(ids.numel(), experts)))


def prepare_grouped(call: Call, use_kernels: bool) -> Run:
    """For any number of ids. The lhs is as `Operand.by_rows` gives it."""
    checked, options = check(call), call.keywords
    in_own_dtype = use_kernels and planner.pytorch_multiplies(call.lhs.data.dtype)

    def in_pytorch(tensors: Sequence[Any]) -> Tensor:
        with BelowAutograd():
            return reference.run(own := Call.grouped(*tensors, **options), check(own), in_own_dtype)

    if not use_kernels:
        return in_pytorch
    try:
        plan = planner.plan(call, checked._replace(m=1))
    except planner.NoKernelError:
        return in_pytorch
    from .compiler import compile_grouped

    problem, entry_of = plan.problem, functools.cache(compile_grouped)
    constants, used = constants_of(problem), {*problem.layouts(), "ids"} - {"out"}

    def run(tensors: Sequence[Any], kernel: KernelConfig = plan.kernel) -> Tensor:
        ids = tensors[_IDS]
        if cdiv(ids.numel(), problem.batches) not in plan.rows:
            return in_pytorch(tensors)
        out = binding.new_empty(ids, *ids.shape, checked.out_shape[-1], dtype=checked.out_dtype)
        addresses = {name: x.data_ptr() for name, x in zip(GROUPED_TENSORS, tensors, strict=True) if name in used}
        for name in (name for name, address in addresses.items() if not address):
            raise freed(name)
        arguments = _pack(*(addresses.get(name, 0) for name in TENSORS), out.data_ptr(), ids.numel(), threads.lost)
        entry = entry_of(kernel, tallest_strip(ids, problem.batches), ids.dtype)
        status = entry(arguments + constants, ctypes.c_void_p(addresses["ids"]))
        return mended(out, status, lambda: run(tensors, plan.in_float32)) if status else out

    return run
