"""The activations, and all that the rest of the package asks about one. Each backend has their code in one table."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import torch_private
from ..errors import InvalidInputError

aten = torch.ops.aten


class Activation(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # the input's gradient, from the output's and the input
    tangent: Callable[[Tensor, Tensor], Tensor]  # the output's tangent, from the input's and the input
    sums_per_output: int = 1  # neighbouring columns of the product
    is_exact: bool = False  # it only selects, so it takes integers and needs no registers
    shows_slope: bool = False  # `backward` may be given the output in place of the input


def _elementwise(apply: Callable[..., Tensor], backward: Callable[..., Tensor], **facts: Any) -> Activation:
    return Activation(apply, backward, backward, **facts)


def _gelu(y: Tensor) -> Tensor:
    return torch.where(y > 10, y, F.gelu(y))  # where they are equal, oneDNN overflows early and makes NaN of inf


def _silu_backward(grad: Tensor, y: Tensor) -> Tensor:
    if not torch.is_grad_enabled() and not torch_private.in_dual_level():
        return aten.silu_backward(grad, y)  # one kernel, but it has no derivative of its own
    sigmoid = y.sigmoid()
    return grad * sigmoid * (1 + y * (1 - sigmoid))


def _swiglu(y: Tensor) -> Tensor:
    return F.silu(y[..., 0::2]) * y[..., 1::2]


def _swiglu_backward(grad: Tensor, y: Tensor) -> Tensor:
    gate, up = y[..., 0::2], y[..., 1::2]
    return torch.stack((_silu_backward(grad * up, gate), grad * F.silu(gate)), -1).view(y.shape)


def _swiglu_tangent(tangent: Tensor, y: Tensor) -> Tensor:
    gate, up = y[..., 0::2], y[..., 1::2]
    return _silu_backward(tangent[..., 0::2] * up, gate) + F.silu(gate) * tangent[..., 1::2]


ACTIVATIONS = {
    "relu": _elementwise(
        torch.relu, lambda grad, y: aten.threshold_backward(grad, y, 0), is_exact=True, shows_slope=True
    ),
    "gelu": _elementwise(_gelu, aten.gelu_backward),
    "gelu_tanh": _elementwise(*(functools.partial(f, approximate="tanh") for f in (F.gelu, aten.gelu_backward))),
    "silu": _elementwise(F.silu, _silu_backward),
    "swiglu": Activation(_swiglu, _swiglu_backward, _swiglu_tangent, sums_per_output=2),
}


def sums_per_output(name: str | None) -> int:
    return 1 if name is None else ACTIVATIONS[name].sums_per_output


def is_exact(name: str | None) -> bool:
    return name is None or ACTIVATIONS[name].is_exact


def check_activation(name: str | None) -> None:
    if name is not None and not (isinstance(name, str) and name in ACTIVATIONS):
        raise InvalidInputError(f"activation is {name!r}; expected one of {', '.join(ACTIVATIONS)}")
