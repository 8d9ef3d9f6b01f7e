"""Finds a checkpoint's quantized layers and converts them, one at a time. It serves every format."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import InvalidInputError
from ..tensor import QuantizedTensor
from .files import Files
from .formats import PRODUCERS
from .producer import LayerFormat, Method

_MARKS = {suffix for producer in PRODUCERS.values() for suffix in producer.marks}
_SUFFIXES = _MARKS.union(*(producer.suffixes for producer in PRODUCERS.values())) - {"blocks"}
# A layer's name and its tensor's suffix. Unknown variants match too, so that they are refused by name.
_PART = re.compile(
    rf"(.+?)\.({'|'.join(map(re.escape, sorted(_SUFFIXES)))}|weight(?:[._].+)?|(?:input|output|pre_quant)_[a-z_]+)"
)
_STACKED_PART = re.compile(r"(.+_proj)_(blocks|scales|scale|scale_inv)")  # of experts, whose weights are no modules
# Calibrated ranges of activations. They don't bear on the weights, and inputs stay unquantized here.
_CALIBRATION = re.compile(r"(input|output|activation)_(global_)?(scale|zero_point|amax)")
_CACHE_CALIBRATION = re.compile(r"\.(q|k|v|kv|prob)_(scale|zero_point|bmm_quantizer\.\w+)$")  # of attention's inputs
STATIC_FP8 = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False, "strategy": "tensor"}
_DENSE = ("F64", "F32", "F16", "BF16")


class QuantizedLayers:
    """`tensors` has the names of each quantized layer's tensors by their suffixes, under the checkpoint's names."""

    def __init__(self, files: Files, method: Method) -> None:
        self.files, self.method = files, method
        self.tensors = find_layers(files)

    def dense_names(self) -> list[str]:
        taken = {name for names in self.tensors.values() for name in names.values()}
        return [name for name in self.files.entries if name not in taken and not _CACHE_CALIBRATION.search(name)]

    def nbytes(self, layer: str) -> int:
        entries = (self.files.entries[name] for name in self.tensors[layer].values())
        return sum(math.prod(x.shape) * _bits(x.dtype) // 8 for x in entries)

    def calibration(self, layer: str, names: Sequence[str]) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
        """A layer's calibrated tensors, and what they mean. For other producers' fp8, that is one static scale."""
        tensors = {
            suffix.replace("activation_", "input_"): self.files.read(name)
            for suffix, name in self.tensors[layer].items()
            if _CALIBRATION.fullmatch(suffix)
        }
        codes = self.files.entries.get(f"{layer}.weight")
        is_fp8 = tensors.keys() == {"input_scale"} and codes is not None and codes.dtype == "F8_E4M3"
        try:
            return tensors, self.method.format_of(*names).activations or (STATIC_FP8 if is_fp8 else None)
        except InvalidInputError:  # reading the layer says why
            return tensors, None

    def cache_calibration(self) -> dict[str, tuple[str, str]]:
        """For each tensor that calibrates attention's inputs, its module and its suffix."""
        found = {name: _CACHE_CALIBRATION.search(name) for name in self.files.entries}
        return {name: (name[: match.start()], match[0][1:]) for name, match in found.items() if match}

    def where(self, layer: str) -> str:
        return f"{self.files.where(self.tensors.get(layer, {}).values())}: layer {layer}"

    def read(self, layer: str, names: Sequence[str], dtype: torch.dtype, kind: str = "Linear") -> QuantizedTensor:
        """`names` and `kind` are what the config may call the layer and its class."""
        try:
            if layer in self.method.ignored:
                raise InvalidInputError("its tensors are quantized, but the config lists it as left dense")
            format = self.method.format_of(*names, kind=kind)
            return self._convert(layer, format, dtype)
        except InvalidInputError as error:
            raise InvalidInputError(f"{self.where(layer)}: {error}") from None

    def _convert(self, layer: str, format: LayerFormat, dtype: torch.dtype) -> QuantizedTensor:
        names = dict(self.tensors[layer])
        for wanted, given in itertools.product(set(format.aliases) & set(format.required), format.aliases):
            if wanted not in names and given in names:
                names[wanted] = names.pop(given)
        suffixes = format.required + format.optional
        for suffix in format.required:
            if suffix not in names:
                raise InvalidInputError(f"tensor {layer}.{suffix} is missing; the config expects {format.required}")
        for suffix in names:
            if suffix not in suffixes and not _CALIBRATION.fullmatch(suffix):
                raise InvalidInputError(f"tensor {names[suffix]} is of an unknown variant; expected only {suffixes}")
        parts = [self.files.read(names[suffix]) if suffix in names else None for suffix in suffixes]
        return format.convert(*parts, dtype=dtype)


def _bits(dtype: str) -> int:
    """safetensors spells a dtype with its bits, as in BF16 and F8_E4M3, but for BOOL."""
    return int(next(iter(re.findall(r"\d+", dtype)), 8))


def find_layers(files: Files) -> dict[str, dict[str, str]]:
    """The tensors decide which layers are quantized, since configs name the dense ones in many ways."""
    groups: dict[str, dict[str, str]] = {}
    quantized = set()
    for name, entry in files.entries.items():
        match = _STACKED_PART.fullmatch(name) or _PART.fullmatch(name)
        layer, suffix = match.groups() if match else (name, "weight")
        may_be_codes = suffix == "weight" if match else name.endswith("_proj")
        if suffix in _MARKS or (may_be_codes and entry.dtype not in _DENSE):
            quantized.add(layer)
        groups.setdefault(layer, {})[suffix] = name
    return {layer: names for layer, names in groups.items() if layer in quantized}
