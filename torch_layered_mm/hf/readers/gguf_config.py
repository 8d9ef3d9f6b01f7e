"""A GGUF file's metadata as a transformers config. Where a key is absent, the default is llama.cpp's."""

from typing import Any

from ...checkpoints.gguf.files import GgufFiles
from ...checkpoints.settings import Settings
from ...errors import InvalidInputError
from .gguf_keys import Keys
from .gguf_rope import DEFAULT_BASE, rope_of
from .gguf_tokens import special_tokens

# For each architecture that is tested, its model type.
ARCHITECTURES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen2moe": "qwen2_moe",
    "qwen3moe": "qwen3_moe",
    "gemma2": "gemma2",
    "gemma3": "gemma3_text",
    "phi3": "phi3",
}
_LARGEST_GEMMAS = {("gemma2", 46), ("gemma3", 62)}  # by their layers. They scale attention by another size

Config = dict[str, Any]


def config_of(files: GgufFiles) -> Settings:
    metadata = Settings(files.metadata, f"{files.where()}: metadata")
    metadata.choice("general.type", "model", default=None)
    keys = Keys(metadata, metadata.choice("general.architecture", *ARCHITECTURES))
    config = _sizes(keys, files)
    config |= special_tokens(metadata, config["vocab_size"])
    head = config["head_dim"]
    if keys.architecture == "phi3":
        rotated = keys.count("rope.dimension_count", head)
        config["sliding_window"] = keys.count("attention.sliding_window", 0, least=0) or None
        config["partial_rotary_factor"] = rotated / head
        config["original_max_position_embeddings"] = keys.count(
            "rope.scaling.original_context_length", config["max_position_embeddings"]
        )
    else:
        keys.only("rope.dimension_count", rotated := head)
    if rotated > head or rotated % 2:
        raise InvalidInputError(f"{keys.where} rotates {rotated} values of a head of {head}; expected pairs within it")
    config["rope_parameters"] = rope_of(keys, files, rotated)
    if keys.architecture.startswith("gemma"):
        config |= _gemma(keys, config)
    if keys.architecture.endswith("moe") or (keys.architecture == "llama" and keys.count("expert_count", 0, least=0)):
        config |= _experts(keys, files)
    if keys.architecture != "gemma3":  # the others have one base for all layers
        keys.only("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    keys.refuse_the_rest()
    return Settings(config, metadata.where)


def _sizes(keys: Keys, files: GgufFiles) -> Config:
    hidden, heads, layers = map(keys.count, ("embedding_length", "attention.head_count", "block_count"))
    head, shared = keys.count("attention.key_length", hidden // heads), keys.count("attention.head_count_kv", heads)
    if not head or heads % shared:
        raise InvalidInputError(
            f"{keys.where}.attention has a head_count of {heads}, a head_count_kv of {shared} and a key_length of "
            f"{head}; expected heads that aren't empty, in equal groups"
        )
    keys.only("attention.value_length", head)
    _shape(files, f"blk.{layers - 1}.attn_norm.weight")  # before transformers builds that many
    config = {
        "model_type": ARCHITECTURES[keys.architecture],
        "vocab_size": _shape(files, "token_embd.weight")[0],
        "max_position_embeddings": keys.count("context_length"),
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": keys.count("feed_forward_length", None),
        "num_attention_heads": heads,
        "num_key_value_heads": shared,
        "head_dim": head,
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon", None, may_be_zero=True),
        "tie_word_embeddings": "output.weight" not in files.entries,
    }
    if keys.architecture in ("llama", "qwen3") and "blk.0.attn_q.bias" in files.entries:
        config["attention_bias"] = True
    return {name: value for name, value in config.items() if value is not None}


def _experts(keys: Keys, files: GgufFiles) -> Config:
    count, is_normalized = keys.count("expert_count"), keys.architecture != "qwen2moe"
    if (used := keys.count("expert_used_count")) > count:
        raise InvalidInputError(f"{keys.where}.expert_used_count is {used}; expected at most the {count} experts")
    keys.only("expert_weights_norm", is_normalized)
    if keys.architecture == "llama":
        return {"model_type": "mixtral", "num_local_experts": count, "num_experts_per_tok": used}
    config = {"num_experts": count, "num_experts_per_tok": used, "norm_topk_prob": is_normalized}
    config["moe_intermediate_size"] = _shape(files, "blk.0.ffn_down_exps.weight")[-1]  # the metadata may lack it
    if keys.architecture == "qwen2moe":
        config["shared_expert_intermediate_size"] = _shape(files, "blk.0.ffn_down_shexp.weight")[-1]
    return config


def _gemma(keys: Keys, config: Config) -> Config:
    layers, is_second = config["num_hidden_layers"], keys.architecture == "gemma2"
    is_largest = (keys.architecture, layers) in _LARGEST_GEMMAS
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_largest else config["head_dim"]
    window = keys.count("attention.sliding_window", 4096 if is_second else 0, least=is_second)
    slides = _sliding_layers(keys, layers, 2 if is_second else 6)
    own = {
        "query_pre_attn_scalar": scalar,
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": ["sliding_attention" if window and flag else "full_attention" for flag in slides],
    }
    if is_second:
        caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
        return own | {key: keys.number(key, default) for key, default in caps.items()}
    if not config["rope_parameters"].get("truncate", True):  # transformers doesn't look for it in a kind of layer
        keys.only("rope.scaling.yarn_truncate", True)
    local = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", DEFAULT_BASE)}
    return own | {
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0, may_be_zero=True) or None,
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local},
    }


def _sliding_layers(keys: Keys, layers: int, period: int) -> list[bool]:
    """The key is a flag for each layer, or a period whose last layer sees everything. With 0, none does."""

    def accepts(pattern: Any) -> bool:
        if isinstance(pattern, list):
            return len(pattern) == layers and set(pattern) <= {False, True}
        return type(pattern) is int and pattern >= 0

    pattern = keys.get("attention.sliding_window_pattern", accepts, f"a period, or {layers} flags", period)
    return pattern if isinstance(pattern, list) else [not pattern or (at + 1) % pattern > 0 for at in range(layers)]


def _shape(files: GgufFiles, name: str) -> tuple[int, ...]:
    if name not in files.entries:
        raise InvalidInputError(f"{files.where()}: tensor {name} is missing; its metadata expects it")
    return files.entries[name].shape
