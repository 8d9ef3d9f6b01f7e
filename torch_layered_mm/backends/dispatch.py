"""Sends a call to its backend. A repeated call costs one look-up, the allocation and the launch."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..plan.call import Call
from ..plan.checks import check
from ..plan.problem import describe
from ..plan.quantize_setup import has_quantize_kernel, quantize_launch
from ..quant.scheme import Scheme
from . import cpu, places
from .choice import current_backend
from .planning import allows_tf32, choose_plan

MAX_CACHED_CALLS = 4096

Prepared = Callable[[Sequence[Tensor | None]], Any]

# Reading a dict is atomic, so only writers lock.
_prepared: dict[Hashable, Prepared] = {}
_lock = threading.Lock()


def execute(*tensors: Any, **options: Any) -> Tensor:
    """The operator's implementation on every device. It takes the schema's arguments."""
    backend, lhs = current_backend(), tensors[0]
    on_cpu = lhs.is_cpu
    if on_cpu and backend == "auto":
        call = Call(*tensors, **options)
        return cpu.run(call, check(call))

    # The key holds everything that a plan, or its legality, depends on.
    key: list[Any] = [backend, *options.items()]
    for tensor in tensors:
        if tensor is None:
            key.append(None)
        else:
            key += tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() & 15
    if lhs.dtype is torch.float32 or tensors[1].dtype is torch.float32:
        key.append(allows_tf32())
    if on_cpu and backend == "triton":
        key.append(places.active_card())

    prepared = _prepared.get(frozen := tuple(key)) or _remember(frozen, prepare(Call(*tensors, **options)))
    return prepared(tensors)


def quantize_rows(
    x: Tensor, scheme: Scheme, scale_dtype: torch.dtype, symmetric_range: bool
) -> tuple[Tensor, Tensor] | None:
    """The codes and scales of `x` along its last axis, from one kernel. None where PyTorch's operations serve."""
    backend = current_backend()
    if (x.is_cpu and backend == "auto") or not has_quantize_kernel(x, scheme, scale_dtype):
        return None
    rows = x.reshape(-1, x.shape[-1])
    card = places.active_card() if x.is_cpu and backend == "triton" else x.device
    key = (
        backend,
        card,
        rows.shape,
        rows.stride(),
        x.dtype,
        rows.data_ptr() & 15,
        scheme,
        scale_dtype,
        symmetric_range,
    )
    run = _prepared.get(key)
    if run is None:
        launch = quantize_launch(rows, scheme, scale_dtype, symmetric_range)
        place = places.place_of(x.device)
        run = _remember(key, functools.partial(place.run, place.steps([launch], ("x", "codes", "scale"))))
    codes = torch.empty(x.shape, dtype=torch.uint8, device=x.device)
    scale = torch.empty((scheme.scale_shape(rows.shape)[1], *x.shape[:-1]), dtype=scale_dtype, device=x.device)
    run((None, rows, codes, scale))
    return codes, scale.movedim(0, -1)


def _remember(key: Hashable, prepared: Prepared) -> Prepared:
    with _lock:
        if len(_prepared) >= MAX_CACHED_CALLS:
            del _prepared[next(iter(_prepared))]
        _prepared[key] = prepared
    return prepared


def prepare(call: Call) -> Prepared:
    """Checks, plans and compiles a call, and returns a function that runs it on any tensors laid out like its own."""
    signature = check(call)
    place = places.place_of(call.lhs.device)
    plan = choose_plan(describe(call, signature), signature.strategy, place.device)
    return place.bind(plan, signature.out_shape)


def forget_plans() -> None:
    with _lock:
        _prepared.clear()
