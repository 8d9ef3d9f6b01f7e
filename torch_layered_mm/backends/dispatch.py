"""Sends a call to its backend. A repeated call costs one look-up, the allocation and the launch."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..call.call import TENSORS, Call
from ..call.checks import check
from . import cache, cpu, gpu
from .choice import CPU_BACKENDS, current_backend


def execute(
    *tensors: Any,
    lhs_scheme: str | None = None,
    rhs_scheme: str | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    strategy: str | None = None,
) -> Tensor:
    """The operator's implementation on every device. It takes the schema's arguments."""
    return find_prepared(tensors, (lhs_scheme, rhs_scheme, activation, out_dtype, strategy), False)(tensors)


def find_prepared(tensors: Sequence[Any], options: tuple[Any, ...], rhs_by_rows: bool) -> cache.Prepared:
    """The function of `tensors` that runs a call. Both they and `options` are in the schema's order.

    With `rhs_by_rows` the parts of the rhs are (N, K), as a layer holds them, which saves transposing each.
    """
    backend, given = current_backend(), [tensor for tensor in tensors if tensor is not None]
    on_cpu = backend in CPU_BACKENDS and tensors[0].is_cpu
    kind = backend, rhs_by_rows, options, *map(type, tensors)
    try:
        key = kind, cpu.quick_key(given) if on_cpu else gpu.key_of(given, backend)
    except (RuntimeError, IndexError):  # a sparse tensor has no strides, and a number no K
        check(_as_call(options, rhs_by_rows, tensors))
        raise
    if prepared := cache.find(key):
        return prepared
    as_call = functools.partial(_as_call, options, rhs_by_rows)
    if not on_cpu:
        return cache.remember(key, gpu.prepare(as_call(tensors), backend))
    layouts, by_rows = cpu.key_of(tensors, *options[:2])
    key = key if by_rows == [0] else (kind, layouts)
    return cache.find(key) or cache.remember(key, cpu.prepare(as_call(tensors), by_rows, as_call, backend == "auto"))


def _as_call(options: tuple[Any, ...], rhs_by_rows: bool, tensors: Sequence[Any]) -> Call:
    call = Call.of(*tensors, *[None] * (len(TENSORS) - len(tensors)), *options)
    return call._replace(rhs=call.rhs.map(Tensor.t)) if rhs_by_rows else call
