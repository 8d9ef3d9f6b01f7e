"""An embedding keeps its class and its `forward` when its weight is packed, so a hook loads the stored parts."""

from typing import Any

from torch import nn

from ..tensor import QuantizedTensor
from ..tensor.stored import load_parts

_HANDLE = "_layered_load_hook"


def accept_parts(module: nn.Module) -> None:
    """Lets `load_state_dict` take what `save_pretrained` wrote, which is how `Trainer` resumes."""
    if isinstance(module, nn.Embedding) and isinstance(module.weight, QuantizedTensor) and _HANDLE not in vars(module):
        vars(module)[_HANDLE] = module.register_load_state_dict_pre_hook(_load_parts)


def forget_parts(module: nn.Module) -> None:
    """So that a dense model's pickle doesn't need this package."""
    if (handle := vars(module).pop(_HANDLE, None)) is not None:
        handle.remove()


def _load_parts(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    if isinstance(module.weight, QuantizedTensor):
        load_parts(module.weight, state_dict, prefix)
