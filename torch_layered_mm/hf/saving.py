"""A model as the tensors and the metadata that `save_pretrained` stores."""

from typing import Any

from torch import Tensor, nn

from ..checkpoints.formats import layered_mm
from ..errors import InvalidInputError
from ..nn.linear import Linear
from ..nn.swiglu import SwiGLU
from ..tensor.subclass import QuantizedTensor


def flatten(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    modules = dict(model.named_modules(remove_duplicate=False))
    layers: dict[str, dict[str, Any]] = {
        name: module._options() for name, module in modules.items() if isinstance(module, Linear)
    }
    state = model.state_dict(keep_vars=True)
    tensors, stored = {}, set()
    for key, tensor in state.items():
        name = key.removesuffix(".weight")
        if not isinstance(tensor, QuantizedTensor):
            tensors[key] = tensor.detach() if isinstance(tensor, Tensor) else tensor
        elif name in layers and id(tensor) not in stored:
            stored.add(id(tensor))
            parts, entry = layered_mm.write(tensor)
            layers[name] |= entry
            tensors |= {f"{name}.{suffix}": part for suffix, part in parts.items()}
    for key, tensor in state.items():
        if isinstance(tensor, QuantizedTensor) and id(tensor) not in stored:
            raise InvalidInputError(f"{key} is a QuantizedTensor outside a Linear; expected quantize_model's layers")
    fused = [name for name, module in modules.items() if isinstance(module, SwiGLU)]
    return tensors, layered_mm.write_table(layers, fused)
