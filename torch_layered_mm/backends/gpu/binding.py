"""Makes a call's plan a function of its tensors, and says which calls may share it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...call.call import Call
from ...call.checks import check
from ...plan.lower.quantize import quantize_launch
from ...quant.scheme import Scheme
from . import devices
from .planning import allows_tf32, plan_call


def key_of(tensors: Sequence[Tensor], backend: str) -> Hashable:
    """Everything that a plan, or its legality, depends on."""
    key: list[Any] = [devices.context(tensors[0].device, backend)]
    for tensor in tensors:
        key += tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() & 15
    if tensors[0].dtype is torch.float32 or (tensors[1:] and tensors[1].dtype is torch.float32):
        key.append(allows_tf32())
    return tuple(key)


def prepare(call: Call, backend: str) -> Callable[[Sequence[Any]], Tensor]:
    checked = check(call)
    launcher = devices.launcher_for(call.lhs.data.device, backend)
    return launcher.bind(plan_call(call, checked, launcher.device), checked.out_shape)


def prepare_encoder(
    rows: Tensor, scheme: Scheme, scale_dtype: torch.dtype, symmetric_range: bool, backend: str
) -> Callable[..., bool]:
    launcher = devices.launcher_for(rows.device, backend)
    steps = launcher.steps([quantize_launch(rows, scheme, scale_dtype, symmetric_range)], ("x", "codes", "scale"))

    def encode(*tensors: Tensor) -> bool:
        launcher.run(steps, (None, *tensors))
        return True

    return encode
