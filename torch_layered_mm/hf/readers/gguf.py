"""A GGUF file, whose quantized tensors stay packed."""

import functools
import math
import re
from typing import Any

import torch
from torch import Tensor

from ...checkpoints.gguf.blocks import KINDS, from_gguf
from ...checkpoints.gguf.files import GgufFiles
from ...errors import InvalidInputError
from ..experts import joined
from .gguf_rope import ROPE_TENSORS
from .reading import Reading, StoredWeight, check_shape

_STACKS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}


def read(files: GgufFiles, model: Any) -> Reading:
    import gguf

    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == _architecture(files))
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    reading, left = Reading(files), files.entries.keys() - ROPE_TENSORS
    for key, parameter in model.named_parameters(remove_duplicate=False):
        stored = _stacks_for(key, files) or [names.get_name(key, (".weight", ".bias")) or key]
        if key in model.all_tied_weights_keys:
            continue
        if missing := [name for name in stored if name not in files.entries]:
            raise InvalidInputError(f"{files.where()}: tensor {missing[0]} is missing; its metadata expects it")
        left.difference_update(stored)
        kinds = [files.entries[name].dtype for name in stored]
        sizes = [_bytes_a_value(kind, model.config.dtype) for kind in kinds if kind in KINDS]
        nbytes = math.ceil(max(sizes) * parameter.numel()) if len(sizes) == len(kinds) else None
        weight = functools.partial(_weight, files, stored, parameter.shape, model.config)
        reading.weights.append(StoredWeight([key], weight, nbytes, f"{files.where(stored)}: tensor {stored[0]}"))
    if left:
        raise InvalidInputError(
            f"{files.where(left)}: tensor {min(left)} has no place in {type(model).__name__}; expected none"
        )
    return reading


def _architecture(files: GgufFiles) -> str:
    return files.metadata["general.architecture"]


@functools.cache
def _bytes_a_value(kind: str, dtype: torch.dtype) -> float:
    with torch.device("cpu"):  # transformers builds the model with meta as the default
        return (
            from_gguf(torch.zeros(1, KINDS[kind].size, dtype=torch.uint8), kind, dtype=dtype).nbytes
            / KINDS[kind].values
        )


def _stacks_for(key: str, files: GgufFiles) -> list[str]:
    if (found := re.search(r"layers\.(\d+)\.\w+\.experts\.(\w+)$", key)) is None:
        return []
    whole = f"blk.{found[1]}.ffn_{found[2].removesuffix('_proj')}_exps.weight"
    return [whole] if whole in files.entries else [f"blk.{found[1]}.ffn_{x}_exps.weight" for x in _STACKS[found[2]]]


def _weight(files: GgufFiles, stored: list[str], shape: torch.Size, config: Any, dtype: torch.dtype) -> Tensor:
    shape = torch.Size((*shape[:-2], *(size // len(stored) for size in shape[-2:-1]), shape[-1]))
    pieces = [_tensor(files, name, shape, config, dtype) for name in stored]
    return pieces[0] if len(pieces) == 1 else joined(f"{files.where(stored)}: {' with '.join(stored)}", pieces)


def _tensor(files: GgufFiles, name: str, shape: torch.Size, config: Any, dtype: torch.dtype) -> Tensor:
    (_, kind, given), data = files.entries[name], files.read(name)
    if (1, *given) == shape:  # ggml drops a leading 1
        given, data = shape, data[None]
    check_shape(f"{files.where([name])}: tensor {name}", given, shape)
    if _architecture(files) == "llama" and (found := re.search(r"\.attn_([qk])\.", name)):
        # ggml's rotary pairs are neighbours, and transformers' are half a head apart.
        heads = config.num_attention_heads if found[1] == "q" else config.num_key_value_heads
        data = data.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)
    data = from_gguf(data, kind, dtype=dtype) if kind in KINDS else data
    is_offset = _architecture(files).startswith("gemma") and name.endswith("norm.weight")  # which adds 1 as it runs
    return data.float() - 1 if is_offset else data.to(dtype)
