"""Sends a call to its backend. A repeated call costs one look-up, the allocation and the launch."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..plan.call import Call
from ..plan.checks import check
from ..plan.problem import describe
from . import cpu, places
from .choice import current_backend
from .planning import allows_tf32, choose_plan

MAX_CACHED_CALLS = 4096

Prepared = Callable[[Sequence[Tensor | None]], Tensor]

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

    prepared = _prepared.get(frozen := tuple(key))
    if prepared is None:
        prepared = prepare(Call(*tensors, **options))
        with _lock:
            if len(_prepared) >= MAX_CACHED_CALLS:
                del _prepared[next(iter(_prepared))]
            _prepared[frozen] = prepared
    return prepared(tensors)


def prepare(call: Call) -> Prepared:
    """Checks, plans and compiles a call, and returns a function that runs it on any tensors laid out like its own."""
    signature = check(call)
    place = places.place_of(call.lhs.device)
    plan = choose_plan(describe(call, signature), signature.strategy, place.device)
    return place.bind(plan, signature.out_shape)


def forget_plans() -> None:
    with _lock:
        _prepared.clear()
