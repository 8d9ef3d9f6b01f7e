"""`warmup`: compiles a model's kernels before serving or graph capture."""

from collections.abc import Iterable
from typing import Any

import torch

from ..backends import current_backend
from ..backends.cpu.config import DIRECT_ROWS
from ..errors import InvalidInputError
from ..nn import Linear
from ..plan.problem.problem import MAX_EXTENT
from ..plan.problem.rows import classes_up_to
from ..progress import with_bar
from ..tensor import QuantizedTensor
from ..tensor.subclass import parts_of
from .cases import Case

TOKENS = (1, 8, 16, 32, 64, 128, 256)


def warmup(
    model: torch.nn.Module, tokens: Iterable[int] = TOKENS, *, up_to: int | None = None, progress: bool | None = None
) -> None:
    """Runs each distinct `Linear` of the model once for each number of tokens, on zeros, so that its kernels compile.

    Args:
        model: any module that holds a `Linear`.
        tokens: the values of M. The default covers every M up to 320.
        up_to: covers every M up to this one instead, so that a server never compiles or plans under load.
        progress: shows a bar; by default only in a terminal or a notebook.
    """
    if up_to is not None and (tokens is not TOKENS or type(up_to) is not int or not 0 < up_to <= MAX_EXTENT):
        raise InvalidInputError(f"up_to is {up_to!r}; expected a positive integer, and no tokens beside it")
    counts = [min(m, up_to or 320) for m in classes_up_to(up_to or 320)] if tokens is TOKENS else checked_tokens(tokens)
    layers = {_kind(layer): layer for layer in _layers(model)}
    on_cpu = [*range(1, DIRECT_ROWS + 2), 16] if tokens is TOKENS else counts  # each has a kernel there
    runs = [(layer, count) for layer in layers.values() for count in (on_cpu if _uses_cpu(layer) else counts)]
    with torch.no_grad():
        for layer, count in with_bar(runs, "Compiling", "call", progress):
            weight = layer.weight
            x = torch.zeros(count, layer.in_features, dtype=weight.dtype, device=weight.device)
            layer.forward(x), layer.forward(x[None])


def _kind(layer: Linear) -> tuple[Any, ...]:
    weight = layer.weight
    parts = parts_of(weight).tensors() if isinstance(weight, QuantizedTensor) else {"data": weight}
    layouts = [(name, part.shape, part.stride(), part.dtype) for name, part in parts.items()]
    return _case(layer, 1), weight.device, layer.strategy, *layouts


def _uses_cpu(layer: Linear) -> bool:
    return layer.weight.device.type == "cpu" and current_backend() == "auto"


def cases_of(model: torch.nn.Module, tokens: list[int]) -> list[Case]:
    return list(dict.fromkeys(_case(layer, count) for count in tokens for layer in _layers(model)))


def checked_tokens(tokens: Iterable[int]) -> list[int]:
    counts = list(tokens) if isinstance(tokens, Iterable) else []
    if not counts or not all(type(count) is int and count > 0 for count in counts):
        raise InvalidInputError(f"tokens is {tokens!r}; expected positive integers, such as (1, 16, 2048)")
    return counts


def _layers(model: torch.nn.Module) -> list[Linear]:
    layers = (
        [module for module in model.modules() if isinstance(module, Linear)]
        if isinstance(model, torch.nn.Module)
        else []
    )
    if not layers:
        raise InvalidInputError(
            f"model is a {type(model).__name__} with no lmm.Linear; expected one after quantize_model"
        )
    return layers


def _case(layer: Linear, tokens: int) -> Case:
    weight = layer.weight
    scheme, scale_dtype = (
        (str(weight.scheme), weight.scale.dtype) if isinstance(weight, QuantizedTensor) else (None, None)
    )
    return Case(
        tokens, layer.out_features, layer.in_features, weight.dtype, scheme, layer.activation_scheme,
        bias=layer.bias is not None, activation=layer.activation, scale_dtype=scale_dtype,
    )  # fmt: skip
