"""What a GGUF file holds for a model."""

import functools
import math
import warnings
from collections import Counter
from typing import Any

import torch
from torch import nn

from ....checkpoints.gguf.files import GgufFiles
from ....checkpoints.gguf.lattices import LATTICES
from ..reading import Lazy, Reading, StoredWeight, check_shape, takes_packed
from .architectures import architecture_of
from .layouts import Shape
from .places import Places
from .tensors import bytes_a_value, packed_bytes, read_place


def read(files: GgufFiles, model: Any) -> Reading:
    (row, keys), config, reading = architecture_of(files), model.config, Reading(files)
    heads = _heads(files, row.heads, config.hidden_size)
    reading.changes += [("", functools.partial(_with_head, name, shape, config.dtype)) for name, shape in heads.items()]
    shapes = {key: tuple(x.shape) for key, x in model.state_dict().items() if key not in model.all_tied_weights_keys}
    shapes |= {f"{name}.weight": shape for name, shape in heads.items()}
    places, buffers = Places(row, keys, config, shapes), dict(model.named_buffers(remove_duplicate=False))
    for key in shapes:
        place, holder = places.of(key), key.rpartition(".")[0]
        weight = functools.partial(read_place, files, place, config)
        if key in buffers:
            reading.rest[key] = Lazy(functools.partial(weight, torch.float32))
            continue
        stays_packed = holder in heads or takes_packed(model.get_submodule(holder))
        nbytes = packed_bytes(files, place, config, config.dtype) if stays_packed else None
        names = [piece.name for piece in place.pieces]
        reading.weights.append(StoredWeight([key], weight, nbytes, f"{files.where(names)}: tensor {(*names, key)[0]}"))
    places.refuse_the_rest(type(model).__name__)
    _warn_of_growth(files)
    if heads:
        warnings.warn(
            f"{files.where()} has layers that follow the pooling, which {type(model).__name__} doesn't run. Apply "
            f"{' and then '.join(f'model.{name}' for name in heads)} to the pooled hidden states",
            stacklevel=2,
        )
    return reading


def _warn_of_growth(files: GgufFiles) -> None:
    """Types without a kernel are widened. The ternary ones that have two bits already are not."""
    counts = Counter[str]()
    for entry in files.entries.values():
        counts[entry.dtype] += math.prod(entry.shape)
    kinds = sorted(counts.keys() & LATTICES.keys())
    stored = sum(counts[kind] * LATTICES[kind].size / LATTICES[kind].values for kind in kinds)
    with torch.device("cpu"):  # transformers builds the model with meta as the default
        loaded = sum(counts[kind] * (bytes_a_value((kind,), torch.float32) or 0) for kind in kinds)
    if loaded > stored:
        warnings.warn(
            f"{files.where()} has {stored / 1e6:.3g} MB of {', '.join(kinds)}, which take {loaded / 1e6:.3g} MB when "
            "they are loaded, with the same values",
            stacklevel=3,
        )


def _heads(files: GgufFiles, names: tuple[str, ...], width: int) -> dict[str, Shape]:
    """The shapes of those that the file has. Each takes what the one before it gives."""
    shapes = {name: files.entries[f"{name}.weight"].shape for name in names if f"{name}.weight" in files.entries}
    for name, shape in shapes.items():
        check_shape(f"{files.where([f'{name}.weight'])}: tensor {name}.weight", shape, (shape[0], width))
        width = shape[0]
    return shapes


def _with_head(name: str, shape: Shape, dtype: torch.dtype, model: nn.Module) -> nn.Module:
    model.add_module(name, nn.Linear(shape[1], shape[0], bias=False, device="meta", dtype=dtype))
    return model
