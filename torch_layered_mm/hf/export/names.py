"""The names that a layer goes by: in the model, in the saved files, and in the model's original checkpoints."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, revert_weight_conversion

from ...errors import InvalidInputError
from .tensors import Contents

Spelling = dict[str, str]  # from a layer's own name


def saving_rules(model: Any) -> list[Any]:
    """Those that `save_pretrained` is to undo. Engines know the original layout, whatever this model came from."""
    used = [rule.source_patterns for rule in getattr(model, "_weight_conversions", None) or ()]

    def applies(rule: Any) -> bool:
        # Only loading tells whether checkpoints have an optional prefix. A vision tower has one `vision_model`.
        if type(rule).__name__ != "PrefixChange" or rule.source_patterns in used:
            return True
        return "vision_model" in rule.source_patterns[0] and rule.scope_prefix != "vision_model"

    return list(filter(applies, get_model_conversion_mapping(model, add_legacy=False)))


def spellings(model: Any, contents: Contents) -> list[Spelling]:
    """transformers matches the config against the model's names, and the engines against the checkpoints'."""
    keys = {name: f"{name}.{layer.suffixes[0]}" for name, layer in contents.layers.items()}
    keys |= {name: name for name in keys.keys() & contents.tensors.keys()}  # a dense stack has no suffix
    keys |= {key.removesuffix(".weight"): key for key in contents.others}
    found = [{name: name for name in keys}]
    _check_saved_whole(model, contents)
    for rules in (model._weight_conversions, get_model_conversion_mapping(model, add_legacy=False)):
        converters = _converters(rules)
        for own in (keys, {name: _converted(converters, key) or key for name, key in keys.items()}):
            stored = _renamed(model, rules, [*contents.tensors, *own.values()])
            found.append({name: _layer_of(stored[key], name, keys[name]) for name, key in own.items()})
    return [spelling for index, spelling in enumerate(found) if spelling not in found[:index]]


def _layer_of(stored: str, name: str, key: str) -> str:
    return stored.removesuffix(key.removeprefix(name) or ".weight")


def _check_saved_whole(model: Any, contents: Contents) -> None:
    """The rules are made for dense weights, and would spoil the tensors of a packed one."""
    converters = _converters(model._weight_conversions)
    stored = _renamed(model, model._weight_conversions, contents.tensors)
    for name, layer in contents.layers.items():
        if layer.group is None:
            continue
        keys = {suffix: f"{name}.{suffix}" for suffix in layer.suffixes}
        homes = {stored[key].removesuffix(f".{suffix}") for suffix, key in keys.items()}
        if len(homes) > 1 or any(_converted(converters, x) for key in keys.values() for x in (key, stored[key])):
            raise InvalidInputError(
                f"{name} can't be written as compressed-tensors: this model's checkpoints join, cut or rearrange "
                "that layer's weight; expected it dense, as modules_to_not_convert leaves it"
            )


def _converters(rules: list[Any]) -> list[Any]:
    return [rule.reverse_transform() for rule in rules if isinstance(rule, WeightConverter)]


def _converted(converters: list[Any], key: str) -> str | None:
    """The first key that saving makes of it, if saving changes more than its name."""
    results = (rule.rename_source_key(key) for rule in converters)
    return next((renamed.replace("*", "0") for renamed, match in results if match is not None), None)


def _renamed(model: Any, rules: list[Any], keys: Iterable[str]) -> dict[str, str]:
    """transformers is asked, with a number in place of each tensor, as its releases apply rules in different orders."""
    own = list(dict.fromkeys(keys))
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    stand_in: Any = SimpleNamespace(_weight_conversions=renamings, config=model.config)
    numbers = dict(zip(own, torch.arange(len(own), device="cpu"), strict=True))
    stored = revert_weight_conversion(stand_in, numbers) if renamings else numbers
    return {key: key for key in own} | {own[int(number)]: key for key, number in stored.items()}
