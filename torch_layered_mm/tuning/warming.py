"""`warmup`: compiles a model's kernels before serving or graph capture."""

from collections.abc import Iterable
from typing import Any

import torch

from ..backends import current_backend
from ..cpu.config import DIRECT_ROWS
from ..errors import InvalidInputError
from ..nn import Linear, experts
from ..problem.problem import MAX_EXTENT
from ..problem.rows import classes_up_to
from ..progress import with_bar
from ..tensor import QuantizedTensor
from ..tensor.subclass import parts_of
from .cases import Case

TOKENS = (1, 4, 8, 16, 32, 64, 128, 256)


def warmup(
    model: torch.nn.Module,
    tokens: Iterable[int] | None = None,
    *,
    up_to: int | None = None,
    progress: bool | None = None,
) -> None:
    """Runs each distinct `Linear` and module of experts on zeros, so that its kernels compile.

    Args:
        model: any module that holds such layers.
        tokens: the values of M. The default covers every M up to 320.
        up_to: covers every M up to this one instead, so that a server never compiles or plans under load.
        progress: shows a bar; by default only in a terminal or a notebook.
    """
    if up_to is not None and (tokens is not None or type(up_to) is not int or not 0 < up_to <= MAX_EXTENT):
        raise InvalidInputError(f"up_to is {up_to!r}; expected a positive integer, and no tokens beside it")
    counts = [min(m, up_to or 320) for m in classes_up_to(up_to or 320)] if tokens is None else checked_tokens(tokens)
    layers = {_kind(layer): layer for layer in _layers(model)}
    on_cpu = [*range(1, DIRECT_ROWS + 2), 16] if tokens is None else counts  # each has a kernel there

    def counts_for(layer: Any) -> list[int]:
        if _uses_cpu(layer) or isinstance(layer, Linear) or tokens is not None:
            return on_cpu if _uses_cpu(layer) else counts
        top_k = experts.top_k_of(layer)  # the classes are those of the number of ids
        return sorted({max(min(ids // top_k, counts[-1]), 1) for ids in classes_up_to(counts[-1] * top_k)})

    runs = [(layer, count) for layer in layers.values() for count in counts_for(layer)]
    with torch.no_grad():
        for layer, count in with_bar(runs, "Compiling", "call", progress):
            case, device = _cases(layer, count)[0], next(layer.parameters()).device
            x = torch.zeros(count, case.k, dtype=case.dtype, device=device)
            if isinstance(layer, Linear):
                layer.forward(x)
            else:
                ids = torch.arange(case.top_k, device=device).repeat(count, 1)
                experts.forward(layer, x, ids, x.new_zeros(ids.shape))


def _kind(layer: Any) -> tuple[Any, ...]:
    weights = layer.parameters()
    parts = [
        x
        for each in weights
        for x in (parts_of(each).tensors.values() if isinstance(each, QuantizedTensor) else [each])
    ]
    layouts = [(part.shape, part.stride(), part.dtype, part.device) for part in parts]
    return *_cases(layer, 1), getattr(layer, "strategy", None), *layouts


def _uses_cpu(layer: torch.nn.Module) -> bool:
    return next(layer.parameters()).device.type == "cpu" and current_backend() == "auto"


def cases_of(model: torch.nn.Module, tokens: list[int]) -> list[Case]:
    return list(dict.fromkeys(case for count in tokens for layer in _layers(model) for case in _cases(layer, count)))


def checked_tokens(tokens: Iterable[int]) -> list[int]:
    counts = list(tokens) if isinstance(tokens, Iterable) else []
    if not counts or not all(type(count) is int and count > 0 for count in counts):
        raise InvalidInputError(f"tokens is {tokens!r}; expected positive integers, such as (1, 16, 2048)")
    return counts


def _layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    layers = [module for module in modules if isinstance(module, Linear) or experts.uses_operator(module)]
    if not layers:
        raise InvalidInputError(
            f"model is a {type(model).__name__} with no lmm.Linear; expected one after quantize_model"
        )
    return layers


def _cases(layer: Any, tokens: int) -> list[Case]:
    def case(weight: torch.Tensor, n: int, k: int, **fields: Any) -> Case:
        if isinstance(weight, QuantizedTensor):
            fields |= {"scheme": str(weight.scheme), "scale_dtype": weight.scale.dtype}
            fields["zero_dtype"] = torch.uint8 if weight.zero is None else weight.zero.dtype
            fields["lhs_scheme"] = getattr(layer, "activation_scheme", None)
        return Case(tokens, n, k, weight.dtype, **fields)

    if isinstance(layer, Linear):
        fields = {"bias": layer.bias is not None, "activation": layer.activation, "lhs_scheme": layer.activation_scheme}
        return [case(layer.weight, layer.out_features, layer.in_features, **fields)]
    cases = []
    for index, weight in enumerate(getattr(layer, name) for name in experts.stacks_of(layer)):
        count, n, k = (weight.mT if layer.is_transposed else weight).shape
        cases.append(
            case(weight, n, k, batch=count, top_k=experts.top_k_of(layer), bias=layer.has_bias, shares_rows=index == 0)
        )
    return cases
