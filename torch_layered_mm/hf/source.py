"""A quantized checkpoint on its way into a model, while transformers loads it."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from ..checkpoints.layers import QuantizedLayers
from ..errors import InvalidInputError
from ..nn.divided import Divided
from ..nn.foreign import is_conv1d
from ..nn.linear import rows_of
from ..tensor.subclass import QuantizedTensor


class Source:
    """`prepare` sees the model on the meta device, and `finish` once the tensors are in."""

    def __init__(self, layers: QuantizedLayers) -> None:
        self.layers, self.files = layers, layers.files
        self.element_sizes: dict[str, float] = {}  # of the weights that arrive packed, for `device_map="auto"`

    def state_dict(self) -> dict[str, Any]:
        """What transformers is to load, if it doesn't read the files itself."""
        return self.files.read(self.layers.dense_names())

    def prepare(self, model: Any) -> None:
        self.model = model
        self.modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        self._renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
        for key in self.layers.dense_names():
            name = self.module_name(key.removesuffix(".scales")) if key.endswith(".scales") else None
            if name and not [*self.modules[name].parameters(), *self.modules[name].children()]:
                model.set_submodule(name, Divided(self.modules[name], torch.empty(self.files.entries[key].shape)))
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}

    def finish(self) -> None:
        for name, parameter in self.model.named_parameters():
            # With a quantizer present, some releases of transformers take a tensor of any shape.
            if parameter.shape != (shape := self._shapes.get(name, parameter.shape)):
                raise InvalidInputError(
                    f"{self.files.where([name])}: tensor {name} has shape {tuple(parameter.shape)}; the config expects "
                    f"{tuple(shape)}"
                )
            if isinstance(parameter, QuantizedTensor):
                parameter.requires_grad_(False)

    def module_name(self, stored: str) -> str | None:
        """The model's name for a module in the files."""
        renamed = f"{stored}.weight"
        for rule in self._renamings:
            renamed = rule.rename_source_key(renamed)[0]
        return self.own_name(renamed.removesuffix(".weight")) or self.own_name(stored)

    def own_name(self, name: str) -> str | None:
        """The model may have another head than the stored one had."""
        prefix = f"{self.model.base_model_prefix}."
        return next((each for each in (name, prefix + name, name.removeprefix(prefix)) if each in self.modules), None)

    def read(self, layer: str, name: str | None, config_name: str, dtype: torch.dtype) -> Tensor:
        """A layer's weight as (N, K), checked against the module of that name."""
        with torch.device("cpu"):  # transformers builds the model with meta as the default
            weight = self.layers.read(layer, dtype, config_name)
        if name is not None and weight.shape != (shape := rows_of(self.modules[name]).shape):
            cause = f"its tensors make a weight of shape {tuple(weight.shape)}; the config expects {tuple(shape)}"
            raise self.layers.blame(layer, cause)
        return weight

    def check_holder(self, layer: str, name: str) -> None:
        if not isinstance(module := self.modules[name], nn.Linear | nn.Embedding) and not is_conv1d(module):
            raise self.no_layer(layer)

    def no_layer(self, layer: str) -> InvalidInputError:
        return self.layers.blame(layer, f"it is quantized, but is no linear layer of {type(self.model).__name__}")

    def ignore(self, keys: Iterable[str]) -> None:
        """transformers needn't report these. One pattern for each suffix keeps its search quick."""
        patterns = {"^" + re.sub(r"\d+", r"\\d+", re.escape(key)) + "$" for key in keys}
        known = self.model._keys_to_ignore_on_load_unexpected
        self.model._keys_to_ignore_on_load_unexpected = (set if isinstance(known, set) else list)(
            (*(known or ()), *patterns)
        )
