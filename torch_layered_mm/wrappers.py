"""Every function of another library that this package wraps, once that library is imported.

Each passes straight on what has none of our layers or tensors.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch.nn.modules.module import register_module_module_registration_hook

from .nn import adapters
from .op.late import after_import
from .tensor import QuantizedTensor


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any], kind: Callable[[Any], Any] = lambda x: x) -> None:
    """The wrapper takes the original first."""
    original = getattr(owner, name)
    setattr(owner, name, kind(functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))))


def _transformers() -> None:
    if int(sys.modules["transformers"].__version__.split(".")[0]) < 5:  # it has no way to know our checkpoints
        return
    from .hf import methods

    model = sys.modules["transformers.modeling_utils"].PreTrainedModel
    _wrap(model, "save_pretrained", methods.save_pretrained)  # any part may need our format; a save is kept whole
    _wrap(model, "get_memory_footprint", methods.get_memory_footprint)  # a packed weight counts as it is stored
    # A quantizer has no hook by which to read tensors itself.
    _wrap(model, "_load_pretrained_model", methods.load_pretrained_model, staticmethod)


def _safetensors() -> None:
    """Libraries import its public functions by name, perhaps before we could wrap those. All of them call these two."""

    def with_values(flatten: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(tensors, dict):
            tensors = {
                name: x.dequantize().detach() if isinstance(x, QuantizedTensor) else x for name, x in tensors.items()
            }
        return flatten(tensors, *args, **kwargs)

    def without_packed(find_shared: Callable[..., Any], tensors: Any) -> Any:
        return find_shared({name: x for name, x in tensors.items() if not isinstance(x, QuantizedTensor)})

    _wrap(sys.modules["safetensors.torch"], "_flatten_as_ptr", with_values)
    _wrap(sys.modules["safetensors.torch"], "_find_shared_tensors", without_packed)


after_import("transformers.modeling_utils", _transformers)
after_import("safetensors.torch", _safetensors)
register_module_module_registration_hook(adapters.on_registration)
