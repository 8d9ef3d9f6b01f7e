"""What a reader finds in a checkpoint. It changes nothing itself, and reads no weight yet."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming

from ...checkpoints.files import Files
from ...checkpoints.layers import QuantizedLayers
from ...errors import InvalidInputError
from ...nn.divided import Divided
from ...nn.experts import stacks_of
from ...nn.libraries import is_conv1d


@dataclass
class Lazy:
    """Stands for a tensor as a safetensors slice does, so that transformers reads one at a time."""

    read: Callable[[], Tensor]
    dtype_name: str = "F32"  # transformers casts only floats

    def __getitem__(self, index: Any) -> Tensor:
        return self.read() if index is ... else self.read()[index]

    def get_dtype(self) -> str:
        return self.dtype_name

    def get_shape(self) -> list[int]:
        return list(self.read().shape)  # only sharding asks


class StoredWeight(NamedTuple):
    keys: list[str]  # the model's own names for it
    read: Callable[[torch.dtype], Tensor]  # as the parameter lies, and packed if it is stored so
    nbytes: int | None  # once it is read, if that is known
    where: str  # what an error blames


@dataclass
class Reading:
    files: Files
    weights: list[StoredWeight] = field(default_factory=list)
    rest: dict[str, Lazy] = field(default_factory=dict)  # by their stored names, which transformers maps to its own
    changes: list[tuple[str, Callable[[Any], nn.Module]]] = field(default_factory=list)  # each replaces a module


ReadFunction = Callable[[Any], Reading]


class Names:
    """The model's own names for what the files hold. It may have another head than the stored model had."""

    def __init__(self, model: Any) -> None:
        self.model, self.modules = model, dict[str, Any](model.named_modules(remove_duplicate=False))
        self.shapes = {key: x.shape for key, x in model.named_parameters(remove_duplicate=False)}
        rules = get_model_conversion_mapping(model)
        self.renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self.converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

    def renamed(self, key: str) -> str:
        return functools.reduce(lambda key, rule: rule.rename_source_key(key)[0], self.renamings, key)

    def renamed_layer(self, layer: str) -> str:
        return self.renamed(f"{layer}.weight").removesuffix(".weight")

    def stored_module(self, stored: str) -> str | None:
        """For a name in the files, which transformers may have renamed as it saved."""
        return self.module(self.renamed_layer(stored)) or self.module(stored)

    def module(self, name: str) -> str | None:
        prefix = f"{self.model.base_model_prefix}."
        return next((each for each in (name, prefix + name, name.removeprefix(prefix)) if each in self.modules), None)

    def key(self, key: str) -> str | None:
        module, _, attribute = key.rpartition(".")
        return own if (own := f"{self.module(module)}.{attribute}") in self.shapes else None

    def holder(self, key: str) -> Any:
        return self.modules[key.rpartition(".")[0]]


def lazy(files: Files, names: Iterable[str]) -> dict[str, Lazy]:
    return {name: Lazy(functools.partial(files.read, name), files.entries[name].dtype) for name in names}


def dense_part(layers: QuantizedLayers, names: Names) -> Reading:
    """Of a checkpoint in safetensors: all but the quantized layers, and the activations that AWQ has scaled."""
    reading = Reading(layers.files, rest=lazy(layers.files, layers.dense_names()))
    for key in reading.rest:
        name = names.stored_module(key.removesuffix(".scales")) if key.endswith(".scales") else None
        if name and not [*names.modules[name].parameters(), *names.modules[name].children()]:
            scales = torch.empty(layers.files.entries[key].shape, device="meta")
            reading.changes.append((name, functools.partial(Divided, scales=scales)))
    return reading


def takes_packed(module: nn.Module) -> bool:
    """A router, for one, doesn't. Llama 4's experts lack the experts interface, but only give their stacks to `bmm`."""
    is_layer = isinstance(module, nn.Linear | nn.Embedding) or is_conv1d(module)
    return is_layer or bool(stacks_of(module)) or type(module).__name__ == "Llama4TextExperts"


def no_layer(layers: QuantizedLayers, layer: str, model: nn.Module) -> InvalidInputError:
    return InvalidInputError(
        f"{layers.where(layer)}: it is quantized, but is no linear layer of {type(model).__name__}"
    )


def check_shape(where: str, given: Iterable[int], expected: Iterable[int]) -> None:
    if (given := tuple(given)) != (expected := tuple(expected)):
        raise InvalidInputError(f"{where} has shape {given}; the config expects {expected}")


def is_in_a_head(name: str) -> bool:
    """Rather than in one of a model's numbered layers."""
    return not any(map(str.isdigit, name.split(".")))
