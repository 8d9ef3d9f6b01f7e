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
from ..nn import experts
from ..nn.linear import OPTIONS, as_parameter, checked_options, convert_to_linear, is_linear
from ..nn.swiglu import fused_mlp, is_swiglu
from .source import LayerSource


class Placement(LayerSource):
    def __init__(self, layers: QuantizedLayers, table: layered_mm.Table) -> None:
        super().__init__(layers)
        self._table = table
        self._holders: list[list[str]] = []  # for each weight that is put in here, its names

    def prepare(self, model: Any) -> None:
        self.model = model
        self._restore_structure()
        super().prepare(model)
        entries = self._table.layers | self._table.weights
        listed = {self.own_name(name): name for name in self._table.layers}
        aliases = {entry["stored_as"]: name for name, entry in entries.items() if "stored_as" in entry}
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
        for keys in self._holders:
            device, weight = self.holder(keys[0]).placed.device, self.model.get_parameter(keys[0])
            if "meta" not in (device.type, weight.device.type):  # else accelerate has offloaded it
                self._give(keys, weight.to(device))
        for module in {self.holder(keys[0]) for keys in self._holders}:
            del module.placed
        super().finish()

    def _hide(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        """Until transformers has loaded: it looks in the files for what the state dict has."""
        if not any(self.holder(keys[0]).placed.is_meta for keys in self._holders):
            return
        for key in itertools.chain(*self._holders):
            state.pop(f"{prefix}{key}", None)

    def _restore_structure(self) -> None:
        self.modules = dict(self.model.named_modules(remove_duplicate=False))
        for stored in self._table.fused:
            if name := self._find(stored, is_swiglu, "gated MLP"):
                self.model.set_submodule(name, fused_mlp(self.modules[name]))
        self.modules = dict(self.model.named_modules(remove_duplicate=False))
        for stored, entry in self._table.layers.items():
            if name := self._find(stored, is_linear, "linear layer"):
                vars(convert_to_linear(self.modules[name])).update(checked_options(0, *map(entry.get, OPTIONS)))
        for stored, entry in self._table.experts.items():
            if name := self._find(stored, experts.stacks_of, "module of experts"):
                options = checked_options(0, None, *map(entry.get, experts.OPTIONS))
                self.modules[name].__dict__.update({option: options[option] for option in experts.OPTIONS})

    def _find(self, stored: str, fits: Callable[[Any], Any], kind: str) -> str | None:
        """None for a part of a head that this class leaves out."""
        name = self.own_name(stored)
        if (name is None and not is_in_a_head(stored)) or (name is not None and not fits(self.modules[name])):
            raise InvalidInputError(f"{self.files.where()}: it lists {stored}, which is no {kind} of the model")
        return name

    def _place(self, layer: str, stored: str) -> None:
        if stored not in self._table.layers and stored not in self._table.weights:
            raise self.no_layer(layer)
        keys = self._holders_of(stored)
        if not keys:
            if not is_in_a_head(stored):
                raise self.no_layer(layer)
            return
        if layer in self.layers.tensors:
            with torch.device("cpu"):  # transformers builds the model with meta as the default
                weight: Tensor = self.layers.read(layer, self._dtype_of(keys[0]), stored)
            self.check_shape(layer, weight, self.shapes[keys[0]])
        elif (key := f"{layer}.weight") in self.files.entries:
            weight = self.files.read([key])[key].to(self._dtype_of(keys[0]), copy=True)
        else:
            raise InvalidInputError(f"{self.files.where()}: tensor {key} is missing; its table expects it for {stored}")
        for key in keys:
            self.model.all_tied_weights_keys.pop(key, None)
            self.element_sizes[key] = weight.nbytes / max(weight.numel(), 1)
            # transformers must still fill a module's own buffers, such as the scale of Gemma's embedding.
            if {name for name, _ in self.holder(key).named_buffers()} <= {"placed"}:
                self.holder(key)._is_hf_initialized = True
        self._give(keys, weight)
        # transformers gives this memory when it has loaded the rest, and where `device_map` says.
        self.holder(keys[0]).register_buffer("placed", torch.empty(0, device="meta"), persistent=False)
        self._holders.append(keys)

    def _holders_of(self, stored: str) -> list[str]:
        """The names of a weight: by the table, or by the config where that has none."""
        suffix, entries = (
            ("", self._table.weights) if stored in self._table.weights else (".weight", self._table.layers)
        )
        entry = Settings(entries[stored], f"{self.files.where()}: layer {stored}")
        keys: list[Any] = [self.own_key(name + suffix) for name in (stored, *entry.names("tied"))]
        ties: dict[Any, str] = self.model.all_tied_weights_keys  # from a tied name to the name that it follows
        if "tied" not in entry.values:
            source = ties.get(keys[0], keys[0])
            keys += [
                key for key in (source, *(key for key in ties if ties[key] == source)) if key not in self.files.entries
            ]
        return [key for key in dict.fromkeys(keys) if key in self.shapes]

    def _give(self, keys: list[str], weight: Tensor) -> None:
        parameter = as_parameter(weight, True)
        parameter._is_hf_initialized = True  # type: ignore[attr-defined]
        for key in keys:
            setattr(self.holder(key), key.rpartition(".")[2], parameter)

    def _dtype_of(self, key: str) -> torch.dtype:
        """Some models keep a few modules in float32."""
        model, dtype = self.model, self.model.get_parameter(key).dtype
        plan = model.dtype_plan if getattr(model, "dtype_plan", None) else {}
        if hasattr(model, "_get_dtype_plan"):
            plan = model._get_dtype_plan(dtype)
        return next((plan[glob] for glob in plan if re.search(glob.replace("*", ".*"), key)), dtype)


def is_in_a_head(name: str) -> bool:
    """Rather than in one of a model's numbered layers."""
    return not any(map(str.isdigit, name.split(".")))
