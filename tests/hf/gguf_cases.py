"""Tiny models of each GGUF architecture, with the keys that their files have beside the usual ones."""

import copy
import math
import re
from collections.abc import Callable
from typing import NamedTuple

import torch

from tests.hf.gguf_converter import HEAD, VOCABULARY, dense_model, fused, tensors_of, usual_keys, write


class Case(NamedTuple):
    architecture: str
    model_type: str
    fields: dict
    keys: dict
    change: Callable | None = None  # of the tensors
    tensors: dict | None = None  # that are none of the model's

    def written(self, path, kind="F32", keys=None, tensors=None, **options):
        """The transformers model that the file stands for."""
        model = dense_model(self.model_type, copy.deepcopy(self.fields))
        own = usual_keys(model.config) | self.keys
        stored = tensors_of(model, self.architecture, own, kind, change=self.change, **options)
        write(path, self.architecture, own | (keys or {}), stored | (self.tensors or {}) | (tensors or {}))
        return model

    def but(self, fields=None, keys=None, **others):
        return self._replace(fields=self.fields | (fields or {}), keys=self.keys | (keys or {}), **others)


def fuse_qkv(tensors):
    fused(tensors, "attn_qkv", ("attn_q", "attn_k", "attn_v"))


def fuse_experts(tensors):
    fused(tensors, "ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"), 1)


def fuse_qwen35(tensors):
    fused(tensors, "attn_qkv_gate", ("attn_qkv", "attn_gate"))
    fused(tensors, "ssm_beta_alpha", ("ssm_beta", "ssm_alpha"))
    fuse_qkv(tensors)


def without(pattern):
    return lambda tensors: [tensors.pop(name) for name in [*tensors] if re.search(pattern, name)]


def gemma(slides, shared, **fields):
    """The fields and the keys of one whose layers have inputs of their own."""
    fields |= {
        "num_hidden_layers": len(slides),
        "layer_types": ["sliding_attention" if x else "full_attention" for x in slides],
        "sliding_window": 8, "num_kv_shared_layers": shared, "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": VOCABULARY, "final_logit_softcapping": 30.0, "tie_word_embeddings": True,
    }  # fmt: skip
    return fields, {
        "attention.sliding_window": 8, "attention.sliding_window_pattern": slides, "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": 32, "rope.freq_base_swa": 1e4,
    }  # fmt: skip


def draft(block):
    return {f"blk.{block}.{name}.weight": torch.ones(64) for name in ("attn_norm", "nextn.enorm")}


