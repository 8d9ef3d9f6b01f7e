"""The architectures, a row each: how keys become a config, and how tensors become parameters."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ....checkpoints.gguf.files import GgufFiles
from ....checkpoints.settings import REQUIRED
from . import fields, gemma, layouts, steps
from .fields import (
    Field,
    Step,
    count,
    count_or,
    expert_size,
    experts_used,
    has_tensor,
    number,
    number_or,
    only,
    windows,
)
from .keys import Keys, metadata_of
from .layouts import Layout
from .rope import original_context, partial_heads, whole_heads

USUAL = (fields.heads, whole_heads)
PARTIAL = (fields.heads, partial_heads)


class Architecture(NamedTuple):
    name: str  # llama.cpp's
    model_type: str  # transformers'
    when: Field | None = None  # of the rows with one name, the first that fits a file is taken
    fields: Mapping[str, Any] = {}  # of the config, beside `COMMON_FIELDS`: each a `Field` or a constant
    steps: tuple[Step, ...] = USUAL  # in this order, after the fields
    of_no_effect: tuple[str, ...] = ()  # keys
    layouts: Mapping[str, Layout] = {}  # by patterns of parameters' names, before `COMMON_LAYOUTS`. The first counts
    optional: Mapping[str, float] = {}  # by patterns of tensors' names, the value of one that a file leaves out
    heads: tuple[str, ...] = ()  # linear layers that a file may have, and that the model's class lacks
    auto_tokenizer: bool = False  # whether `AutoTokenizer` opens its files in every release of transformers


COMMON_FIELDS: dict[str, Field] = {
    "num_hidden_layers": count("block_count"),
    "vocab_size": fields.size_of("token_embd.weight", 0),
    "max_position_embeddings": count("context_length"),
    "hidden_size": count("embedding_length"),
    "num_attention_heads": count("attention.head_count"),
    "tie_word_embeddings": lambda keys: "output.weight" not in keys.files.entries,
}
# Where a file lacks one of these, transformers' default holds.
OPTIONAL_FIELDS: dict[str, Field] = {
    "intermediate_size": count("feed_forward_length", None),
    "rms_norm_eps": lambda keys: keys.number("attention.layer_norm_rms_epsilon", None, may_be_zero=True),
}
STACK = r"\.experts\.(gate_up|down)_proj"
COMMON_LAYOUTS = {
    rf"{STACK}$": Layout(r"ffn_\1_exps.weight", axis=1),
    r"\.e_score_correction_bias$": Layout("exp_probs_b.bias"),
}

DRAFTS = {"num_hidden_layers": lambda keys: fields.draft_layers(keys).start}
ATTENTION_BIAS = {"attention_bias": has_tensor(r"\.attn_(q|k|v|qkv|output)\.bias$")}
BIASES = ATTENTION_BIAS | {"mlp_bias": has_tensor(r"\.ffn_(gate|up|down)\.bias$")}
ZERO_BIASES = {r"\.(attn_(q|k|v|output)|ffn_(gate|up|down))\.bias$": 0.0}
ROTARY_ROWS = {r"\.[qk]_proj\.": Layout(rows=layouts.neighbours_to_halves)}
NORMS_LESS_ONE = {r"(?<!linear_attn\.)norm\.weight$": Layout(values=lambda x: x - 1)}  # they add 1 as they run

EXPERTS = {"num_local_experts": count("expert_count"), "num_experts_per_tok": experts_used}
QWEN_EXPERTS = {
    "num_experts": count("expert_count"), "num_experts_per_tok": experts_used, "moe_intermediate_size": expert_size,
}  # fmt: skip
GROUPED_EXPERTS = DRAFTS | {
    "first_k_dense_replace": count("leading_dense_block_count", 0, least=0),
    "n_shared_experts": count("expert_shared_count", least=0),
    "routed_scaling_factor": number_or("expert_weights_scale", 1.0),
    "norm_topk_prob": fields.flag("expert_weights_norm"),
}
GEMMA_WITH_LAYER_INPUTS = {
    "intermediate_size": lambda keys: keys.counts("feed_forward_length", keys.count("block_count")),
    "hidden_size_per_layer_input": count("embedding_length_per_layer_input", 256, least=0),
    "final_logit_softcapping": lambda keys: keys.number("final_logit_softcapping", 30.0, may_be_zero=True) or None,
}

LLAMA = Architecture("llama", "llama", fields=BIASES, layouts=ROTARY_ROWS, optional=ZERO_BIASES, auto_tokenizer=True)
GLM4 = Architecture("glm4", "glm4", fields=DRAFTS | ATTENTION_BIAS, steps=PARTIAL, optional=ZERO_BIASES)
DEEPSEEK_V3 = Architecture(
    "deepseek2", "deepseek_v3",
    when=lambda keys: steps.deepseek_gating(keys) == steps.SIGMOID,
    fields=GROUPED_EXPERTS | {
        "q_lora_rank": count_or("attention.q_lora_rank", None), "kv_lora_rank": count("attention.kv_lora_rank"),
    },
    steps=(steps.latent_attention, steps.grouped_experts),
    layouts={r"\.kv_b_proj\.": Layout(otherwise=layouts.KEYS_AND_VALUES)},
    optional={r"\.exp_probs_b\.bias$": 0.0},
)  # fmt: skip

# fmt: off
ARCHITECTURES = (
    Architecture(
        "llama", "mixtral", when=count_or("expert_count", None),
        fields=EXPERTS, steps=(*USUAL, only("expert_weights_norm", True)), layouts=ROTARY_ROWS, auto_tokenizer=True,
    ),
    LLAMA,
    Architecture(
        "llama4", "llama4_text",
        fields=EXPERTS | {
            "intermediate_size": expert_size,
            "intermediate_size_mlp": count("feed_forward_length"),
            "interleave_moe_layer_step": count("interleave_moe_layer_step"),
        },
        steps=(*USUAL, steps.llama4_layers),
        layouts={rf"{STACK}$": Layout(r"ffn_\1_exps.weight", axis=1, is_transposed=True)},
    ),
    Architecture(
        "mistral3", "ministral3", when=number_or("attention.temperature_scale", None),
        steps=(*USUAL, steps.mistral_yarn, steps.mistral_temperature), layouts=ROTARY_ROWS,
    ),
    LLAMA._replace(name="mistral3", steps=(*USUAL, steps.mistral_yarn), auto_tokenizer=False),
    Architecture(
        "granite", "granite",
        fields=BIASES | {
            "logits_scaling": number("logit_scale"),
            "embedding_multiplier": number_or("embedding_scale", 1.0),
            "residual_multiplier": number_or("residual_scale", 1.0),
        },
        steps=(*USUAL, steps.granite_attention, only("rope.scaling.finetuned", True)),  # False turns rotation off
        of_no_effect=(  # Granite 4 has sizes for Mamba layers even without any. The last places images
            "ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size", "ssm.time_step_rank",
            "deepstack_mapping",
        ),
        layouts=ROTARY_ROWS, optional=ZERO_BIASES,
    ),
    Architecture(
        "phi3", "phi3",
        fields={
            "sliding_window": count_or("attention.sliding_window", None),
            "original_max_position_embeddings": original_context,
        },
        steps=PARTIAL, auto_tokenizer=True,
    ),
    Architecture("qwen2", "qwen2", optional=ZERO_BIASES, auto_tokenizer=True),
    Architecture("qwen3", "qwen3", fields=ATTENTION_BIAS, optional=ZERO_BIASES, auto_tokenizer=True),
    Architecture(
        "qwen2moe", "qwen2_moe",
        fields=QWEN_EXPERTS | {
            "norm_topk_prob": False,
            "shared_expert_intermediate_size": fields.size_of("blk.0.ffn_down_shexp.weight", -1),
        },
        steps=(*USUAL, only("expert_weights_norm", False)), optional=ZERO_BIASES, auto_tokenizer=True,
    ),
    Architecture(
        "qwen3moe", "qwen3_moe", fields=QWEN_EXPERTS | {"norm_topk_prob": True},
        steps=(*USUAL, only("expert_weights_norm", True)), auto_tokenizer=True,
    ),
    Architecture(
        "qwen35", "qwen3_5_text",
        fields=DRAFTS | {
            "linear_conv_kernel_dim": count("ssm.conv_kernel"),
            "linear_key_head_dim": count("ssm.state_size"),
            "linear_value_head_dim": count("ssm.state_size"),
            "linear_num_key_heads": count("ssm.group_count"),
            "linear_num_value_heads": count("ssm.time_step_rank"),
        },
        steps=(*PARTIAL, steps.linear_attention),
        layouts=NORMS_LESS_ONE | {
            r"\.(in_proj_qkv|conv1d)\.": Layout(rows=layouts.value_heads_last),
            r"\.in_proj_[zab]\.": Layout(rows=layouts.value_heads),
            r"\.out_proj\.": Layout(columns=layouts.value_heads),
            r"\.dt_bias$": Layout("ssm_dt.bias", rows=layouts.value_heads),
            r"\.A_log$": Layout("ssm_a", rows=layouts.value_heads, values=lambda x: (-x).log()),
        },
    ),
    Architecture(
        "gemma2", "gemma2",
        fields={
            "attn_logit_softcapping": number("attn_logit_softcapping", 50.0),
            "final_logit_softcapping": number("final_logit_softcapping", 30.0),
        },
        steps=(*USUAL, windows(2, 4096), gemma.query_scale(largest=46)), layouts=NORMS_LESS_ONE, auto_tokenizer=True,
    ),
    Architecture(
        "gemma3", "gemma3_text", fields={"final_logit_softcapping": number_or("final_logit_softcapping", None)},
        steps=(*USUAL, windows(6, 0), gemma.query_scale(largest=62), gemma.local_rope),
        layouts=NORMS_LESS_ONE, auto_tokenizer=True,
    ),
    Architecture(
        "gemma-embedding", "gemma3_text",
        fields={"architectures": ["Gemma3TextModel"], "use_bidirectional_attention": True},
        steps=(*USUAL, windows(6), gemma.query_scale(), gemma.local_rope, only("attention.causal", False)),
        of_no_effect=("dense_2_feat_in", "dense_2_feat_out", "dense_3_feat_in", "dense_3_feat_out"),  # as the shapes
        layouts=NORMS_LESS_ONE, heads=("dense_2", "dense_3"),
    ),
    Architecture(
        "gemma3n", "gemma3n_text",
        fields=GEMMA_WITH_LAYER_INPUTS | {"laurel_rank": fields.size_of("blk.0.laurel_l.weight", 0)},
        steps=(
            *USUAL, windows(5), gemma.local_rope, gemma.borrowed_keys(20), gemma.layer_inputs, gemma.altup,
            gemma.sparsity,
        ),
        layouts={
            r"\.altup_projections\.": Layout("altup_proj.weight", is_stacked=True),
            r"\.altup_unembed_projections\.": Layout("altup_unembd_proj.weight", is_stacked=True),
        },
    ),
    Architecture(
        "gemma4", "gemma4_text", fields=GEMMA_WITH_LAYER_INPUTS,
        steps=(
            windows(REQUIRED), gemma.two_kinds_of_heads, gemma.local_rope, gemma.borrowed_keys(), gemma.layer_inputs,
            gemma.double_widths, gemma.experts_beside_the_mlp,
        ),
        layouts={
            r"\.router\.scale$": Layout("ffn_gate_inp.scale"), r"\.per_expert_scale$": Layout("ffn_down_exps.scale"),
        },
        optional={r"\.(layer_output_scale\.weight|ffn_down_exps\.scale)$": 1.0},
    ),
    Architecture(
        "gpt-oss", "gpt_oss", fields=EXPERTS | {"intermediate_size": expert_size},
        steps=(*USUAL, windows(2), steps.gpt_oss_yarn), of_no_effect=("feed_forward_length",),
        layouts={
            r"\.gate_up_proj$": Layout("ffn_gate_up_exps.weight", 1, layouts.interleaved, is_transposed=True),
            r"\.gate_up_proj_bias$": Layout("ffn_gate_up_exps.bias", 1, layouts.interleaved),
            r"\.down_proj$": Layout("ffn_down_exps.weight", 1, is_transposed=True),
            r"\.down_proj_bias$": Layout("ffn_down_exps.bias", 1),
        },
    ),
    GLM4._replace(when=steps.glm4_has_sections, layouts={r"\.[qk]_proj\.": Layout(rows=layouts.halves_to_neighbours)}),
    GLM4,
    Architecture(
        "glm4moe", "glm4_moe",
        fields=GROUPED_EXPERTS | ATTENTION_BIAS | {"use_qk_norm": has_tensor(r"\.attn_q_norm\.weight$")},
        steps=(*PARTIAL, steps.grouped_experts, only("expert_gating_func", 0, steps.SIGMOID)), optional=ZERO_BIASES,
    ),
    DEEPSEEK_V3,
    DEEPSEEK_V3._replace(
        model_type="deepseek_v2", when=None,
        steps=(*DEEPSEEK_V3.steps, steps.deepseek_v2, only("expert_weights_norm", False)),
    ),
)
# fmt: on


def has_own_tokenizer(files: GgufFiles) -> bool:
    return any(
        row.name == files.metadata.get("general.architecture") and not row.auto_tokenizer for row in ARCHITECTURES
    )


def architecture_of(files: GgufFiles) -> tuple[Architecture, Keys]:
    name = metadata_of(files).choice("general.architecture", *dict.fromkeys(row.name for row in ARCHITECTURES))
    keys = Keys(files, name)
    return next(row for row in ARCHITECTURES if row.name == name and (row.when is None or row.when(keys))), keys
