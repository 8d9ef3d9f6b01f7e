"""Sends a call to its backend. A repeated call costs one look-up, the allocation and the launch."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..call.call import TENSORS, Call
from ..call.checks import check
from ..cpu import prepare as cpu
from ..gpu import prepare as gpu
from . import cache, keys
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
    kind: Any = backend, rhs_by_rows, options, *map(type, tensors)
    try:
        kind = kind if on_cpu else (kind, gpu.facts_of(given, backend))
        key = kind, keys.quick_key(given)
    except (RuntimeError, IndexError):  # a sparse tensor has no strides, and a number no K
        check(_as_call(options, rhs_by_rows, tensors))
        raise
    if prepared := cache.find(key):
        return prepared
    as_call = functools.partial(_as_call, options, rhs_by_rows)
    layouts, by_rows = keys.key_of(tensors, *options[:2])
    key = key if by_rows == [0] else (kind, layouts)
    if on_cpu:
        return cache.find(key) or cache.remember(
            key, cpu.prepare(as_call(tensors), by_rows, as_call, backend == "auto")
        )
    if by_rows and (order := keys.order_of_factors(tensors)) is not None:
        key = key if by_rows == [0] else (key, order)
        if (prepared := cache.find(key)) is None:  # False once its plan has turned out to hold for one M only
            prepared = cache.remember(key, gpu.prepare(as_call(tensors), backend, any_rows=True) or False)
        if prepared:
            return prepared
    key = kind, keys.exact_key(tensors)
    return cache.find(key) or cache.remember(key, gpu.prepare(as_call(tensors), backend, any_rows=False))


def _as_call(options: tuple[Any, ...], rhs_by_rows: bool, tensors: Sequence[Any]) -> Call:
    call = Call.of(*tensors, *[None] * (len(TENSORS) - len(tensors)), *options)
    return call._replace(rhs=call.rhs.map(Tensor.t)) if rhs_by_rows else call
