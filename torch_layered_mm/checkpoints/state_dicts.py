"""Any state dict in safetensors, with its quantized tensors in the `layered_mm` format."""

import os
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..quant.dtypes import FLOATS, dtype_name
from ..tensor.subclass import QuantizedTensor
from .files import SafetensorsFiles
from .formats import layered_mm
from .layers import QuantizedLayers
from .settings import Settings

_DTYPES = {dtype_name(dtype): dtype for dtype in FLOATS}


def save_file(state_dict: Mapping[str, Tensor], path: str | os.PathLike[str]) -> None:
    """Saves tensors, dense and quantized, as `safetensors.torch.save_file` saves dense ones.

    Args:
        state_dict: tensors by their names. One that has two names is stored twice.
        path: the file.
    """
    from safetensors.torch import save_file

    tensors, entries, seen = {}, dict[str, dict[str, Any]](), set()
    for name, tensor in state_dict.items():
        named = {name: tensor}
        if isinstance(tensor, QuantizedTensor):
            parts, entry = layered_mm.write(tensor)
            entries[name] = entry | {
                "dtype": dtype_name(tensor.dtype),
                "stored_as": f"{layered_mm.METHOD}.{len(entries)}",
            }
            named = {f"{entries[name]['stored_as']}.{suffix}": part for suffix, part in parts.items()}
        for key, part in named.items():
            tensors[key] = (part.clone() if part.untyped_storage() in seen else part).contiguous()
            seen.add(part.untyped_storage())
    save_file(tensors, path, layered_mm.write_table(weights=entries))


def load_file(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """What `save_file` saved, on the CPU. Give it to `load_state_dict` with `assign=True`.

    Args:
        path: the file.
    """
    files = SafetensorsFiles([os.fspath(path)])
    table = layered_mm.read_table(files)
    entries = {name: Settings(entry, f"{path}: weight {name}") for name, entry in table.weights.items()}
    layers = QuantizedLayers(files, table.method)
    stored = {name: entry.choice("stored_as", *layers.tensors) for name, entry in entries.items()}
    taken = {key for layer in stored.values() for key in layers.tensors[layer].values()}
    state = {name: files.read(name) for name in files.entries if name not in taken}
    return state | {
        name: layers.read(stored[name], [name], _DTYPES[entries[name].choice("dtype", *_DTYPES)]) for name in stored
    }
