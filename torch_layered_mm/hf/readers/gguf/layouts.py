"""How a parameter lies in a file, where that isn't as transformers has it under the name that `gguf` gives it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]
Order = Callable[[Any, int], Tensor]  # from the config and a size: for each of the model's positions, the file's


class Assembly(NamedTuple):
    """Tensors whose values make a dense parameter, since they are quantized along different axes."""

    shapes: Callable[[Any], dict[str, Shape]]  # by their names in the block
    assemble: Callable[..., Tensor]


class Layout(NamedTuple):
    name: str | None = None  # in its block. It may refer to groups of the pattern that it is listed under
    axis: int = 0  # of the rows
    rows: Order | None = None
    columns: Order | None = None
    is_transposed: bool = False
    is_stacked: bool = False  # with the others of its list of layers
    values: Callable[[Tensor], Tensor] | None = None
    otherwise: Assembly | None = None  # where the file has no tensor of its name


def neighbours_to_halves(config: Any, size: int) -> Tensor:
    """ggml's rotary pairs are neighbours, and transformers' are half a head apart."""
    return torch.arange(size).view(-1, config.head_dim // 2, 2).mT.flatten()


def halves_to_neighbours(config: Any, size: int) -> Tensor:
    """The other way, in the part of each head that turns."""
    heads = torch.arange(size).view(-1, config.head_dim)
    rotated = int(config.head_dim * config.rope_parameters["partial_rotary_factor"])
    return torch.cat([heads[:, :rotated].unflatten(1, (2, -1)).mT.flatten(1), heads[:, rotated:]], 1).flatten()


def interleaved(config: Any, size: int) -> Tensor:
    """Gate and up take turns."""
    return torch.arange(size).view(2, -1).T.flatten()


def value_heads(config: Any, size: int) -> Tensor:
    """The file has the first value head of every key head, then the second. transformers groups them by key head."""
    width = size // config.linear_num_value_heads
    return torch.arange(size).view(-1, config.linear_num_key_heads, width).transpose(0, 1).flatten()


def value_heads_last(config: Any, size: int) -> Tensor:
    """After the queries and the keys."""
    first = 2 * config.linear_num_key_heads * config.linear_key_head_dim
    return torch.cat([torch.arange(first), first + value_heads(config, size - first)])


def _keys_and_values(config: Any) -> dict[str, Shape]:
    heads, rank = config.num_attention_heads, config.kv_lora_rank
    return {
        "attn_k_b.weight": (heads, rank, config.qk_nope_head_dim),
        "attn_v_b.weight": (heads, config.v_head_dim, rank),
    }


KEYS_AND_VALUES = Assembly(_keys_and_values, lambda keys, values: torch.cat([keys.mT, values], 1).flatten(0, 1))
