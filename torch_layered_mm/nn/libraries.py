"""Recognizes the modules of transformers, accelerate and PEFT without importing those: the model has done that."""

import sys
from typing import Any

from torch import nn


def is_conv1d(module: nn.Module) -> bool:
    """transformers' linear layer with a (K, N) weight."""
    return type(module) is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def is_pretrained(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def pretrained_of(module: nn.Module) -> Any:
    """The transformers model that it is, or that it stands for, as PEFT's and the compiler's wrappers do. Or None."""
    inner: Any = next(filter(is_pretrained, module.modules()), None)
    return inner if inner is not None and getattr(module, "config", None) is inner.config else None


def as_conv1d(module: Any) -> None:
    module.__class__ = sys.modules["transformers.pytorch_utils"].Conv1D


def was_conv1d(module: nn.Module) -> bool:
    return "nf" in vars(module) and "transformers.pytorch_utils" in sys.modules


def adapters_of(model: nn.Module) -> set[nn.Module]:
    """The modules that PEFT has added, to be trained."""
    added = (
        getattr(layer, name, None) for layer in model.modules() for name in getattr(layer, "adapter_layer_names", ())
    )
    return {inner for module in added if isinstance(module, nn.Module) for inner in module.modules()}


def is_offloaded(module: nn.Module) -> bool:
    return getattr(getattr(module, "_hf_hook", None), "offload", False)


def rebind_forward(module: Any) -> None:
    """For a module whose class has changed. accelerate's hook calls the method that it found."""
    if hasattr(module, "_old_forward"):
        module._old_forward = type(module).forward.__get__(module)
