"""Calibrated scales of activations and of the KV cache. Modules only carry them, to a save or an export.

`calibration` has a module's tensors by their suffixes. `calibration_config` and a model's `kv_cache_scheme` say what
they mean, as compressed-tensors does.
"""

from typing import Any

import torch
from torch import nn

from ..quant.dtypes import FLOAT8S, FLOATS, INTEGERS, dtype_name

ATTRIBUTES = ("calibration", "calibration_config", "kv_cache_scheme")
_DTYPES = {dtype_name(dtype): dtype for dtype in FLOATS + FLOAT8S + INTEGERS}


def carry(source: nn.Module, target: nn.Module) -> None:
    vars(target).update({name: vars(source)[name] for name in ATTRIBUTES if name in vars(source)})


def as_json(module: nn.Module) -> dict[str, Any]:
    entry = {name: value for name in ATTRIBUTES if isinstance(value := vars(module).get(name), dict)}
    if tensors := entry.get("calibration"):
        entry["calibration"] = {suffix: [dtype_name(x.dtype), x.double().tolist()] for suffix, x in tensors.items()}
    return entry


def from_json(entry: dict[str, Any]) -> dict[str, Any]:
    tensors = {
        suffix: torch.tensor(values, dtype=torch.float64, device="cpu").to(_DTYPES[dtype])
        for suffix, (dtype, values) in entry.get("calibration", {}).items()
    }
    return {name: tensors if name == "calibration" else entry[name] for name in ATTRIBUTES if name in entry}


def with_calibration(attributes: dict[str, Any], module: nn.Module) -> nn.Module:
    vars(module).update(attributes)
    return module
