"""Puts a checkpoint's quantized layers into a transformers model, while transformers loads the dense tensors."""

import re
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from ..checkpoints.formats.layered_mm import Table
from ..checkpoints.layers import QuantizedLayers
from ..errors import InvalidInputError
from ..nn.linear import OPTIONS, as_parameter, checked_options, convert_to_linear, is_linear, rows_of
from ..nn.swiglu import fused_mlp, is_swiglu


class Placement:
    """Made while the model is on the meta device. `finish` follows once the dense tensors are in."""

    def __init__(self, model: Any, layers: QuantizedLayers, table: Table | None) -> None:
        self._model, self._layers = model, layers
        if table is not None:
            self._restore_structure(table)
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
        self._weights: list[tuple[torch.Tensor, list[nn.Module]]] = []
        unused = list(model._keys_to_ignore_on_load_unexpected or ())
        ignored = [name for names in layers.tensors.values() for name in names.values()]
        for layer in layers.tensors:
            name = self._module_name(layer)
            if name is None and any(re.search(pattern, f"{layer}.weight") for pattern in unused):
                continue  # a head that this class leaves out
            if name is None or not is_linear(self._modules[name]):
                raise layers.blame(layer, f"it is quantized, but is no linear layer of {type(model).__name__}")
            self._reserve(name, self._read(layer, name, name if table else layer), owns_ties=table is not None)
            ignored += [f"{name}.{suffix}" for suffix in layers.tensors[layer]]
            if self._modules[name].bias is None:
                ignored += self._zero_bias(layer)
        # transformers needn't report what was read here. One pattern for each suffix keeps its search quick.
        suffixes = {re.sub(r"\d+", r"\\d+", re.escape(name)) for name in ignored}
        model._keys_to_ignore_on_load_unexpected = {*unused, *(f"^{suffix}$" for suffix in suffixes)}
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}

    def finish(self) -> None:
        # With a quantizer present, some releases of transformers take a dense tensor of any shape.
        for name, parameter in self._model.named_parameters():
            if parameter.shape != (shape := self._shapes.get(name, parameter.shape)):
                raise InvalidInputError(
                    f"{self._layers.files.where([name])}: tensor {name} "
                    f"has shape {tuple(parameter.shape)}; the config expects {tuple(shape)}"
                )
        while self._weights:
            weight, holders = self._weights.pop()
            device = holders[0].get_buffer("weight").device
            if device.type == "meta":
                raise InvalidInputError("device_map offloads a quantized layer; expected devices that hold them all")
            for module in holders:
                del module.weight
            parameter = as_parameter(weight if weight.device == device else weight.to(device), False)
            for module in holders:
                module.weight = parameter

    def _restore_structure(self, table: Table) -> None:
        def find(name: str, fits: Any, kind: str) -> nn.Module:
            if name not in modules or not fits(modules[name]):
                raise InvalidInputError(
                    f"{self._layers.files.where()}: it lists {name}, which is no {kind} of the model"
                )
            return modules[name]

        modules = dict(self._model.named_modules(remove_duplicate=False))
        for name in table.fused:
            self._model.set_submodule(name, fused_mlp(find(name, is_swiglu, "gated MLP")))
        modules = dict(self._model.named_modules(remove_duplicate=False))
        for name, entry in table.layers.items():
            options = checked_options(0, *map(entry.get, OPTIONS))
            vars(convert_to_linear(find(name, is_linear, "linear layer"))).update(options)

    def _module_name(self, layer: str) -> str | None:
        renamed = f"{layer}.weight"
        for rule in self._renamings:
            renamed = rule.rename_source_key(renamed)[0]
        prefix = f"{self._model.base_model_prefix}."
        names = (renamed.removesuffix(".weight"), layer)
        spellings = (spelling for name in names for spelling in (name, prefix + name, name.removeprefix(prefix)))
        return next((name for name in spellings if name in self._modules), None)

    def _read(self, layer: str, name: str, config_name: str) -> torch.Tensor:
        dense = rows_of(self._modules[name])
        with torch.device("cpu"):  # transformers builds the model with meta as the default
            weight = self._layers.read(layer, dense.dtype, config_name)
        if weight.shape != dense.shape:
            cause = f"its tensors make a weight of shape {tuple(weight.shape)}; the config expects {tuple(dense.shape)}"
            raise self._layers.blame(layer, cause)
        return weight

    def _zero_bias(self, layer: str) -> list[str]:
        """AutoGPTQ stores a bias of zeros for a layer that has none."""
        files, name = self._layers.files, f"{layer}.bias"
        if name in files.entries and files.read([name])[name].any():
            raise self._layers.blame(layer, f"tensor {name} is not zero; the config expects no bias")
        return [name]

    def _reserve(self, name: str, weight: torch.Tensor, owns_ties: bool) -> None:
        """Swaps a dense weight for a buffer of the packed size, which transformers places but does not load."""
        ties: dict[str, str] = self._model.all_tied_weights_keys  # from a tied name to the name that it follows
        source = ties.get(f"{name}.weight", f"{name}.weight")
        tied = [source, *(key for key in ties if ties[key] == source)]
        stored = self._layers.files.entries
        keys = [key for key in tied if key == f"{name}.weight" or (owns_ties and key not in stored)]
        for key in keys:
            ties.pop(key, None)
        holders = [self._modules[key.removesuffix(".weight")] for key in keys]
        for module in holders:
            if is_linear(module):
                convert_to_linear(module)
            del module.weight
            size = weight.nbytes // 2 if module is holders[0] else 0
            module.register_buffer("weight", torch.empty(size, dtype=torch.float16, device="meta"), persistent=False)
            module._is_hf_initialized = True  # type: ignore[assignment]
        self._weights.append((weight, holders))
