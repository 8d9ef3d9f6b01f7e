"""`warmup`: compiles a model's kernels before serving or graph capture."""

from collections.abc import Iterable

import torch

from ..backends import current_backend
from ..backends.cpu.config import DIRECT_ROWS
from ..errors import InvalidInputError
from ..nn import Linear
from ..progress import with_bar
from ..tensor import QuantizedTensor
from .cases import Case

TOKENS = (1, 8, 16, 32, 64, 128, 256)  # one from each class of M up to 320


def warmup(model: torch.nn.Module, tokens: Iterable[int] = TOKENS, *, progress: bool | None = None) -> None:
    """Runs each distinct `Linear` of the model once for each number of tokens, on zeros, so that its kernels compile.

    Args:
        model: any module that holds a `Linear`.
        tokens: the values of M. The default covers every M up to 320; add the sizes of larger prompts.
        progress: shows a bar; by default only in a terminal or a notebook.
    """
    counts = checked_tokens(tokens)
    layers = {(_case(layer, 1), layer.weight.device, layer.strategy): layer for layer in _layers(model)}
    on_cpu = sorted({*counts, *range(1, DIRECT_ROWS + 1)}) if tokens is TOKENS else counts  # each has a kernel there
    runs = [(layer, count) for layer in layers.values() for count in (on_cpu if _uses_cpu(layer) else counts)]
    with torch.no_grad():
        for layer, count in with_bar(runs, "Compiling", "call", progress):
            weight = layer.weight
            layer.forward(torch.zeros(count, layer.in_features, dtype=weight.dtype, device=weight.device))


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
