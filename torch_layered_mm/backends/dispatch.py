"""Sends a call to its backend. A repeated call costs one look-up, the allocation and the launch."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..call.call import TENSORS, Call
from ..call.checks import check
from ..integers import block_count
from ..plan.lower.quantize import has_quantize_kernel, quantize_launch
from ..plan.problem.problem import describe
from ..quant.scheme import Scheme
from . import cache, cpu
from .choice import CPU_BACKENDS, current_backend
from .gpu import devices
from .gpu.planning import allows_tf32, choose_plan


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
        key = kind, cpu.quick_key(given) if on_cpu else _launch_key(backend, given)
    except (RuntimeError, IndexError):  # a sparse tensor has no strides, and a number no K
        check(_as_call(options, rhs_by_rows, tensors))
        raise
    if prepared := cache.find(key):
        return prepared
    by_rows: list[int] = []
    if on_cpu:
        layouts, by_rows = cpu.key_of(tensors, *options[:2])
        key = key if by_rows == [0] else (kind, layouts)
    if not (prepared := cache.find(key)):
        as_call = functools.partial(_as_call, options, rhs_by_rows)
        prepared = cache.remember(key, prepare(as_call(tensors), backend, by_rows, as_call))
    return prepared


def prepare(call: Call, backend: str, by_rows: Sequence[int], as_call: cpu.AsCall) -> cache.Prepared:
    """Checks and plans a call, and returns a function that runs it on any tensors that give the same key."""
    signature = check(call)
    if backend in CPU_BACKENDS and call.lhs.is_cpu:
        return cpu.prepare(call, signature, by_rows, as_call, use_kernels=backend == "auto")
    launcher = devices.launcher_for(call.lhs.device)
    plan = choose_plan(describe(call, signature), signature.strategy, launcher.device)
    return launcher.bind(plan, signature.out_shape)


def _as_call(options: tuple[Any, ...], rhs_by_rows: bool, tensors: Sequence[Any]) -> Call:
    call = Call._make((*tensors, *[None] * (len(TENSORS) - len(tensors)), *options))
    if not rhs_by_rows:
        return call
    scale, zero = (None if part is None else part.t() for part in (call.rhs_scale, call.rhs_zero))
    return call._replace(rhs=call.rhs.t(), rhs_scale=scale, rhs_zero=zero)


def _launch_key(backend: str, tensors: Sequence[Any]) -> Hashable:
    """Everything that a Triton plan, or its legality, depends on."""
    key: list[Any] = []
    for tensor in tensors:
        key += tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() & 15
    if tensors[0].dtype is torch.float32 or (tensors[1:] and tensors[1].dtype is torch.float32):
        key.append(allows_tf32())
    if backend == "triton" and tensors[0].is_cpu:
        key.append(devices.active_card())
    return tuple(key)


def quantize_rows(
    x: Tensor, scheme: Scheme, scale_dtype: torch.dtype, symmetric_range: bool
) -> tuple[Tensor, Tensor] | None:
    """The codes and scales of `x` along its last axis, from one kernel. None where PyTorch's operations serve."""
    backend = current_backend()
    if backend == "reference" or not has_quantize_kernel(x, scheme, scale_dtype):
        return None
    rows, recipe = x.reshape(-1, x.shape[-1]), (scheme, scale_dtype, symmetric_range)
    if x.is_cpu and backend == "auto":
        key: Hashable = backend, x.dtype, recipe
        prepared = cache.find(key) or cache.remember(key, cpu.prepare_encoder(x.dtype, *recipe))
    else:
        key = backend, _launch_key(backend, [rows]), recipe
        prepared = cache.find(key) or cache.remember(key, _prepare_encoder(rows, *recipe))
    codes = x.new_empty(x.shape, dtype=torch.uint8)
    *leading, k = x.shape
    scale = x.new_empty(block_count(k, scheme.block[1]), *leading, dtype=scale_dtype)
    return (codes, scale.movedim(0, -1)) if prepared(rows, codes, scale) else None


def _prepare_encoder(rows: Tensor, scheme: Scheme, scale_dtype: torch.dtype, symmetric_range: bool) -> cache.Prepared:
    launcher = devices.launcher_for(rows.device)
    steps = launcher.steps([quantize_launch(rows, scheme, scale_dtype, symmetric_range)], ("x", "codes", "scale"))

    def encode(*tensors: Tensor) -> bool:
        launcher.run(steps, (None, *tensors))
        return True

    return encode
