"""Takes a model off the operator again."""

from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InvalidInputError
from ..tensor import QuantizedTensor
from .calibration import as_json
from .divided import Divided
from .embedding import forget_parts
from .experts import OPTIONS as EXPERT_OPTIONS
from .experts import stacks_of
from .libraries import as_conv1d, rebind_forward, was_conv1d
from .linear import OPTIONS, Linear, as_parameter
from .swiglu import SwiGLU, unfused_mlp
from .weights import weights_of


def restore_model(model: nn.Module, dtype: torch.dtype | None = None) -> None:
    """`dequantize_model`'s work. It goes weight by weight, so that an interrupted model still computes the same."""
    modules = dict(model.named_modules(remove_duplicate=False))
    fused = [name for name, module in modules.items() if isinstance(module, SwiGLU)]
    for name in fused:
        if not name or not isinstance(modules[name].swiglu_proj, Linear):
            raise InvalidInputError(
                f"{name or 'model'} is a fused MLP that is alone or has an adapter; expected its parent, after merging"
            )
    divided = {name: _layer_after(name, modules) for name, module in modules.items() if isinstance(module, Divided)}

    for weight in weights_of(model):
        if isinstance(packed := weight.tensor, QuantizedTensor):
            parameter = as_parameter(packed.to(dtype or packed.dtype).dequantize(), True)
            for _, module, attribute in weight.holders:
                setattr(module, attribute, parameter)
    for name in fused:
        model.set_submodule(name, unfused_mlp(modules[name]))
    for name, layer in divided.items():
        layer.weight.data /= modules[name].scales
        model.set_submodule(name, modules[name].activation)
    transposed: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        forget_parts(module)
        if isinstance(module, Linear):
            _restore_layer(module, transposed)
        for option in (*(EXPERT_OPTIONS if stacks_of(module) else ()), *as_json(module)):
            vars(module).pop(option, None)


def _layer_after(name: str, modules: dict[str, Any]) -> nn.Linear:
    """The layer whose weight AWQ has multiplied by an activation's scales."""
    siblings = modules[name.rpartition(".")[0]].children()
    layers = [x for x in siblings if isinstance(x, nn.Linear) and x.in_features == modules[name].scales.numel()]
    if len(layers) != 1:
        raise InvalidInputError(f"{name} has AWQ's activation scales; expected one layer beside it to fold them into")
    return layers[0]


def _restore_layer(layer: Any, transposed: dict[Tensor, nn.Parameter]) -> None:
    for option in OPTIONS:
        if option != "activation" or layer.activation is None:
            vars(layer).pop(option, None)
    if layer.activation or layer.lent or type(layer) is not Linear:  # no plain layer computes that, nor a subclass's
        return
    if was_conv1d(layer):
        weight = layer.weight
        layer.weight = transposed.setdefault(weight, as_parameter(weight.T.contiguous(), weight.requires_grad))
        as_conv1d(layer)
    else:
        layer.__class__ = nn.Linear  # type: ignore[assignment]
    rebind_forward(layer)
