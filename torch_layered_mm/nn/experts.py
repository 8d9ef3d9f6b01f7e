"""The experts of a mixture, as transformers stacks them, on `gather_mm`."""

from typing import Any

import torch
from torch import Tensor, nn

from ..call.call import GROUPED_TENSORS
from ..errors import InvalidInputError
from ..op.front import gather_mm, mm
from ..op.shortcut import shortcut
from ..tensor import QuantizedTensor
from .linear import on_quantized_input
from .precision import layer_strategy

_ABSENT = [None] * (len(GROUPED_TENSORS) - 4)
IMPLEMENTATION = "layered"  # its name in transformers' experts interface
OPTIONS = ("activation_scheme", "strategy")  # attributes that such a module may be given


def stacks_of(module: Any) -> tuple[str, ...]:
    """The names of the two stacked weights of a module that has that interface. Any other has none."""
    if not all(hasattr(module, name) for name in ("_apply_gate", "is_transposed", "down_proj")):
        return ()
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def named_stacks(model: nn.Module) -> dict[str, Any]:
    """The module of each, by the weight's name."""
    modules = model.named_modules(remove_duplicate=False)
    return {f"{name}.{stack}".removeprefix("."): module for name, module in modules for stack in stacks_of(module)}


def use_operator(module: Any, name: str | None = IMPLEMENTATION) -> None:
    module.config._experts_implementation_internal = name  # the public setter would also reach other parts' configs


def uses_operator(module: Any) -> bool:
    return bool(stacks_of(module)) and module.config._experts_implementation == IMPLEMENTATION


def top_k_of(module: Any) -> int:
    """Configs have several names for it."""
    counts = (
        getattr(module.config, name, None) for name in ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
    )
    if (count := next((count for count in counts if isinstance(count, int)), None)) is None:
        raise InvalidInputError(f"the config of {type(module).__name__} has no num_experts_per_tok; expected it set")
    return count


def options_of(module: nn.Module) -> dict[str, str]:
    """As text. The module is transformers' own, so what was set on it may be a `Scheme` or a `Strategy`."""
    return {name: str(getattr(module, name)) for name in OPTIONS if getattr(module, name, None) is not None}


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """For (tokens, hidden) states. An id of no expert, as expert parallelism gives, adds nothing."""
    first, second = stacks_of(module)
    hidden = _project(module, first, hidden_states.unsqueeze(1), top_k_index).flatten(0, 1)
    rows = _project(module, second, _activated(module, hidden).unflatten(0, top_k_index.shape), top_k_index)
    if getattr(module, "has_post_expert_norm", False):
        ids = top_k_index.clamp(0, module.down_proj.shape[0] - 1)
        rows = module._apply_post_expert_norm(rows.flatten(0, 1), ids.flatten()).view(rows.shape)
        top_k_weights = torch.where(ids == top_k_index, top_k_weights, 0)
    return (rows * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)


def hidden_of(module: Any, expert: int, x: Tensor, matrix: Tensor) -> Tensor:
    """What one expert's second matrix gets, if its first is this (N, K) one."""
    bias = getattr(module, f"{stacks_of(module)[0]}_bias")[expert] if module.has_bias else None
    return _activated(module, mm(x.to(matrix.dtype), matrix.T, bias))


def _activated(module: Any, sums: Tensor) -> Tensor:
    return module._apply_gate(sums) if stacks_of(module)[0] == "gate_up_proj" else module.act_fn(sums)


def _project(module: Any, name: str, x: Tensor, ids: Tensor) -> Tensor:
    weight, options = getattr(module, name), options_of(module)
    bias, strategy = getattr(module, f"{name}_bias") if module.has_bias else None, options.get("strategy")
    is_rounded = "activation_scheme" in options and isinstance(weight, QuantizedTensor)
    strategy = strategy if is_rounded else layer_strategy(x, weight, strategy)

    def product(rows: Tensor) -> Tensor:
        if module.is_transposed:
            return gather_mm(rows, weight, ids, bias, strategy=strategy)
        result = shortcut("gather_mm", [rows, weight, ids, bias, *_ABSENT], (None, None, None, None, strategy), True)
        return gather_mm(rows, weight.mT, ids, bias, strategy=strategy) if result is None else result

    return on_quantized_input(product, x, options["activation_scheme"], module.training) if is_rounded else product(x)
