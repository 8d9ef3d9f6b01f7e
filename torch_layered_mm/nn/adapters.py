"""An adapter adds to a layer's sums, so the layer's fused activation moves behind the adapter while that is there."""

from typing import Any

from torch import Tensor, nn

from ..call.activations import ACTIVATIONS
from .linear import Linear


def on_registration(parent: nn.Module, name: str, module: Any) -> None:
    """For PyTorch's hook, which sees PEFT put an adapter in a layer's place, and the layer back again."""
    layer, depth = _innermost(module)
    if name == "base_layer" or not isinstance(layer, Linear) or not (layer.activation or layer.lent):
        return
    activation = layer.lent[0] if layer.lent else str(layer.activation)
    layer.activation, layer.lent = (None, (activation, depth)) if depth else (activation, None)
    if depth and not vars(module).get("applies_activation"):
        module.applies_activation = True
        module.register_forward_hook(_activate, prepend=True)


def _innermost(module: Any) -> tuple[Any, int]:
    depth = 0
    while module is not None and (inner := dict(module.named_children()).get("base_layer")) is not None:
        module, depth = inner, depth + 1
    return module, depth


def _activate(adapter: nn.Module, inputs: Any, sums: Tensor) -> Tensor:
    layer, depth = _innermost(adapter)
    lent = getattr(layer, "lent", None)
    return ACTIVATIONS[lent[0]].apply(sums) if lent and lent[1] == depth else sums
