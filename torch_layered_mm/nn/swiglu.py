"""Fuses the gate and up layers of Llama-style MLPs into one call of the operator."""

import operator
from typing import Any

import torch
from torch import Tensor, nn

from ..call.activations import ACTIVATIONS
from ..errors import InvalidInputError
from ..tensor import QuantizedTensor
from ..tensor.subclass import parts_of, wrap
from ..torch_private import has_hooks, with_children
from .calibration import as_json, carry
from .linear import Linear, as_parameter
from .weights import weights_of

_CHILDREN = {"gate_proj", "up_proj", "down_proj", "act_fn"}


class SwiGLU(nn.Module):
    """`down_proj(silu(gate(x)) * up(x))`, with the rows of gate and up alternating in `swiglu_proj`."""

    shell: Any = None  # the MLP that it stands for, without its layers

    def __init__(self, swiglu_proj: Linear, down_proj: nn.Module) -> None:
        super().__init__()
        self.swiglu_proj, self.down_proj = swiglu_proj, down_proj

    def __setattr__(self, name: str, value: Any) -> None:
        """An adapter that wraps the layer adds to its sums, so the gate then moves out of the layer."""
        if name == "swiglu_proj":
            for inner in (getattr(self, name, value), value):
                if isinstance(inner, Linear):
                    inner.activation = "swiglu" if inner is value else None
        super().__setattr__(name, value)

    def forward(self, x: Tensor) -> Tensor:
        y = self.swiglu_proj(x)
        return self.down_proj(y if isinstance(self.swiglu_proj, Linear) else ACTIVATIONS["swiglu"].apply(y))


class GatedMlp(nn.Module):
    """Stands in for an MLP whose class a model pickled by 0.1.0 has forgotten."""

    gate_proj: nn.Module
    up_proj: nn.Module
    down_proj: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


def fuse_mlps(model: nn.Module) -> list[str]:
    shared = {name for weight in weights_of(model) if len(weight.holders) > 1 for name, _, _ in weight.holders}
    names = [name for name, module in model.named_modules() if name and is_swiglu(module)]
    fused: list[str] = []
    for name in names:
        if not shared & {f"{name}.gate_proj", f"{name}.up_proj"} and (mlp := fused_mlp(model.get_submodule(name))):
            model.set_submodule(name, mlp)
            fused.append(name)
    return fused


def is_swiglu(mlp: Any) -> bool:
    if {name for name, _ in mlp.named_children()} != _CHILDREN or [*mlp.parameters(False), *mlp.buffers(False)]:
        return False
    replaced = (mlp, mlp.gate_proj, mlp.up_proj, mlp.act_fn)
    if any(has_hooks(module) or "forward" in vars(module) for module in replaced):
        return False
    if any(type(layer) not in (nn.Linear, Linear) for layer in (mlp.gate_proj, mlp.up_proj)):
        return False
    return type(mlp.act_fn).__name__ in ("SiLU", "SiLUActivation") and _has_plain_forward(mlp)


def _has_plain_forward(mlp: nn.Module) -> bool:
    """Some MLPs have the same four children but also clamp or scale, so read what `forward` does."""

    class Children(torch.fx.Tracer):
        def is_leaf_module(self, *_: Any) -> bool:  # type: ignore[override]
            return True

    def expression(node: Any) -> Any:
        if not isinstance(node, torch.fx.Node):
            return node
        return "x" if node.op == "placeholder" else (node.target, *map(expression, node.args), *node.kwargs)

    try:
        *nodes, output = Children().trace(mlp).nodes
    except Exception:  # whatever fx can't trace is not the plain form
        return False
    gate, up = ("act_fn", ("gate_proj", "x")), ("up_proj", "x")
    forms = [("down_proj", (operator.mul, *factors)) for factors in ((gate, up), (up, gate))]
    return len(nodes) == 6 and expression(output.args[0]) in forms


def fused_mlp(mlp: Any) -> SwiGLU | None:
    gate, up = mlp.gate_proj, mlp.up_proj
    options, other = (layer._options() if isinstance(layer, Linear) else {} for layer in (gate, up))
    if options != other or "activation" in options or _kind(gate) != _kind(up) or as_json(gate) != as_json(up):
        return None
    try:
        weight = _interleaved(gate.weight, up.weight)
    except InvalidInputError:  # the two are quantized differently
        return None
    layer = Linear(gate.in_features, 2 * gate.out_features, False, "meta", activation="swiglu", **options)  # type: ignore[arg-type]
    layer.weight = weight
    carry(gate, layer)
    if gate.bias is not None:
        layer.bias = _interleaved(gate.bias, up.bias)
    fused = SwiGLU(layer.train(gate.training), mlp.down_proj)
    fused.training = mlp.training
    vars(fused)["shell"] = with_children(mlp, dict.fromkeys(_CHILDREN - {"act_fn"}))  # not a child
    return fused


def unfused_mlp(fused: SwiGLU) -> nn.Module:
    """With dense or quantized weights of the same values. `fused` stays as it is."""
    both, layers = fused.swiglu_proj, {}
    options: dict[str, Any] = {**both._options(), "activation": None}
    for first, name in enumerate(("gate_proj", "up_proj")):
        rows = torch.arange(first, both.out_features, 2, device=both.weight.device)
        layers[name] = Linear(both.in_features, len(rows), False, "meta", **options).train(both.training)
        carry(both, layers[name])
        for key, part in both.named_parameters():
            setattr(layers[name], key, as_parameter(part.detach().index_select(0, rows), part.requires_grad))
    mlp = with_children(fused.shell or GatedMlp(), {**layers, "down_proj": fused.down_proj})
    mlp.training = fused.training
    return mlp


def _kind(layer: nn.Linear) -> list[Any]:
    if type(layer.weight) not in (nn.Parameter, QuantizedTensor):
        return [id(layer)]
    return [(type(part), part.shape, part.dtype, part.device, part.requires_grad) for part in layer.parameters()]


def _interleaved(gate: Tensor, up: Tensor) -> nn.Parameter:
    with torch.no_grad():
        index = torch.arange(2 * len(gate), device=gate.device).view(2, -1).T.flatten()
        rows = torch.cat([gate, up]).index_select(0, index)
    if isinstance(rows, QuantizedTensor):
        rows = wrap(parts_of(rows).in_fast_layout(), rows.dtype)
    return as_parameter(rows, gate.requires_grad)
