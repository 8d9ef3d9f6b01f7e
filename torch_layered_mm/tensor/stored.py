"""A quantized weight as the plain tensors that our checkpoints hold for it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import InvalidInputError
from ..quant.part_table import PARTS
from ..quant.parts import same_values
from .subclass import QuantizedTensor, parts_of

SUFFIXES = {part: f"weight_{part}" for part in PARTS} | {"codes": "weight"}
SCHEME = "weight_scheme"  # its text as bytes, since `load_state_dict` sees no metadata


def as_tensors(weight: QuantizedTensor) -> dict[str, Tensor]:
    """By their suffixes. Those of the parts share its memory."""
    text = f"{weight._along_free} {weight.k_dim}"  # in which a preset is spelled out
    tensors = {SUFFIXES[name]: part.detach() for name, part in parts_of(weight).tensors.items()}
    # With a leading 1 the codes fit no dense layer, so a reader that doesn't know the format fails at once.
    return {SCHEME: torch.tensor(list(text.encode()), dtype=torch.uint8), **tensors, "weight": tensors["weight"][None]}


def load_parts(weight: QuantizedTensor, state: dict[str, Any], prefix: str) -> None:
    """Moves the stored parts of a state dict into a weight, and leaves the weight itself in their place.

    Any of them may be missing, since a layer can span two shards, and those are loaded one at a time.
    """
    codes = state.get(f"{prefix}weight")
    if isinstance(codes, Tensor) and codes.dim() <= weight.dim():
        return
    own = as_tensors(weight)
    given: Mapping[str, Tensor] = {x: state[prefix + x] for x in (SCHEME, *SUFFIXES.values()) if prefix + x in state}
    for suffix, part in given.items():
        if suffix not in own or not _fits(part, own[suffix], must_equal=suffix == SCHEME):
            raise InvalidInputError(
                f"state_dict: {prefix}{suffix} doesn't fit a weight in {weight.scheme}; expected a checkpoint of a "
                "model that was quantized as this one is. load_pretrained opens any"
            )
    for suffix, part in given.items():
        own[suffix].copy_(part)
        del state[prefix + suffix]
    if codes is not None:
        state[f"{prefix}weight"] = weight


def _fits(part: Tensor, own: Tensor, must_equal: bool) -> bool:
    if part.shape != own.shape or part.is_floating_point() != own.is_floating_point():
        return False
    if must_equal or part.dtype != own.dtype:
        return same_values(part.cpu(), (own if must_equal else part.to(own.dtype)).cpu())
    return True
