"""A quantized checkpoint on its way into a model, while transformers loads it."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from ..checkpoints.layers import QuantizedLayers
from ..errors import InvalidInputError
from ..nn import experts
from ..nn.divided import Divided
from ..nn.libraries import is_conv1d
from ..tensor.subclass import QuantizedTensor


@dataclass
class Lazy:
    """Stands for a tensor as a safetensors slice does, so that one layer is read and converted at a time."""

    read: Callable[[], Tensor]

    def __getitem__(self, index: Any) -> Tensor:
        with torch.device("cpu"):  # transformers builds the model with meta as the default
            return self.read()


class Source:
    """`prepare` sees the model on the meta device, and `finish` once the tensors are in."""

    def __init__(self, where: Callable[..., str]) -> None:
        self.where = where
        self.state_dict: dict[str, Any] = {}  # what transformers is to load, if it reads no files. `prepare` fills it
        self.element_sizes: dict[str, float] = {}  # of the weights that arrive packed, for `device_map="auto"`

    def prepare(self, model: Any) -> None:
        self.model = model
        self.shapes = {name: parameter.shape for name, parameter in model.named_parameters(remove_duplicate=False)}

    def finish(self) -> None:
        self.state_dict.clear()
        for name, parameter in self.model.named_parameters():
            # With a quantizer present, some releases of transformers take a tensor of any shape.
            if parameter.shape != (shape := self.shapes.get(name, parameter.shape)):
                raise InvalidInputError(
                    f"{self.where([name])}: tensor {name} has shape {tuple(parameter.shape)}; the config expects "
                    f"{tuple(shape)}"
                )
            if isinstance(parameter, QuantizedTensor):
                parameter.requires_grad_(False)
        for module in experts.named_stacks(self.model).values():
            experts.use_operator(module)

    def holder(self, key: str) -> Any:
        return self.model.get_submodule(key.rpartition(".")[0])

    def can_stay_packed(self, key: str) -> bool:
        """Any other weight, such as a router's, is dequantized."""
        module = self.holder(key)
        return isinstance(module, nn.Linear | nn.Embedding) or is_conv1d(module) or bool(experts.stacks_of(module))


class LayerSource(Source):
    """One in safetensors, where a quantized layer is a few tensors under its name."""

    def __init__(self, layers: QuantizedLayers) -> None:
        super().__init__(layers.files.where)
        self.layers, self.files = layers, layers.files
        self.state_dict = self.files.read(layers.dense_names())

    def prepare(self, model: Any) -> None:
        self.model = model
        self.modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        self.rules = get_model_conversion_mapping(model)
        for key in self.layers.dense_names():
            name = self.module_name(key.removesuffix(".scales")) if key.endswith(".scales") else None
            if name and not [*self.modules[name].parameters(), *self.modules[name].children()]:
                model.set_submodule(name, Divided(self.modules[name], torch.empty(self.files.entries[key].shape)))
        super().prepare(model)

    def renamed(self, key: str) -> str:
        for rule in self.rules:
            key = rule.rename_source_key(key)[0] if isinstance(rule, WeightRenaming) else key
        return key

    def module_name(self, stored: str) -> str | None:
        """The model's name for a module in the files."""
        return self.own_name(self.renamed(f"{stored}.weight").removesuffix(".weight")) or self.own_name(stored)

    def own_name(self, name: str) -> str | None:
        """The model may have another head than the stored one had."""
        prefix = f"{self.model.base_model_prefix}."
        return next((each for each in (name, prefix + name, name.removeprefix(prefix)) if each in self.modules), None)

    def own_key(self, key: str) -> str | None:
        """The same for a parameter."""
        module, _, attribute = key.rpartition(".")
        own = f"{self.own_name(module)}.{attribute}"
        return own if own in self.shapes else None

    def check_shape(self, layer: str, weight: Tensor, shape: tuple[int, ...]) -> None:
        if weight.shape != shape:
            cause = f"its tensors make a weight of shape {tuple(weight.shape)}; the config expects {tuple(shape)}"
            raise self.layers.blame(layer, cause)

    def no_layer(self, layer: str) -> InvalidInputError:
        return self.layers.blame(layer, f"it is quantized, but is no linear layer of {type(self.model).__name__}")

    def ignore(self, keys: Iterable[str]) -> None:
        """transformers needn't report these. One pattern for each suffix keeps its search quick."""
        patterns = {"^" + re.sub(r"\d+", r"\\d+", re.escape(key)) + "$" for key in keys}
        known = self.model._keys_to_ignore_on_load_unexpected
        self.model._keys_to_ignore_on_load_unexpected = (set if isinstance(known, set) else list)(
            (*(known or ()), *patterns)
        )
