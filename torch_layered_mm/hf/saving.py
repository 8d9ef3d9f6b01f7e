"""A model as the tensors and the metadata that `save_pretrained` stores."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from ..checkpoints.formats import layered_mm
from ..nn import experts
from ..nn.calibration import as_json
from ..nn.divided import Divided
from ..nn.libraries import was_conv1d
from ..nn.linear import Linear
from ..nn.swiglu import SwiGLU
from ..tensor.subclass import QuantizedTensor


def needs_our_format(model: nn.Module) -> bool:
    """Whether transformers' own would lose something of it."""

    def differs(module: Any) -> bool:
        if as_json(module):
            return True
        if isinstance(module, Linear):
            return bool(module._options()) or was_conv1d(module)
        return isinstance(module, SwiGLU | Divided) or bool(experts.stacks_of(module) and experts.options_of(module))

    return any(isinstance(x, QuantizedTensor) for x in model.parameters()) or any(map(differs, model.modules()))


def flatten(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    modules = dict(model.named_modules(remove_duplicate=False))
    layers: dict[str, dict[str, Any]] = {
        name: module._options() for name, module in modules.items() if isinstance(module, Linear)
    }
    state = model.state_dict(keep_vars=True)
    holders: dict[int, list[str]] = {}
    for key, tensor in state.items():
        holders.setdefault(id(tensor), []).append(key)

    tensors = {
        key: x.detach() if isinstance(x, Tensor) else x
        for key, x in state.items()
        if not isinstance(x, QuantizedTensor)
    }
    packed: dict[str, dict[str, Tensor]] = {}
    weights: dict[str, dict[str, Any]] = {}
    for keys in holders.values():
        if isinstance(weight := state[keys[0]], QuantizedTensor):
            names = sorted((key.removesuffix(".weight") for key in keys), key=lambda name: name not in layers)
            parts, entry = layered_mm.write(weight)
            if names[0] in layers:
                packed[names[0]] = parts
                layers[names[0]] |= entry | {"tied": names[1:]}
            else:  # under its own name, transformers would unstack experts
                keeps_name = isinstance(modules.get(names[0]), nn.Embedding) and not _is_renamed(model, keys[0])
                alias = names[0] if keeps_name else f"{layered_mm.METHOD}.{len(weights)}"
                weights[keys[0]] = entry | {"tied": keys[1:], "stored_as": alias}
                tensors |= {f"{alias}.{suffix}": part for suffix, part in parts.items()}

    for index, name in enumerate(_mangled(model, packed, layers), len(weights)):
        layers[name]["stored_as"] = f"{layered_mm.METHOD}.{index}"
        packed[name] = packed.get(name) or {"weight": tensors.pop(f"{name}.weight")}
    for name, parts in packed.items():
        tensors |= {f"{layers[name].get('stored_as', name)}.{suffix}": part for suffix, part in parts.items()}
    tensors[layered_mm.NOTICE] = torch.zeros(1)
    fused = [name for name, module in modules.items() if isinstance(module, SwiGLU)]
    options = {name: experts.options_of(module) for name, module in modules.items() if experts.stacks_of(module)}
    carried = {name: as_json(module) for name, module in modules.items()}
    sections = {"experts": options, "calibration": carried}
    sections = {title: {name: own for name, own in section.items() if own} for title, section in sections.items()}
    return tensors, layered_mm.write_table(layers=layers, fused=fused, weights=weights, **sections)


def _saving_rules(model: Any) -> list[Any]:
    rules = getattr(model, "_weight_conversions", None)
    return [
        rule.reverse_transform()
        for rule in (get_model_conversion_mapping(model, add_legacy=False) if rules is None else rules)
    ]


def _is_renamed(model: Any, key: str) -> bool:
    return any(rule.rename_source_key(key)[1] for rule in _saving_rules(model))


def _mangled(model: Any, packed: dict[str, dict[str, Tensor]], layers: Iterable[str]) -> list[str]:
    """The layers whose tensors transformers would join, cut or rename apart on saving, to undo its loading."""
    rules = _saving_rules(model)

    def is_mangled(name: str) -> bool:
        for rule in rules:
            renamed = {suffix: rule.rename_source_key(f"{name}.{suffix}") for suffix in packed.get(name, ("weight",))}
            if not isinstance(rule, WeightRenaming) and any(match for _, match in renamed.values()):
                return True
            if len({key.removesuffix(f".{suffix}") for suffix, (key, _) in renamed.items()}) > 1:
                return True
        return False

    # A dense layer that would be joined with a packed one must stay apart too.
    return list(filter(is_mangled, layers)) if any(map(is_mangled, packed)) else []
