"""A checkpoint of our own. Its table restores the layers, and their weights are put in beside transformers' loader.

That also serves `from_pretrained`, which reads the files itself.
"""

import functools
import itertools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints.formats import layered_mm
from ..checkpoints.layers import QuantizedLayers
from ..checkpoints.settings import Settings
from ..errors import InvalidInputError
from ..nn.linear import OPTIONS, as_parameter, checked_options, convert_to_linear, is_linear
from ..nn.swiglu import fused_mlp, is_swiglu
from .source import Source


class Placement(Source):
    def __init__(self, layers: QuantizedLayers, table: layered_mm.Table) -> None:
        super().__init__(layers)
        self._table = table
        self._holders: list[list[str]] = []  # of each weight that is put in here

    def prepare(self, model: Any) -> None:
        self.model = model
        self._restore_structure()
        super().prepare(model)
        listed = {self.own_name(name): name for name in self._table.layers}
        aliases = {entry["stored_as"]: name for name, entry in self._table.layers.items() if "stored_as" in entry}
        ignored = [layered_mm.NOTICE]
        for layer, keys in self.layers.tensors.items():
            stored = aliases.get(layer) or listed.get(self.module_name(layer) or "") or layer
            self._place(layer, stored)
            ignored += [*keys.values(), *(f"{self.own_name(stored)}.{suffix}" for suffix in keys)]
        for alias in aliases.keys() - self.layers.tensors.keys():
            self._place(alias, aliases[alias])
            ignored.append(f"{alias}.weight")
        self.ignore(ignored)
        self._hiding = model.register_state_dict_post_hook(functools.partial(self._hide))

    def finish(self) -> None:
        self._hiding.remove()
        for names in self._holders:
            module = self.modules[names[0]]
            device = module.placed.device
            del module.placed
            if "meta" not in (device.type, module.weight.device.type):  # else accelerate has offloaded it
                self._give(names, module.weight.to(device))
        super().finish()

    def _hide(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        """transformers looks in the files for what the state dict has."""
        for name in itertools.chain(*self._holders):
            state.pop(f"{prefix}{name}.weight", None)

    def _restore_structure(self) -> None:
        self.modules = dict(self.model.named_modules(remove_duplicate=False))
        for stored in self._table.fused:
            if name := self._find(stored, is_swiglu, "gated MLP"):
                self.model.set_submodule(name, fused_mlp(self.modules[name]))
        self.modules = dict(self.model.named_modules(remove_duplicate=False))
        for stored, entry in self._table.layers.items():
            if name := self._find(stored, is_linear, "linear layer"):
                vars(convert_to_linear(self.modules[name])).update(checked_options(0, *map(entry.get, OPTIONS)))

    def _find(self, stored: str, fits: Callable[[Any], bool], kind: str) -> str | None:
        """None for a part of a head that this class leaves out."""
        name = self.own_name(stored)
        if (name is None and not is_in_a_head(stored)) or (name is not None and not fits(self.modules[name])):
            raise InvalidInputError(f"{self.files.where()}: it lists {stored}, which is no {kind} of the model")
        return name

    def _place(self, layer: str, stored: str) -> None:
        if stored not in self._table.layers:
            raise self.no_layer(layer)
        names = self._holders_of(stored)
        if not names:
            return
        self.check_holder(layer, names[0])
        if layer in self.layers.tensors:
            weight = self.read(layer, names[0], stored, self._dtype_of(names[0]))
        elif (key := f"{layer}.weight") in self.files.entries:
            weight = self.files.read([key])[key].to(self._dtype_of(names[0]), copy=True)
        else:
            raise InvalidInputError(f"{self.files.where()}: tensor {key} is missing; its table expects it for {stored}")
        for name in names:
            self.model.all_tied_weights_keys.pop(f"{name}.weight", None)
            self.element_sizes[f"{name}.weight"] = weight.nbytes / max(weight.numel(), 1)
            self.modules[name]._is_hf_initialized = True
        self._give(names, weight)
        self.modules[names[0]].register_buffer(
            "placed", torch.empty(0), persistent=False
        )  # goes where `device_map` says
        self._holders.append(names)

    def _holders_of(self, stored: str) -> list[str]:
        """The modules that share a layer's weight: by the table, or by the config where that names none."""
        entry = Settings(self._table.layers[stored], f"{self.files.where()}: layer {stored}")
        names = [self.own_name(name) for name in (stored, *entry.names("tied"))]
        ties: dict[str, str] = self.model.all_tied_weights_keys  # from a tied name to the name that it follows
        if "tied" not in entry.values:
            source = ties.get(f"{names[0]}.weight", f"{names[0]}.weight")
            keys = [source, *(key for key in ties if ties[key] == source)]
            names += [key.removesuffix(".weight") for key in keys if key not in self.files.entries]
        return [name for name in dict.fromkeys(names) if name in self.modules]

    def _give(self, names: list[str], weight: Tensor) -> None:
        parameter = as_parameter(weight, True)
        parameter._is_hf_initialized = True  # type: ignore[attr-defined]
        for name in names:
            self.modules[name].weight = parameter

    def _dtype_of(self, name: str) -> torch.dtype:
        """Some models keep a few modules in float32."""
        model, dtype = self.model, self.modules[name].weight.dtype
        plan = model.dtype_plan if getattr(model, "dtype_plan", None) else {}
        if hasattr(model, "_get_dtype_plan"):
            plan = model._get_dtype_plan(dtype)
        return next((plan[glob] for glob in plan if re.search(glob.replace("*", ".*"), f"{name}.weight")), dtype)


def is_in_a_head(name: str) -> bool:
    """Rather than in one of a model's numbered layers."""
    return not any(map(str.isdigit, name.split(".")))
