"""This package's own safetensors format: plain tensors, and a table of the layers in each file's metadata."""

import json
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import InvalidInputError
from ..nn.linear import OPTIONS, Linear, checked_options
from ..nn.swiglu import SwiGLU
from ..tensor.parts import TENSORS
from ..tensor.subclass import QuantizedTensor, parts_of, wrap
from .files import TensorFiles
from .methods import Layout, Method, Settings

METHOD = "layered_mm"
FORMAT_VERSION = 1

_SUFFIXES = {"codes": "weight", **{part: f"weight_{part}" for part in TENSORS[1:]}}


class Table(NamedTuple):
    method: Method
    options: dict[str, dict[str, Any]]  # of each `Linear`
    fused: list[str]


def flatten(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A model's tensors, all plain, and the metadata that `read_table` needs."""
    modules = dict(model.named_modules(remove_duplicate=False))
    layers: dict[str, dict[str, Any]] = {
        name: module._options() for name, module in modules.items() if isinstance(module, Linear)
    }
    state = model.state_dict(keep_vars=True)
    tensors, stored = {}, set()
    for key, tensor in state.items():
        name = key.removesuffix(".weight")
        if not isinstance(tensor, QuantizedTensor):
            tensors[key] = tensor.detach() if isinstance(tensor, Tensor) else tensor
        elif name in layers and id(tensor) not in stored:
            stored.add(id(tensor))
            parts = [part for part in TENSORS if getattr(tensor, part) is not None]
            layers[name].update(scheme=str(tensor.scheme), dim=tensor.k_dim, parts=parts)
            tensors.update({f"{name}.{_SUFFIXES[part]}": getattr(tensor, part).detach() for part in parts})
            # With a leading 1 the codes fit no dense layer, so a reader that doesn't know the format fails at once.
            tensors[key] = tensors[key][None]
    for key, tensor in state.items():
        if isinstance(tensor, QuantizedTensor) and id(tensor) not in stored:
            raise InvalidInputError(f"{key} is a QuantizedTensor outside a Linear; expected quantize_model's layers")
    fused = [name for name, module in modules.items() if isinstance(module, SwiGLU)]
    return tensors, {METHOD: json.dumps({"format_version": FORMAT_VERSION, "layers": layers, "fused": fused})}


def read_table(files: TensorFiles) -> Table:
    where = f"{files.where()}: metadata {METHOD}"
    try:
        # A dense model that shares its config object with a quantized one is saved without a table.
        table = Settings(json.loads(files.metadata.get(METHOD, '{"format_version": 1}')), where)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{where} can't be read ({error}); expected a JSON object") from None
    table.choice("format_version", FORMAT_VERSION)
    layers = table.child("layers", {})

    def layout_of(name: str) -> Layout:
        layer = layers.child(name)
        scheme, dim = layer.get("scheme", lambda text: isinstance(text, str), "a scheme"), layer.choice("dim", -1, -2)
        parts = layer.get("parts", _is_part_list, f"a list of {', '.join(TENSORS)}")

        def convert(*tensors: Tensor, dtype: torch.dtype) -> QuantizedTensor:
            named: dict[str, Any] = dict(zip(parts, tensors, strict=True))
            codes = named.pop("codes").squeeze(0)
            weight = QuantizedTensor.from_parts(codes, scheme=scheme, dim=dim, dtype=dtype, **named)
            return wrap(parts_of(weight).in_fast_layout(), dtype)

        return Layout(convert, tuple(_SUFFIXES[part] for part in parts))

    options = {}
    for name in layers.values:
        values = layers.child(name).values
        options[name] = checked_options(0, *map(values.get, OPTIONS))
    return Table(Method(layout_of), options, table.names("fused"))


def _is_part_list(parts: Any) -> bool:
    return isinstance(parts, list) and parts[:2] == ["codes", "scale"] and parts == [p for p in TENSORS if p in parts]
