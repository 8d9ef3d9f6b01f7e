"""Sends a grouped product, and the gradient of its weights, to their backend."""

import operator
from typing import Any

import torch
from torch import Tensor

from ..call.call import GROUPED_TENSORS, Call, ids_per_row
from ..call.checks import check
from ..cpu import grouped as cpu
from ..gpu import prepare as gpu
from ..integers import cdiv
from ..problem.problem import ALIGNMENT
from . import cache, keys
from .choice import CPU_BACKENDS, current_backend
from .dispatch import execute

_of_experts = operator.itemgetter(
    *(index for index, name in enumerate(GROUPED_TENSORS) if name != "ids" and not name.startswith("lhs"))
)
_LHS_FACTORS = slice(GROUPED_TENSORS.index("lhs_scale"), GROUPED_TENSORS.index("lhs_zero") + 1, 2)


def execute_grouped(*tensors: Any, **options: Any) -> Tensor:
    """`gather_mm` on every device. Calls that differ only in how many ids they have share a plan."""
    tensors = (*tensors, *[None] * (len(GROUPED_TENSORS) - len(tensors)))
    (lhs, _, ids, *_), backend = tensors, current_backend()
    is_strided = all(tensor is None or tensor.layout is torch.strided for tensor in tensors)
    is_ready = is_strided and lhs.is_contiguous() and ids.is_contiguous() and not lhs.data_ptr() & 15
    if not is_ready or ids_per_row(lhs, ids) is None or options.get("lhs_scheme") is not None:
        check(call := Call.grouped(*tensors, **options))
        call = call._replace(lhs=call.lhs.by_rows(), ids=ids.contiguous())
        tensors, options = call.tensors, call.keywords
        lhs, _, ids, *_ = tensors

    on_cpu = backend in CPU_BACKENDS and lhs.is_cpu
    key = (
        "grouped", backend, *options.items(), *map(type, tensors), keys.exact_key(_of_experts(tensors)),
        ids_per_row(lhs, ids), ids.dtype, ids.is_cpu, lhs.dim(),
        *((part.shape[-1:], part.dtype, part.is_cpu) for part in (lhs, *tensors[_LHS_FACTORS]) if part is not None),
        on_cpu or gpu.facts_of([tensor for tensor in tensors if tensor is not None], backend, ids.numel()),
    )  # fmt: skip
    if (prepared := cache.find(key)) is None:
        call = Call.grouped(*tensors, **options)
        prepared = cpu.prepare_grouped(call, backend == "auto") if on_cpu else gpu.prepare_grouped(call, backend)
        cache.remember(key, prepared)
    return prepared(tensors)


def outer_sums(
    lhs: Tensor, rhs: Tensor, ids: Tensor, experts: int, out_dtype: torch.dtype, strategy: str | None
) -> Tensor:
    """For each expert, the sum of the outer products of the rows of lhs and rhs whose id it is.

    Either operand may have one row for all the ids along their last axis.
    """
    backend, shape = current_backend(), (experts, lhs.shape[-1], rhs.shape[-1])
    if 0 in shape or not ids.numel():
        return lhs.new_zeros(shape, dtype=out_dtype)
    in_order, order = ids.flatten().sort(stable=True)
    starts = torch.searchsorted(in_order, torch.arange(experts + 1, dtype=ids.dtype, device=ids.device), out_int32=True)
    left, right = (_sorted_rows(x, order // (ids.numel() * x.shape[-1] // x.numel())) for x in (lhs, rhs))
    if backend in CPU_BACKENDS and lhs.is_cpu:
        out, bounds = lhs.new_zeros(shape, dtype=out_dtype), starts.tolist()
        for expert, rows in enumerate(map(slice, bounds, bounds[1:])):
            if rows.start < rows.stop:
                out[expert] = execute(left[rows].T, right[rows], out_dtype=out_dtype, strategy=strategy)
        return out
    key = "outer sums", backend, shape, lhs.dtype, out_dtype, strategy, gpu.facts_of((left, right), backend)
    if (prepared := cache.find(key)) is None:
        prepared = cache.remember(key, gpu.prepare_outer_sums(left, right, experts, out_dtype, strategy, backend))
    return prepared((left, right, starts))


def _sorted_rows(x: Tensor, rows: Tensor) -> Tensor:
    """A copy whose every row is aligned, since any may be an expert's first."""
    width = x.shape[-1]
    padded = torch.nn.functional.pad(x, (0, -width % ALIGNMENT)) if width % ALIGNMENT else x
    return padded.reshape(-1, cdiv(width, ALIGNMENT) * ALIGNMENT).index_select(0, rows).contiguous()[:, :width]
