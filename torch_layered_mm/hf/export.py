"""Saves a quantized model as compressed-tensors."""

import copy
import json
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from ..checkpoints.formats.compressed_tensors.writing import write
from ..errors import InvalidInputError
from ..nn.divided import Divided
from ..nn.experts import named_stacks
from ..nn.libraries import adapters_of, was_conv1d
from ..nn.swiglu import SwiGLU, unfused_mlp
from ..quant.parts import Parts
from ..quant.scheme import Scheme
from ..tensor import quantize
from ..tensor.subclass import QuantizedTensor, parts_of
from ..torch_private import with_children


def export(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    if not isinstance(model, PreTrainedModel) or adapters_of(model):
        raise InvalidInputError(
            f"model is a {type(model).__name__}; expected a transformers model with its adapters merged"
        )
    if not isinstance(folder, str | os.PathLike) or os.path.isfile(folder):
        raise InvalidInputError(f"folder is {folder!r}; expected the path of a folder")
    plain: Any = _unfused(model)
    state, groups = _tensors(plain)
    if not groups:
        raise InvalidInputError("model has no quantized layer; expected one after quantize_model")
    plain.config = copy.deepcopy(plain.config)
    plain.config.quantization_config = _config(groups, _dense_layers(plain, groups))
    vars(plain).pop("hf_quantizer", None)
    plain.save_pretrained(folder, state_dict=state)


def check_schemes(scheme: Scheme, activation_scheme: str | None) -> None:
    """Refuses what no model could be written in, before one is loaded."""
    rows, columns = (size if size > 1 else 8 for size in scheme.block[-2:])
    sample = parts_of(quantize(torch.empty(8 * rows, 8 * columns, device="meta"), scheme))
    try:
        write(sample.with_tensors(global_scale=None, zero=None), activation_scheme)
    except InvalidInputError as error:
        raise InvalidInputError(f"a layer can't be written as compressed-tensors: {error}") from None


def _unfused(module: nn.Module) -> nn.Module:
    """A copy that shares the weights, but for those of fused MLPs."""
    if isinstance(module, SwiGLU):
        return unfused_mlp(module)
    inner = module.named_modules(remove_duplicate=False)
    return with_children(module, {name: _unfused(child) for name, child in inner if name and "." not in name})


def _tensors(model: Any) -> tuple[dict[str, Tensor], dict[str, list[str]]]:
    """The state dict, and for each entry of `config_groups`, as JSON, its layers."""
    if odd := [name for name, x in model.named_modules() if isinstance(x, Divided) or was_conv1d(x)]:
        raise InvalidInputError(f"{odd[0]} is a Conv1D or has AWQ's activation scales; compressed-tensors has neither")
    state, groups, stacks, embeddings = {}, dict[str, list[str]](), named_stacks(model), {}
    for module in model.modules():  # they are written dense, with whatever is tied to them
        if isinstance(module, nn.Embedding) and isinstance(module.weight, QuantizedTensor):
            embeddings[id(module.weight)] = module.weight.dequantize()
    for key, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, QuantizedTensor) or id(tensor) in embeddings:
            state[key] = embeddings.get(id(tensor), tensor).detach()
            continue
        activations = getattr(model.get_submodule(key.rpartition(".")[0]), "activation_scheme", None)
        try:
            plain = [(key.removesuffix(".weight"), parts_of(tensor))]
            for name, parts in _experts(model, key, tensor) if key in stacks else plain:
                tensors, group = write(parts.map(Tensor.detach), activations)
                state |= {f"{name}.{suffix}": part for suffix, part in tensors.items()}
                groups.setdefault(json.dumps(group), []).append(name)
        except InvalidInputError as error:
            raise InvalidInputError(f"{key} can't be written as compressed-tensors: {error}") from None
    return state, groups


def _experts(model: Any, key: str, stack: QuantizedTensor) -> Iterator[tuple[str, Parts]]:
    """Each expert's layers, under the names that the model's dense checkpoints give them."""
    module, _, attribute = key.rpartition(".")
    rules = (rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightConverter))
    stacking = (x for x in rules if x.target_patterns[0].endswith(f"experts.{attribute}"))
    if (rule := next((x for x in stacking if "*" in x.source_patterns[0]), None)) is None:
        raise InvalidInputError("that format has a layer for each expert, and this model's checkpoints have none")
    patterns = [pattern.replace("\\", "") for pattern in rule.source_patterns]
    # The rule may also rename the module that holds the experts.
    stem = f"{module}.".replace(rule.target_patterns[0].removesuffix(attribute), patterns[0].partition("*")[0])
    parts = parts_of(stack) if stack.k_dim == -1 else parts_of(stack).transposed()
    rows = parts.shape[1] // len(patterns)
    if parts.blocks[1] > 1 and rows % parts.blocks[1]:
        parts = parts.refined(1)
    for expert in range(parts.shape[0]):
        for place, pattern in enumerate(patterns):
            name = pattern.split(".")[-2]
            own = parts.selected(0, expert).narrowed(0, place * rows, (place + 1) * rows)
            yield f"{stem}{expert}.{name}", own.map(Tensor.clone)  # safetensors refuses views of one storage


def _dense_layers(model: nn.Module, groups: dict[str, list[str]]) -> list[str]:
    packed = {name for names in groups.values() for name in names}
    return [name for name, module in model.named_modules() if isinstance(module, nn.Linear) and name not in packed]


def _config(groups: dict[str, list[str]], dense: list[str]) -> dict[str, Any]:
    """The largest group targets every linear layer, since readers name a model's layers in their own ways."""
    largest = max(groups, key=lambda group: len(groups[group]))
    groups = {largest: [], **groups}  # transformers takes the first for experts that no group names
    entries = [
        json.loads(group) | {"targets": ["Linear"] if group == largest else names} for group, names in groups.items()
    ]
    formats = {entry["format"] for entry in entries}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": entry for index, entry in enumerate(entries)},
        "ignore": dense,
    }
