"""Another producer's checkpoint. Its packed weights pass through transformers' loader, which renames and joins them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..nn.foreign import is_conv1d
from .source import Source


@dataclass
class _Slice:
    """Stands for a tensor as a safetensors slice does, so that one layer is converted at a time."""

    read: Callable[[], Tensor]

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()


class Foreign(Source):
    def state_dict(self) -> dict[str, Any]:
        packed = {f"{layer}.weight": _Slice(functools.partial(self._weight, layer)) for layer in self.layers.tensors}
        return super().state_dict() | packed

    def prepare(self, model: Any) -> None:
        super().prepare(model)
        self._names = {layer: self.module_name(layer) for layer in self.layers.tensors}
        needless = []
        for layer, name in self._names.items():
            if name is None:
                continue
            self.check_holder(layer, name)
            model.all_tied_weights_keys.pop(f"{name}.weight", None)  # it has values of its own
            self.element_sizes[f"{name}.weight"] = self.layers.nbytes(layer) / self.modules[name].weight.numel()
            bias = f"{layer}.bias"
            if getattr(self.modules[name], "bias", None) is None and bias in self.files.entries:
                if self.files.read([bias])[bias].any():  # AutoGPTQ stores zeros for a layer that has none
                    raise self.layers.blame(layer, f"tensor {bias} is not zero; the config expects no bias")
                needless += [bias, f"{name}.bias"]
        self.ignore(needless)

    def _weight(self, layer: str) -> Tensor:
        name = self._names[layer]
        weight = self.read(layer, name, layer, self.model.config.dtype)
        return weight.t() if name is not None and is_conv1d(self.modules[name]) else weight
