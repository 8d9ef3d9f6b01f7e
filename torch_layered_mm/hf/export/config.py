"""The `quantization_config`, which has to give each layer its scheme under whatever name a reader has for it."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ...nn.fusing import fused_layers
from .names import Spelling
from .tensors import Contents, experts_of

# An engine asks about the first expert, under names of its own.
_EXPERT_LAYERS = "gate_proj", "up_proj", "down_proj", "w1", "w3", "w2"
# SGLang has one attention for all vision towers.
_IN_TOWERS = {"out_proj": "proj", "qkv": "qkv_proj"}


def quantization_config(contents: Contents, spellings: list[Spelling], root: str | None) -> dict[str, Any]:
    """One group targets every linear layer, since readers name a model's layers in their own ways.

    `root` is given where engines put a prefix of their own in its place.
    """
    groups: dict[str, list[str]] = {}
    for name, layer in contents.layers.items():
        if layer.group is not None:
            groups.setdefault(json.dumps(layer.group, sort_keys=True), []).append(name)
    # transformers takes the first group for the experts.
    first = max(groups, key=lambda group: (sum(map(bool, map(experts_of, groups[group]))), len(groups[group])))
    packed = {name for names in groups.values() for name in names}
    entries = [json.loads(first) | {"targets": ["Linear"]}]
    entries += [
        json.loads(x) | {"targets": _named(names, spellings, root)} for x, names in groups.items() if x != first
    ]
    dense = [name for name in spellings[0] if name not in packed]
    formats = {entry["format"] for entry in entries}
    if any(x.experts and x.group and x.group["format"] == "pack-quantized" for x in contents.layers.values()):
        formats = {"pack-quantized"}  # SGLang asks the whole config for that of its experts; a group's own still holds
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": entry for index, entry in enumerate(entries)},
        "ignore": _named(dense, spellings, root) + _dense_modules(dense, packed, spellings),
    }


def _named(layers: list[str], spellings: list[Spelling], root: str | None) -> list[str]:
    """Every name of theirs, and of what the engines make of them, that no other layer has."""
    ours = set(layers)
    taken = {other for spelling in spellings for name, other in spelling.items() if name not in ours}
    names = [*layers]
    for spelling in spellings:
        spelt = [spelling[name] for name in layers]
        names += [name for name in (*spelt, *_in_engines(spelt)) if name not in taken]
    if root is not None:
        others = {*taken, *_in_engines(list(taken))}
        ends = {name.removeprefix(parent) for name in others for parent in _parents(name)}
        bare = [name.removeprefix(root) for name in names]
        names += [rf"re:.*\.{re.escape(name)}$" for name in bare if "." in name and name not in ends]
    return list(dict.fromkeys(names))


def _in_engines(names: list[str]) -> Iterator[str]:
    for _, wholes in fused_layers(name for name in names if not experts_of(name)):
        yield from wholes  # SGLang tries the class `Linear` before a fused layer's shards
        yield from (name.replace(".self.", ".output.") for name in wholes)  # as vLLM names BERT's
    for experts in filter(None, dict.fromkeys(map(experts_of, names))):
        yield from (f"{experts}.0.{name}" for name in _EXPERT_LAYERS)
    for stem, _, last in (name.rpartition(".") for name in names):
        if last in _IN_TOWERS:
            yield f"{stem}.{_IN_TOWERS[last]}"


def _dense_modules(dense: list[str], packed: set[str], spellings: list[Spelling]) -> list[str]:
    """A pattern for each largest module without a packed layer. It holds however an engine arranges the inside."""
    mixed = {parent for spelling in spellings for name in packed for parent in _parents(spelling[name])}
    names = (spelling[name] for spelling in spellings for name in dense)
    largest = (next((parent for parent in _parents(name) if parent not in mixed), None) for name in names)
    return [f"re:{re.escape(parent)}.*" for parent in dict.fromkeys(largest) if parent]


def _parents(name: str) -> list[str]:
    """From the outermost, each with its dot."""
    return [name[: dot.end()] for dot in re.finditer(r"\.", name)]
