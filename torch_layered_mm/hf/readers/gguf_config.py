"""A GGUF file's metadata as a transformers config: what transformers makes of it, and what that leaves out."""

import math
from typing import Any

import torch
from transformers.integrations.ggml import GGUF_CONFIG_DEFAULTS_MAPPING, GGUF_CONFIG_MAPPING

from ...checkpoints.gguf.files import GgufFiles
from ...checkpoints.settings import Settings
from ...errors import InvalidInputError

# For each architecture that is tested, its table in transformers and its model type.
ARCHITECTURES = {
    "llama": ("llama", "llama"),
    "qwen2": ("qwen2", "qwen2"),
    "qwen3": ("qwen3", "qwen3"),
    "qwen2moe": ("qwen2_moe", "qwen2_moe"),
    "qwen3moe": ("qwen3_moe", "qwen3_moe"),
    "gemma2": ("gemma2", "gemma2"),
    "gemma3": ("gemma3", "gemma3_text"),
    "phi3": ("phi3", "phi3"),
}
_MORE_KEYS = {
    "attention.key_length": "head_dim",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_used_count": "num_experts_per_tok",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
_LARGEST_GEMMAS = {("gemma2", 46), ("gemma3", 62)}  # by their layers. They scale attention by another size
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")


def config_of(files: GgufFiles) -> Settings:
    where = f"{files.where()}: metadata"
    architecture = Settings(files.metadata, where).choice("general.architecture", *ARCHITECTURES)
    own = {key.removeprefix(f"{architecture}."): value for key, value in files.metadata.items()}
    metadata, (table, model_type) = Settings(own, f"{where}.{architecture}"), ARCHITECTURES[architecture]
    hidden, heads, layers = (
        _count(metadata, key) for key in ("embedding_length", "attention.head_count", "block_count")
    )

    tables: dict[str, Any] = GGUF_CONFIG_MAPPING
    names = tables[table] | _MORE_KEYS
    names |= {f"tokenizer.{key}": name for key, name in tables["tokenizer"].items() if "unk" not in key}
    config: dict[str, Any] = {"model_type": model_type, "pad_token_id": None, "num_key_value_heads": heads}
    config |= GGUF_CONFIG_DEFAULTS_MAPPING.get(table, {}) | {
        name: own[key] for key, name in names.items() if name and key in own
    }
    config["tie_word_embeddings"] = "output.weight" not in files.entries
    if embedding := files.entries.get("token_embd.weight"):
        config["vocab_size"] = embedding.shape[0]
    end = own.get("tokenizer.ggml.eot_token_id")
    if "eos_token_id" in config and end not in (None, config["eos_token_id"]):
        config["eos_token_id"] = [config["eos_token_id"], end]
    if architecture == "llama" and own.get("expert_count"):
        config |= {"model_type": "mixtral", "num_local_experts": own["expert_count"]}
    if architecture in ("llama", "qwen3") and "blk.0.attn_q.bias" in files.entries:
        config["attention_bias"] = True
    if architecture == "qwen2moe":  # its sizes are not always in the metadata
        for name, tensor in (("moe", "exps"), ("shared_expert", "shexp")):
            if entry := files.entries.get(f"blk.0.ffn_down_{tensor}.weight"):
                config[f"{name}_intermediate_size"] = entry.shape[-1]
    if (architecture, layers) in _LARGEST_GEMMAS:
        config["query_pre_attn_scalar"] = hidden // heads
    head = config.get("head_dim", hidden // heads)
    if architecture == "phi3":
        config["sliding_window"] = own.get("attention.sliding_window") or None
        config["partial_rotary_factor"] = own.get("rope.dimension_count", head) / head
        config["original_max_position_embeddings"] = own.get("rope.scaling.original_context_length", 4096)
    elif own.get("rope.dimension_count", head) != head:
        raise InvalidInputError(f"{where} rotates {own['rope.dimension_count']} values of a head; expected all {head}")
    if scaling := _rope_scaling(metadata, files, config):
        config["rope_scaling"] = scaling
    return Settings(config, where)


def _count(metadata: Settings, key: str) -> int:
    return metadata.get(key, lambda value: type(value) is int and 0 < value < 2**20, "a count")


def _rope_scaling(metadata: Settings, files: GgufFiles, config: dict[str, Any]) -> dict[str, Any] | None:
    own = metadata.values
    factor = own.get("rope.scaling.factor") or own.get("rope.scale_linear") or 1.0
    kind = metadata.choice("rope.scaling.type", "none", "linear", "yarn", "longrope", default="linear")
    context = own.get("rope.scaling.original_context_length") or _count(metadata, "context_length")
    divisors, long, short = (files.read(name).float() if name in files.entries else None for name in ROPE_TENSORS)
    is_stretched = kind in ("linear", "yarn") and factor != 1
    if (is_stretched + (divisors is not None) + (long is not None) > 1) or (long is None) != (short is None):
        raise InvalidInputError(f"{files.where()} mixes kinds of rope scaling, or has half of one; expected one kind")
    if long is not None and short is not None:
        return _by_frequency(long, short, context, own.get("rope.scaling.attn_factor", 1.0), config)
    for key in own:
        is_known = key.rpartition(".")[2] in ("type", "factor", "original_context_length", "finetuned")
        if key.startswith("rope.scaling.") and not is_known and not (is_stretched and "yarn_beta" in key):
            metadata.choice(key, 1.0)
    if divisors is not None:
        return _as_llama3(divisors, config) or _by_frequency(divisors, divisors, context, 1.0, config)
    if not is_stretched or kind == "linear":
        return {"rope_type": kind, "factor": factor} if is_stretched else None
    betas = {name: own[key] for name in ("beta_fast", "beta_slow") if (key := f"rope.scaling.yarn_{name}") in own}
    return {"rope_type": kind, "factor": factor, "original_max_position_embeddings": context, **betas}


def _by_frequency(
    long: torch.Tensor, short: torch.Tensor, context: int, gain: float, config: dict[str, Any]
) -> dict[str, Any]:
    factors = {"long_factor": long.tolist(), "short_factor": short.tolist(), "attention_factor": gain}
    stretch = config["max_position_embeddings"] / context
    return {"rope_type": "longrope", "original_max_position_embeddings": context, "factor": stretch, **factors}


def _as_llama3(divisors: torch.Tensor, config: dict[str, Any]) -> dict[str, Any] | None:
    """Llama 3.1's rule, if that made them. Unlike `longrope`, it doesn't look at the positions on the host."""
    factor, count = float(divisors.max()), len(divisors)
    frequencies = config.get("rope_theta", 1e4) ** -(torch.arange(count) / count)
    kept = ((8192 * frequencies / (2 * math.pi) - 1) / 3).clamp(0, 1)
    if not torch.allclose(divisors, 1 / (kept + (1 - kept) / factor), rtol=1e-4):
        return None
    bounds = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    return {"rope_type": "llama3", "factor": factor, **bounds}
