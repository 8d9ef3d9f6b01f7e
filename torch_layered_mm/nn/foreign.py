"""Recognizes transformers' and accelerate's modules without importing either: a model that has one has done that."""

import sys
from typing import Any

from torch import nn


def is_conv1d(module: nn.Module) -> bool:
    """transformers' linear layer with a (K, N) weight."""
    return type(module) is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def is_offloaded(module: nn.Module) -> bool:
    return getattr(getattr(module, "_hf_hook", None), "offload", False)


def rebind_forward(module: Any) -> None:
    """For a module whose class has changed. accelerate's hook calls the method that it found."""
    if hasattr(module, "_old_forward"):
        module._old_forward = type(module).forward.__get__(module)
