"""The steps of the Gemmas' configs."""

import statistics
from typing import Any

from .fields import Step, expert_size, experts_used
from .keys import Config, Keys
from .rope import DEFAULT_BASE, proportional

_SPARSE_LAYERS, _SPARSE_QUANTILE = 10, 1.6448536  # llama.cpp's, for Gemma 3n


def query_scale(largest: int | None = None) -> Step:
    """No key has it. The largest model, which its number of layers gives away, scales by another size."""

    def step(keys: Keys, config: Config) -> Config:
        is_largest = config["num_hidden_layers"] == largest
        size = config["hidden_size"] // config["num_attention_heads"] if is_largest else config["head_dim"]
        return {"query_pre_attn_scalar": size}

    return step


def local_rope(keys: Keys, config: Config) -> Config:
    """Layers with a window have a base of their own, and no scaling."""
    if not config["rope_parameters"].get("truncate", True):  # transformers doesn't look for it in a kind of layer
        keys.only("rope.scaling.yarn_truncate", True)
    local = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", DEFAULT_BASE)}
    return {"rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local}}


def borrowed_keys(own_layers: int | None = None) -> Step:
    """The last layers take the keys and values of an earlier one of their kind. By default, all after `own_layers`."""

    def step(keys: Keys, config: Config) -> Config:
        kinds, key = config["layer_types"], "attention.shared_kv_layers"

        def accepts(shared: Any) -> bool:  # the first converters wrote a float
            is_count = type(shared) in (int, float) and shared in range(len(kinds))
            return is_count and set(kinds[: len(kinds) - int(shared)]) == set(kinds)

        default = len(kinds[own_layers or len(kinds) :])
        return {
            "num_kv_shared_layers": int(keys.get(key, accepts, "a count that leaves a layer of each kind", default))
        }

    return step


def altup(keys: Keys, config: Config) -> Config:
    """Gemma 3n carries several streams, and computes one."""
    keys.only("altup.num_inputs", streams := keys.shape("altup_proj.weight")[0] + 1)
    if (active := keys.count("altup.active_idx", 0, least=0)) >= streams:
        raise keys.wrong("altup.active_idx", f"one of the {streams} streams")
    return {"altup_num_inputs": streams, "altup_active_idx": active}


def sparsity(keys: Keys, config: Config) -> Config:
    """The file has the normal quantile of each layer's share of activations that are dropped."""
    layers = config["num_hidden_layers"]

    def accepts(quantiles: Any) -> bool:
        is_whole = isinstance(quantiles, list) and len(quantiles) == layers
        return is_whole and all(type(x) is float and x < 5 for x in quantiles)

    default = [_SPARSE_QUANTILE if layer < _SPARSE_LAYERS else -float("inf") for layer in range(layers)]
    quantiles = keys.get("activation_sparsity_scale", accepts, f"{layers} quantiles", default)
    return {"activation_sparsity_pattern": [round(statistics.NormalDist().cdf(x), 7) for x in quantiles]}


def layer_inputs(keys: Keys, config: Config) -> Config:
    """Each layer gets an embedding of its own."""
    if not config["hidden_size_per_layer_input"]:
        return {}
    return {"vocab_size_per_layer_input": keys.shape("per_layer_token_embd.weight")[0]}


def two_kinds_of_heads(keys: Keys, config: Config) -> Config:
    """In Gemma 4, layers without a window have wider heads, maybe fewer, whose keys may serve as values too."""
    kinds, wide, narrow = config["layer_types"], *map(keys.count, ("attention.key_length", "attention.key_length_swa"))
    if kinds[-1] != "full_attention":  # transformers would make it one
        raise keys.wrong("attention.sliding_window_pattern", "a last layer without a window")
    keys.only("attention.value_length", wide)
    keys.only("attention.value_length_swa", narrow)
    keys.only("rope.dimension_count_swa", narrow)
    counts = keys.counts("attention.head_count_kv", len(kinds), config["num_attention_heads"])
    by_kind, block = dict(zip(kinds, counts, strict=True)), f"blk.{kinds.index('full_attention')}"
    if counts != [by_kind[kind] for kind in kinds] or any(config["num_attention_heads"] % x for x in counts):
        raise keys.wrong("attention.head_count_kv", "one count for each kind of layer, that divides the heads")
    return {
        "head_dim": narrow,
        "global_head_dim": wide,
        "num_key_value_heads": by_kind.get("sliding_attention", counts[-1]),
        "num_global_key_value_heads": counts[-1],
        "attention_k_eq_v": keys.files.entries.keys().isdisjoint(f"{block}.attn_{x}.weight" for x in ("v", "qkv")),
        "rope_parameters": proportional(keys, wide),
    }


def double_widths(keys: Keys, config: Config) -> Config:
    """In Gemma 4, layers that borrow their keys may have MLPs of twice the width."""
    widths, shared = config["intermediate_size"], config["num_kv_shared_layers"]
    is_double = widths[-1] != widths[0]
    if widths != widths[:1] * (len(widths) - shared) + [widths[0] * (1 + is_double)] * shared:
        raise keys.wrong("feed_forward_length", "one width, or twice that in the layers that borrow their keys")
    return {"intermediate_size": widths[0], "use_double_wide_mlp": is_double}


def experts_beside_the_mlp(keys: Keys, config: Config) -> Config:
    if not (count := keys.count("expert_count", 0, least=0)):
        return {}
    sizes = {"num_experts": count, "top_k_experts": experts_used(keys), "moe_intermediate_size": expert_size(keys)}
    return {"enable_moe_block": True, **sizes}