WHOLE, HALF = {"rope.dimension_count": HEAD}, {"rope.dimension_count": HEAD // 2}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 16}
ROUTED = {"expert_count": 8, "expert_used_count": 2, "expert_feed_forward_length": 32}
GROUPED = {
    "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 1,
    "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "n_shared_experts": 2,
}  # fmt: skip
GROUPED_KEYS = ROUTED | {
    "expert_shared_count": 2, "leading_dense_block_count": 1, "expert_weights_scale": 2.5, "expert_weights_norm": True,
    "expert_group_count": 4, "expert_group_used_count": 2, "expert_gating_func": 2,
}  # fmt: skip

# fmt: off
LLAMA = Case("llama", "llama", {"attention_bias": True, "mlp_bias": True}, WHOLE)
QWEN35 = Case(
    "qwen35", "qwen3_5_text",
    {
        "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": HEAD,
        "linear_value_head_dim": HEAD, "linear_num_key_heads": 2, "linear_num_value_heads": 6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [2, 1, 1]},
    },
    {
        "rope.dimension_sections": [2, 1, 1, 0], "rope.dimension_count": 8, "ssm.conv_kernel": 4,
        "ssm.state_size": HEAD, "ssm.group_count": 2, "ssm.time_step_rank": 6, "ssm.inner_size": 6 * HEAD,
        "full_attention_interval": 2,
    },
)
GEMMA4 = Case(
    "gemma4", "gemma4_text", *gemma([True, False] * 2, 2, global_head_dim=64),
    tensors={"rope_freqs.weight": torch.tensor([1.0] * 8 + [1e30] * 24)},
).but(keys={
    f"{key}{suffix}": size for suffix, size in (("", 64), ("_swa", HEAD))
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count")
})
LLAMA4 = Case(
    "llama4", "llama4_text",
    {
        "num_local_experts": 4, "intermediate_size": 32, "intermediate_size_mlp": 96, "num_hidden_layers": 4,
        "interleave_moe_layer_step": 2,
    },
    WHOLE | ROUTED | {
        "expert_count": 4, "expert_used_count": 1, "feed_forward_length": 96, "interleave_moe_layer_step": 2,
    },
)
GLM4 = Case("glm4", "glm4", {}, HALF)
DEEPSEEK = Case(
    "deepseek2", "deepseek_v3",
    GROUPED | {
        "q_lora_rank": 96, "kv_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": HEAD, "v_head_dim": 2 * HEAD,
        "head_dim": ..., "num_key_value_heads": 4, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
    GROUPED_KEYS | HALF | {
        "attention.head_count_kv": 1, "attention.q_lora_rank": 96, "attention.kv_lora_rank": 64,
        "attention.key_length": 80, "attention.value_length": 64, "attention.key_length_mla": 48,
        "attention.value_length_mla": 64, "rope.scaling.yarn_log_multiplier": 0.1,
    },
)
OLDER_DEEPSEEK = DEEPSEEK.but(keys={
    "attention.head_count_kv": 4, "attention.key_length": 48, "attention.key_length_mla": None,
    "attention.value_length_mla": None,
})
DEEPSEEK_V2 = OLDER_DEEPSEEK.but(
    {
        "q_lora_rank": None, "topk_method": "group_limited_greedy",
        "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    },
    {
        "attention.q_lora_rank": None, "expert_gating_func": None, "expert_weights_norm": None,
        "rope.scaling.yarn_log_multiplier": 0.0707,
    },
    model_type="deepseek_v2",
)

CASES = {
    "granite": Case(
        "granite", "granite",
        {
            "head_dim": ..., "attention_multiplier": 0.1, "embedding_multiplier": 12.0, "residual_multiplier": 0.22,
            "logits_scaling": 8.0, "tie_word_embeddings": True,
        },
        HALF | {
            "attention.scale": 0.1, "embedding_scale": 12.0, "residual_scale": 0.22, "logit_scale": 8.0,
            "expert_count": 0, "expert_used_count": 0, "ssm.state_size": 256, "rope.scaling.finetuned": True,
        },
    ),
    "mistral3": Case(
        "mistral3", "ministral3",
        {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}},
        WHOLE | {"rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": 0.1},
    ),
    "gpt-oss": Case(
        "gpt-oss", "gpt_oss",
        {
            "num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 32, "sliding_window": 8,
            "rope_parameters": YARN | {"truncate": False},
        },
        ROUTED | {"attention.sliding_window": 8},
    ),
    "qwen35": QWEN35,
    "gemma4": GEMMA4.but({"use_double_wide_mlp": True}, {"feed_forward_length": [96, 96, 192, 192]}),
    "gemma3n": Case(
        "gemma3n", "gemma3n_text",
        *gemma([True, False] * 2, 2, laurel_rank=32, activation_sparsity_pattern=[0.95, 0.5, 0.0, 0.0]),
    ).but(keys={
        "altup.active_idx": 0, "altup.num_inputs": 4, "attention.shared_kv_layers": 2.0,
        "activation_sparsity_scale": [1.6448536, 0.0, -math.inf, -math.inf],
    }),
    "llama4": LLAMA4,
    "glm4": GLM4,
    "glm4moe": Case(
        "glm4moe", "glm4_moe", GROUPED | {"attention_bias": True, "use_qk_norm": True},
        GROUPED_KEYS | HALF | {"block_count": 3, "nextn_predict_layers": 1}, tensors=draft(2),
    ),
    "deepseek2": DEEPSEEK,
    "gemma-embedding": Case(
        "gemma-embedding", "gemma3_text",
        {
            "use_bidirectional_attention": True, "sliding_window": 16, "query_pre_attn_scalar": HEAD,
            "layer_types": ["sliding_attention", "full_attention"],
        },
        {
            "attention.sliding_window": 16, "attention.sliding_window_pattern": 2, "attention.causal": False,
            "pooling_type": 1,
        },
    ),
}
VARIANTS = {
    "llama with every bias": LLAMA,
    "llama with some biases": LLAMA.but(change=without(r"(output|ffn_\w+)\.bias")),
    "llama with fused qkv": LLAMA.but(change=fuse_qkv),
    "qwen3 with yarn_attn_factor": Case(
        "qwen3", "qwen3", {"rope_parameters": YARN}, {"rope.scaling.yarn_attn_factor": 0.88}
    ),
    "mistral3 without a temperature": Case("mistral3", "mistral", {"sliding_window": None}, WHOLE),
    "qwen35 joined": QWEN35.but(
        keys={
            "block_count": 3, "nextn_predict_layers": 1, "attention.recurrent_layers": [True, False, False],
            "full_attention_interval": 4,
        },
        change=fuse_qwen35, tensors=draft(2),
    ),
    "gemma4 with experts": GEMMA4.but(
        {
            "enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32,
            "attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0,
        },
        ROUTED | {"attention.head_count_kv": [2, 1, 2, 1], "embedding_length_per_layer_input": 0},
        change=fuse_qkv, tensors=GEMMA4.tensors | {"blk.3.attn_k.weight": torch.ones(64, 64)},
    ),
    "llama4 with 128 experts": LLAMA4.but({"num_local_experts": 128, "use_qk_norm": False}, {"expert_count": 128}),
    "glm4 with sections": GLM4.but(keys={"rope.dimension_sections": [2, 3, 3, 0]}),
    "deepseek2 with kv_b and fused experts": OLDER_DEEPSEEK.but(change=fuse_experts),
    "deepseek2 with a softmax": DEEPSEEK_V2,
}
# fmt: on
