"""The tensors of an export, and the scheme that each layer is written in."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from ...checkpoints.formats.compressed_tensors.writing import Group, calibrated_suffixes, input_activations, write
from ...errors import InvalidInputError
from ...nn.divided import Divided
from ...nn.experts import named_stacks, stacks_of
from ...nn.libraries import was_conv1d
from ...nn.linear import Linear
from ...nn.names import mixture_of
from ...quant.parts import Parts
from ...tensor.subclass import QuantizedTensor, parts_of

_AROUND_BLOCKS = re.compile(r"pooler|projector|connector|\bhead\b|(text|visual)_projection")
_NVFP4_INPUTS = {
    "num_bits": 4, "type": "float", "symmetric": True, "dynamic": "local", "strategy": "tensor_group", "group_size": 16,
    "scale_dtype": "torch.float8_e4m3fn",
}  # fmt: skip


@dataclass
class Layer:
    experts: str | None  # the model's module of routed experts that it is in, which its name may not show
    group: Group | None = None  # None if it is dense
    label: str = "dense"  # its schemes, for messages
    suffixes: tuple[str, ...] = ("weight",)  # of its tensors


@dataclass
class Contents:
    """Under the model's own names, with a layer for each packed expert."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    layers: dict[str, Layer] = field(default_factory=dict)  # linear layers and experts
    others: list[str] = field(default_factory=list)  # the keys of other matrices, which an engine may take for layers


def experts_of(layer: str) -> str | None:
    """The module of routed experts that a layer is in."""
    found = re.match(r"(.*\bexperts)\.", layer)
    return found and found[1]


def contents_of(model: Any) -> Contents:
    modules, stacks = dict(model.named_modules(remove_duplicate=False)), named_stacks(model)
    _check_modules(modules)
    linear = {f"{name}.weight": module for name, module in modules.items() if isinstance(module, nn.Linear)}
    holders, state, plain = linear | stacks, model.state_dict(keep_vars=True), _plain_layers(model, modules)
    dense = {id(x) for key, x in state.items() if key not in holders or holders[key] in plain}  # and what is tied
    contents, values, seen = Contents(), {}, set()
    rules = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightConverter)]
    for key, tensor in state.items():
        if not isinstance(tensor, QuantizedTensor):
            contents.tensors[key] = tensor.detach()
        elif id(tensor) in dense:
            if id(tensor) not in values:
                values[id(tensor)] = tensor.detach().dequantize()
            contents.tensors[key] = values[id(tensor)]
        else:
            try:
                whole = [(key.removesuffix(".weight"), parts_of(tensor))]
                for name, parts in _experts(rules, key, tensor) if key in stacks else whole:
                    own = key in stacks or id(tensor) in seen  # safetensors refuses tensors of one storage
                    _add(contents, name, parts.map(Tensor.clone) if own else parts, holders[key], experts_of(key))
            except InvalidInputError as error:
                raise InvalidInputError(f"{key} can't be written as compressed-tensors: {error}") from None
            seen.add(id(tensor))
    if not contents.layers:
        raise InvalidInputError(
            "model has no quantized layer, heads and embeddings aside; expected one after quantize_model"
        )
    for key in holders:
        if key in contents.tensors or key not in state:  # a parametrized weight has other keys
            contents.layers.setdefault(key.removesuffix(".weight"), Layer(experts_of(key)))
    contents.others = [
        key
        for key, x in model.named_parameters(remove_duplicate=False)
        if x.dim() > 1 and key not in holders and not isinstance(modules[key.rpartition(".")[0]], nn.Embedding)
    ]
    if getattr(model, "kv_cache_scheme", None):
        for name, module in modules.items():
            contents.tensors |= {f"{name}.{key}": x for key, x in _calibration(module).items() if "input_" not in key}
    return contents


def _check_modules(modules: dict[str, nn.Module]) -> None:
    for name, module in modules.items():
        if isinstance(module, Divided) or was_conv1d(module):
            raise InvalidInputError(
                f"{name} is a Conv1D or has AWQ's activation scales; compressed-tensors has neither"
            )
        if isinstance(module, Linear) and module.activation:
            raise InvalidInputError(
                f"{name} has activation={module.activation!r}; compressed-tensors has no such layer"
            )


def _plain_layers(model: Any, modules: dict[str, nn.Module]) -> set[nn.Module]:
    """Those that an engine builds dense for many models, whatever the config says."""
    models = [module for module in modules.values() if isinstance(module, PreTrainedModel)]
    plain = {head for inner in models if (head := inner.get_output_embeddings()) is not None}
    inside = {module for inner in models if inner.base_model is inner for module in inner.modules()}
    for name, module in modules.items():
        is_head = inside and module not in inside and not any(part.isdigit() for part in name.split("."))
        is_router = hasattr(modules.get(mixture_of(name)), "experts")  # type: ignore[arg-type]
        if isinstance(module, nn.Linear) and (is_head or is_router or _AROUND_BLOCKS.search(name)):
            plain.add(module)
        elif type(module).__name__ == "SiglipMLP" and any(
            size % 64 for size in module.get_parameter("fc1.weight").shape
        ):
            plain.update(module.children())  # vLLM's rule, which Gemma 3's tower falls under
    return plain


def _add(contents: Contents, name: str, parts: Parts, module: nn.Module, experts: str | None) -> None:
    scheme, label, scales = getattr(module, "activation_scheme", None), str(parts.scheme), {}
    own = _calibration(module, ".".join([*name.split(".")[-2:], ""]) if experts and stacks_of(module) else "")
    calibrated = getattr(module, "calibration_config", None)
    if not calibrated and parts.scheme.value == "e2m1" and "input_scale" in own:  # ModelOpt's, which multiplies
        calibrated, own = _NVFP4_INPUTS, {"input_global_scale": own["input_scale"].float().reciprocal().reshape(1)}
    if scheme is not None:
        inputs, label = input_activations(str(scheme)), f"{label} with {scheme} activations"
    elif inputs := calibrated or None:
        scales = {suffix: x for suffix, x in own.items() if suffix.startswith("input_")}
        label = f"{label} with the activations of its checkpoint"
        if missing := [suffix for suffix in calibrated_suffixes(inputs) if suffix not in scales]:
            raise InvalidInputError(f"its activations are calibrated, but it has no {missing[0]}; expected one")
    tensors, group = write(parts.map(Tensor.detach), inputs)
    contents.tensors |= {f"{name}.{suffix}": x for suffix, x in (tensors | scales).items()}
    contents.layers[name] = Layer(experts, group, label, (*tensors, *scales))


def _calibration(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """An expert's have a prefix. They are copies, as modules may share one."""
    stored = getattr(module, "calibration", None)
    scales = stored.items() if isinstance(stored, dict) else ()
    return {key.removeprefix(prefix): x.detach().clone() for key, x in scales if key.startswith(prefix)}


def _experts(rules: list[WeightConverter], key: str, stack: QuantizedTensor) -> Iterator[tuple[str, Parts]]:
    """Each expert's layers, under the names that the model's dense checkpoints give them."""
    module, _, attribute = key.rpartition(".")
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
            yield f"{stem}{expert}.{name}", parts.selected(0, expert).narrowed(0, place * rows, (place + 1) * rows)
