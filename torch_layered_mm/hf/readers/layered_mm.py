"""A checkpoint of our own, whose table restores the layers."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from ...checkpoints.files import Files
from ...checkpoints.formats import layered_mm
from ...checkpoints.layers import QuantizedLayers
from ...checkpoints.settings import Settings
from ...errors import InvalidInputError
from ...nn import experts
from ...nn.calibration import from_json, with_calibration
from ...nn.linear import OPTIONS, checked_options, convert_to_linear, is_linear
from ...nn.swiglu import fused_mlp, is_swiglu
from .reading import Names, Reading, StoredWeight, dense_part, is_in_a_head, no_layer


def read(files: Files, model: Any) -> Reading:
    table, names = layered_mm.read_table(files), Names(model)
    layers = QuantizedLayers(files, table.method)
    reading = dense_part(layers, names)
    reading.rest.pop(layered_mm.NOTICE, None)
    reading.changes += _changes(table, names, files.where())

    entries = table.layers | table.weights
    aliases = {entry["stored_as"]: name for name, entry in entries.items() if "stored_as" in entry}
    by_own_name = {names.module(name): name for name in table.layers}
    for layer in dict.fromkeys([*layers.tensors, *aliases]):
        name = aliases.get(layer) or by_own_name.get(names.stored_module(layer) or "") or layer
        keys = _keys(name, table, names, files) if name in entries else []
        if not keys and (name not in entries or not is_in_a_head(name)):
            raise no_layer(layers, layer, model)
        where, dense = f"{layers.where(layer)}: its weight", reading.rest.pop(f"{layer}.weight", None)
        if layer in layers.tensors:
            weight = StoredWeight(keys, functools.partial(layers.read, layer, [name]), layers.nbytes(layer), where)
        elif dense is not None:  # it was stored apart, or transformers would have joined it with a packed one
            weight = StoredWeight(keys, functools.partial(lambda lazy, dtype: lazy.read(), dense), None, where)
        else:
            raise InvalidInputError(
                f"{files.where()}: tensor {layer}.weight is missing; its table expects it for {name}"
            )
        if keys:
            reading.weights.append(weight)
        else:
            warnings.warn(f"{type(model).__name__} has no use for {name}", stacklevel=2)
    return reading


def _changes(table: layered_mm.Table, names: Names, where: str) -> list[tuple[str, Any]]:
    """`names` learns of the layers that fusing makes."""
    changes: list[tuple[str, Any]] = []

    def find(stored: str, fits: Callable[[Any], Any], kind: str) -> str | None:
        """None for a part of a head that this class leaves out."""
        name = names.module(stored)
        if (name is None and not is_in_a_head(stored)) or (name is not None and not fits(names.modules[name])):
            raise InvalidInputError(f"{where}: it lists {stored}, which is no {kind} of the model")
        return name

    for stored in table.fused:
        if name := find(stored, is_swiglu, "gated MLP"):
            changes.append((name, fused_mlp))
            names.modules[f"{name}.swiglu_proj"] = names.modules[name].gate_proj
            names.shapes[f"{name}.swiglu_proj.weight"] = names.shapes[f"{name}.gate_proj.weight"]
    for stored, entry in table.layers.items():
        if name := find(stored, is_linear, "linear layer"):
            changes += (name, convert_to_linear), (name, functools.partial(_with_options, entry, OPTIONS))
    for stored, entry in table.experts.items():
        if name := find(stored, experts.stacks_of, "module of experts"):
            changes.append((name, functools.partial(_with_options, entry, experts.OPTIONS)))
    for stored, entry in table.calibration.items():
        try:
            attributes = from_json(entry)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InvalidInputError(
                f"{where}: the calibration of {stored or 'the model'} is damaged: {error}"
            ) from None
        if (name := stored and names.module(stored)) is not None:
            changes.append((name, functools.partial(with_calibration, attributes)))
    return changes


def _with_options(entry: dict[str, Any], options: tuple[str, ...], module: nn.Module) -> nn.Module:
    checked = checked_options(0, **{option: entry.get(option) for option in options})
    vars(module).update({option: checked[option] for option in options})
    return module


def _keys(name: str, table: layered_mm.Table, names: Names, files: Files) -> list[str]:
    """The names of a weight: by the table, or by the config where that has none."""
    suffix, entries = ("", table.weights) if name in table.weights else (".weight", table.layers)
    entry = Settings(entries[name], f"{files.where()}: layer {name}")
    keys: list[Any] = [names.key(each + suffix) for each in (name, *entry.names("tied"))]
    if "tied" not in entry.values:
        ties = names.model.all_tied_weights_keys  # from a tied name to the name that it follows
        source = ties.get(keys[0], keys[0])
        keys += [key for key in (source, *(key for key in ties if ties[key] == source)) if key not in files.entries]
    return [key for key in dict.fromkeys(keys) if key in names.shapes]
