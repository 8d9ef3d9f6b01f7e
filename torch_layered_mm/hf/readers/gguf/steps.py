"""The steps of single architectures' configs, but for the Gemmas'."""

import importlib

import transformers

from ....errors import InvalidInputError
from .fields import expert_size, experts_used
from .keys import Config, Keys
from .rope import log_multiplier, original_context, rope_of, rotated_of

SOFTMAX, SIGMOID = 1, 2  # of `expert_gating_func`


def granite_attention(keys: Keys, config: Config) -> Config:
    scale = keys.number("attention.scale", 0, may_be_zero=True)
    return {"attention_multiplier": float(scale) or config["head_dim"] ** -0.5}


def mistral_yarn(keys: Keys, config: Config) -> Config:
    rope = config["rope_parameters"]
    if not (multiplier := log_multiplier(keys, rope)):
        return {}
    return {"rope_parameters": rope | {"mscale": 1.0, "mscale_all_dim": multiplier}}


def mistral_temperature(keys: Keys, config: Config) -> Config:
    """Queries grow past the original context."""
    own = {
        "llama_4_scaling_beta": keys.number("attention.temperature_scale"),
        "original_max_position_embeddings": original_context(keys),
    }
    return {"rope_parameters": config["rope_parameters"] | own}


def gpt_oss_yarn(keys: Keys, config: Config) -> Config:
    """The models were trained without truncation, and most of their files are older than its key."""
    if (rope := config["rope_parameters"])["rope_type"] != "yarn":
        return {}
    return {
        "rope_parameters": rope | {"truncate": keys.choice("rope.scaling.yarn_truncate", True, False, default=False)}
    }


def linear_attention(keys: Keys, config: Config) -> Config:
    """Qwen 3.5 has it in most layers."""
    interval = keys.count("full_attention_interval", 4)
    is_linear = keys.flags("attention.recurrent_layers", keys.count("block_count"), interval)
    heads = config["linear_num_value_heads"]
    if heads % config["linear_num_key_heads"]:
        raise keys.wrong("ssm.time_step_rank", "a multiple of ssm.group_count")
    keys.only("ssm.inner_size", heads * config["linear_value_head_dim"])

    def accepts(sizes: object) -> bool:
        return isinstance(sizes, list) and len(sizes) == 4 and all(type(x) is int and x >= 0 for x in sizes)

    sections = keys.get("rope.dimension_sections", accepts, "four counts")[:3]
    return {
        "layer_types": [
            "linear_attention" if x else "full_attention" for x in is_linear[: config["num_hidden_layers"]]
        ],
        "rope_parameters": config["rope_parameters"] | {"mrope_section": sections, "mrope_interleaved": True},
    }


def llama4_layers(keys: Keys, config: Config) -> Config:
    """Layers that rotate attend within chunks, and the others have a temperature. A window of 0 turns both off."""
    keys.only("attention.sliding_window", 0, chunk := 8192)
    has_chunks = keys.count("attention.sliding_window", chunk, least=0) > 0
    rotates = keys.flags("attention.rope_pattern", config["num_hidden_layers"], 4 if has_chunks else 0)
    return {
        "no_rope_layers": [int(flag) for flag in rotates],
        "layer_types": ["chunked_attention" if has_chunks and flag else "full_attention" for flag in rotates],
        "attention_chunk_size": chunk if has_chunks else None,
        "attn_temperature_tuning": has_chunks,
        "use_qk_norm": config["num_local_experts"] != 128,  # no key has it, and only Maverick goes without
    }


def glm4_has_sections(keys: Keys) -> bool:
    """The text model of a GLM-4V does."""
    sections = keys.get("rope.dimension_sections", lambda value: isinstance(value, list), "a list", [])
    return len(sections) > 1 and all(sections[:2])


def deepseek_gating(keys: Keys) -> int:
    """Files of DeepSeek-V2 and of GLM-4.7-Flash lack the key. llama.cpp knows the second by its sizes."""
    is_glm = keys.count("block_count") in (47, 48) and keys.shape("token_embd.weight")[0] == 154880
    return keys.choice("expert_gating_func", 0, SOFTMAX, SIGMOID, default=0) or (SIGMOID if is_glm else SOFTMAX)


def grouped_experts(keys: Keys, config: Config) -> Config:
    """As in DeepSeek's models: after some dense layers, beside shared experts, and chosen from the best groups."""
    if config["first_k_dense_replace"] >= config["num_hidden_layers"]:
        for key in ("expert_count", "expert_used_count", "expert_group_count", "expert_group_used_count"):
            keys.count(key, 0, least=0)
        return {}
    count, groups = keys.count("expert_count"), keys.count("expert_group_count", 0, least=0) or 1
    if count % groups or (groups > 1 and count == groups):
        raise keys.wrong("expert_group_count", f"equal groups of two or more of the {count} experts")
    if (used := keys.count("expert_group_used_count", 0, least=0) or groups) > groups:
        raise keys.wrong("expert_group_used_count", f"at most the {groups} groups")
    sizes = {"n_routed_experts": count, "num_experts_per_tok": experts_used(keys)}
    return sizes | {"moe_intermediate_size": expert_size(keys), "n_group": groups, "topk_group": used}


def latent_attention(keys: Keys, config: Config) -> Config:
    """Newer files give the sizes of the one latent head as the usual ones, and the real heads' as `_mla`."""
    heads, rank = config["num_attention_heads"], config["kv_lora_rank"]
    suffix = "_mla" if "attention.key_length_mla" in keys.values else ""
    head, values = (keys.count(f"attention.{x}_length{suffix}") for x in ("key", "value"))
    rotated = rotated_of(keys, head)
    keys.only("attention.head_count_kv", 1 if suffix else heads)
    if suffix:
        keys.only("attention.key_length", rank + rotated)
        keys.only("attention.value_length", rank)
    rope = rope_of(keys, rotated)
    if multiplier := round(10 * log_multiplier(keys, rope), 6):  # the converter writes a tenth of it
        rope |= {"mscale": multiplier, "mscale_all_dim": multiplier}
    sizes = {"qk_rope_head_dim": rotated, "qk_nope_head_dim": head - rotated, "v_head_dim": values}
    return sizes | {"num_key_value_heads": heads, "rope_parameters": rope}


def deepseek_v2(keys: Keys, config: Config) -> Config:
    modeling = importlib.import_module("transformers.models.deepseek_v2.modeling_deepseek_v2")
    if not any("mscale" in name for name in vars(modeling)):
        raise InvalidInputError(
            f"{keys.where} is a DeepSeek-V2, whose attention lacks YaRN's scale in transformers "
            f"{transformers.__version__}; expected a newer transformers"
        )
    return {"topk_method": "group_limited_greedy" if config.get("n_group", 1) > 1 else "greedy"}
