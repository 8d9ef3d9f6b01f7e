"""Another producer's checkpoint in safetensors, where a quantized layer is a few tensors under its name."""

import functools
import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from ...checkpoints.layers import QuantizedLayers
from ...errors import InvalidInputError
from ...nn.calibration import with_calibration
from ...nn.experts import named_stacks
from ...nn.weights import is_transposed
from ..experts import joined
from .reading import Lazy, Names, Reading, StoredWeight, check_shape, dense_part

_EXPERT = re.compile(r"experts\.(\d+)\.\w+$")


def read(layers: QuantizedLayers, model: Any) -> Reading:
    names = Names(model)
    reading, stacks = dense_part(layers, names), _stacks(layers, names)
    for key, pieces in stacks.items():
        for layer in pieces:
            reading.rest.pop(f"{layer}.weight", None)
            _drop_bias(reading, layer)
        nbytes = sum(map(layers.nbytes, pieces)) if layers.tensors.keys() >= set(pieces) else None
        stack = functools.partial(_stack, layers, names, key, pieces)
        reading.weights.append(StoredWeight([key], stack, nbytes, f"{layers.files.where()}: {key}"))

    stacked = {layer for pieces in stacks.values() for layer in pieces}
    for layer in (layer for layer in layers.tensors if layer not in stacked):
        own = names.key(f"{names.stored_module(layer)}.weight") or names.key(names.renamed(layer))
        stored = f"{layer}.weight" if own is None or own.endswith(".weight") else own
        weight = functools.partial(_weight, layers, names, layer, own)
        if own and own.endswith(".weight") and getattr(names.holder(own), "bias", None) is None:
            _drop_bias(reading, layer)
        if own is None or any(rule.rename_source_key(names.renamed(stored))[1] for rule in names.converters):
            reading.rest[stored] = Lazy(functools.partial(weight, model.config.dtype))  # transformers joins or cuts it
        else:
            reading.weights.append(
                StoredWeight([own], weight, layers.nbytes(layer), f"{layers.where(layer)}: its weight")
            )
    reading.changes += _calibration(layers, names, {x: key for key, pieces in stacks.items() for x in pieces})
    return reading


def _calibration(layers: QuantizedLayers, names: Names, stacks: dict[str, str]) -> list[tuple[str, Any]]:
    """An expert's tensors go to the module of experts, with its number and its layer's name in their suffixes."""
    found: dict[str, dict[str, Any]] = defaultdict(dict)
    for layer in layers.tensors:
        if module := stacks[layer].rpartition(".")[0] if layer in stacks else names.stored_module(layer):
            tensors, config = layers.calibration(layer, [layer, names.renamed_layer(layer), module])
            prefix = ".".join([*layer.split(".")[-2:], ""]) if layer in stacks else ""
            for suffix, tensor in tensors.items():
                found[module].setdefault("calibration", {})[prefix + suffix] = tensor
            found[module] |= {"calibration_config": config} if config else {}
    for name, (stored, suffix) in layers.cache_calibration().items():
        if module := names.stored_module(stored):
            found[module].setdefault("calibration", {})[suffix] = layers.files.read(name)
    found[""] |= {"kv_cache_scheme": layers.method.kv_cache_scheme} if layers.method.kv_cache_scheme else {}
    return [(name, functools.partial(with_calibration, attributes)) for name, attributes in found.items()]


def _stacks(layers: QuantizedLayers, names: Names) -> dict[str, list[str]]:
    """The layers of each stack of a module with a quantized expert. The model's own rules say where each one goes."""
    stacks: dict[str, dict[tuple[int, int], str]] = defaultdict(dict)  # by the expert, and the place among its rows
    dense = (key.removesuffix(".weight") for key in layers.dense_names() if key.endswith(".weight"))
    known = named_stacks(names.model)
    for layer in (*layers.tensors, *dense):
        if found := _EXPERT.search(layer):
            for rule in names.converters:
                target, pattern = rule.rename_source_key(names.renamed(f"{layer}.weight"))
                if pattern is not None and (key := names.key(target)) in known:
                    stacks[str(key)][int(found[1]), rule.source_patterns.index(pattern)] = layer
                    break
    ours = {known[key] for key, pieces in stacks.items() if layers.tensors.keys() & pieces.values()}
    stacks = {key: pieces for key, pieces in stacks.items() if known[key] in ours}
    for key, pieces in stacks.items():
        count, parts = names.shapes[key][0], 2 if key.endswith("gate_up_proj") else 1
        if odd := pieces.keys() ^ {(expert, part) for expert in range(count) for part in range(parts)}:
            raise InvalidInputError(
                f"{layers.files.where()}: {key} lacks a layer of expert {min(odd)[0]}, or has no such expert; "
                f"the config expects {count}"
            )
    return {key: [pieces[place] for place in sorted(pieces)] for key, pieces in stacks.items()}


def _drop_bias(reading: Reading, layer: str) -> None:
    """AutoGPTQ stores zeros for a layer that has none."""
    if (bias := reading.rest.pop(name := f"{layer}.bias", None)) is not None and bias.read().any():
        raise InvalidInputError(f"{reading.files.where([name])}: tensor {name} is not zero; the config expects no bias")


def _weight(layers: QuantizedLayers, names: Names, layer: str, key: str | None, dtype: torch.dtype) -> Tensor:
    if key is None:
        return layers.read(layer, [layer], dtype)
    kind = "Embedding" if isinstance(names.holder(key), nn.Embedding) else "Linear"
    weight = layers.read(layer, [layer, key.removesuffix(".weight")], dtype, kind)
    return weight.mT if is_transposed(names.holder(key)) else weight


def _stack(layers: QuantizedLayers, names: Names, key: str, pieces: list[str], dtype: torch.dtype) -> Tensor:
    transposed, (count, *matrix) = is_transposed(names.holder(key)), names.shapes[key]
    (n, k), matrices = reversed(matrix) if transposed else matrix, list[Tensor]()
    for layer in pieces:
        if layer in layers.tensors:
            matrices.append(layers.read(layer, [layer, names.renamed_layer(layer)], dtype))
        else:
            matrices.append(layers.files.read(f"{layer}.weight").to(dtype))
        check_shape(f"{layers.where(layer)}: its weight", matrices[-1].shape, (n * count // len(pieces), k))
    stack = joined(f"{layers.files.where()}: {key}", matrices, count)
    return stack.mT if transposed else stack
