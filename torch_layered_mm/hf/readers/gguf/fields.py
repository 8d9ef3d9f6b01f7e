"""What a row of the table builds a config from. Where a key is absent, the default is llama.cpp's."""

import re
from collections.abc import Callable
from typing import Any

from ....checkpoints.settings import REQUIRED
from ....errors import InvalidInputError
from .keys import Config, Keys

Field = Callable[[Keys], Any]  # one field's value
Step = Callable[[Keys, Config], Config]  # fields that depend on each other, or on those before


def count(key: str, default: Any = REQUIRED, least: int = 1) -> Field:
    return lambda keys: keys.count(key, default, least)


def count_or(key: str, otherwise: int | None) -> Field:
    """For a key in which 0 means the same as its absence."""
    return lambda keys: keys.count(key, 0, least=0) or otherwise


def number(key: str, default: Any = REQUIRED) -> Field:
    return lambda keys: float(keys.number(key, default))


def number_or(key: str, otherwise: float | None) -> Field:
    """For a key in which 0 means the same as its absence."""
    return lambda keys: float(keys.number(key, 0, may_be_zero=True)) or otherwise


def flag(key: str) -> Field:
    return lambda keys: keys.choice(key, True, False, default=False)


def size_of(tensor: str, axis: int) -> Field:
    return lambda keys: keys.shape(tensor)[axis]


def has_tensor(pattern: str) -> Field:
    return lambda keys: any(re.search(pattern, name) for name in keys.files.entries)


def only(key: str, *allowed: Any) -> Step:
    def step(keys: Keys, config: Config) -> Config:
        keys.only(key, *allowed)
        return {}

    return step


def draft_layers(keys: Keys) -> range:
    """The last blocks may guess further tokens, for speculative decoding. The logits don't depend on them."""
    blocks = keys.count("block_count")
    if (drafts := keys.count("nextn_predict_layers", 0, least=0)) >= blocks:
        raise keys.wrong("nextn_predict_layers", f"fewer than the {blocks} blocks")
    return range(blocks - drafts, blocks)


def heads(keys: Keys, config: Config) -> Config:
    count = config["num_attention_heads"]
    head = keys.count("attention.key_length", config["hidden_size"] // count)
    shared = keys.count("attention.head_count_kv", count)
    if not head or count % shared:
        raise InvalidInputError(
            f"{keys.where}.attention has a head_count of {count}, a head_count_kv of {shared} and a key_length of "
            f"{head}; expected heads that aren't empty, in equal groups"
        )
    keys.only("attention.value_length", head)
    return {"num_key_value_heads": shared, "head_dim": head}


def windows(period: Any, default: Any = REQUIRED) -> Step:
    """With a `default` of 0, a file may have no window."""

    def step(keys: Keys, config: Config) -> Config:
        window = keys.count("attention.sliding_window", default, least=int(default != 0))
        slides = keys.flags("attention.sliding_window_pattern", config["num_hidden_layers"], period)
        return {
            "sliding_window": window or config["max_position_embeddings"],
            "layer_types": ["sliding_attention" if window and flag else "full_attention" for flag in slides],
        }

    return step


def experts_used(keys: Keys) -> int:
    if (used := keys.count("expert_used_count")) > (experts := keys.count("expert_count")):
        raise keys.wrong("expert_used_count", f"at most the {experts} experts")
    return used


def expert_size(keys: Keys) -> int:
    """From the first stack, since the metadata may lack it."""
    stacks = (name for name in keys.files.entries if name.endswith(".ffn_down_exps.weight"))
    return keys.shape(next(stacks, "blk.0.ffn_down_exps.weight"))[-1]
