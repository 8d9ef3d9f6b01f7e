"""Tiny models of many of transformers' architectures, made by shrinking each one's default config."""

import torch
import transformers

import torch_layered_mm as lmm
from tests.quant.reference import values_of

TEXT = [
    "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi", "phi3", "gpt2", "gpt_neox", "gptj",
    "gpt_bigcode", "opt", "bloom", "falcon", "mpt", "stablelm", "starcoder2", "olmo", "olmo2", "granite", "cohere",
    "glm4", "smollm3", "persimmon", "nemotron", "biogpt", "xglm", "codegen", "helium", "exaone4", "mixtral",
    "qwen2_moe", "qwen3_moe", "olmoe", "gpt_oss", "granitemoe", "deepseek_v3", "glm4_moe", "phimoe",
]  # fmt: skip
STATE_SPACE = ["mamba", "mamba2", "falcon_mamba", "jamba", "lfm2"]
ENCODERS = [
    "bert", "roberta", "albert", "electra", "distilbert", "deberta-v2", "mpnet", "modernbert", "nomic_bert",
    "xlm-roberta", "roformer", "esm",
]  # fmt: skip
SEQUENCE_TO_SEQUENCE = ["t5", "mt5", "bart", "mbart", "marian", "pegasus", "m2m_100", "blenderbot"]
VISION = ["vit", "deit", "beit", "dinov2", "siglip_vision_model", "clip_vision_model", "convnext", "swin"]
AUDIO = ["wav2vec2", "hubert", "wavlm", "whisper", "audio-spectrogram-transformer"]
MULTIMODAL = ["clip", "siglip", "llava", "gemma3", "paligemma"]
ALL = TEXT + STATE_SPACE + ENCODERS + SEQUENCE_TO_SEQUENCE + VISION + AUDIO + MULTIMODAL

SIZES = {
    32: [
        "hidden_size", "d_model", "n_embd", "dim", "embedding_size", "word_embed_proj_dim", "projection_dim",
        "projection_size", "pooler_hidden_size",
    ],
    64: [
        "intermediate_size", "d_ff", "n_inner", "ffn_dim", "hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim",
        "ffn_hidden_size", "vocab_size", "moe_intermediate_size", "shared_expert_intermediate_size",
        "decoder_vocab_size",
    ],
    2: [
        "num_hidden_layers", "num_layers", "n_layer", "n_layers", "encoder_layers", "decoder_layers",
        "num_decoder_layers", "num_attention_heads", "n_head", "n_heads", "num_heads", "num_key_value_heads",
        "encoder_attention_heads", "decoder_attention_heads", "num_experts_per_tok",
    ],
    4: [
        "num_local_experts", "num_experts",
    ],
    16: [
        "head_dim", "d_kv", "image_size",
    ],
    8: [
        "patch_size", "rotary_dim",
    ],
    1: [
        "pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id", "forced_eos_token_id",
    ],
}  # fmt: skip
_GROUPED_ROUTER = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
SPECIAL = {
    "deepseek_v3": _GROUPED_ROUTER
    | dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 16)
    | {"qk_head_dim": 32},
    "glm4_moe": _GROUPED_ROUTER,
    "codegen": {"n_head": 4},
    "mamba2": {"num_heads": 4, "n_groups": 1, "state_size": 8, "chunk_size": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"block_auto_adjust_ff_dim": False},
    "esm": {"mask_token_id": 2},
    "convnext": {"hidden_sizes": [16, 32], "depths": [1, 1], "num_stages": 2, "patch_size": 2},
    "swin": {"embed_dim": 16, "depths": [1, 1], "num_heads": [2, 2], "window_size": 2, "patch_size": 2},
    "whisper": {"max_source_positions": 4, "num_mel_bins": 8, "begin_suppress_tokens": None},
    "audio-spectrogram-transformer": {"max_length": 16, "num_mel_bins": 16},
    "llava": {"image_token_index": 63},
    "paligemma": {"image_token_index": 63},
    "gemma3": {"image_token_index": 63, "mm_tokens_per_image": 4},
    **{
        kind: {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
        for kind in AUDIO[:3]
    },
}
_DERIVED = (
    "layer_types",
    "no_rope_layers",
    "full_attn_idxs",
    "out_features",
    "out_indices",
    "stage_names",
    "time_step_rank",
    "mamba_dt_rank",
    "num_kv_heads",
    "mlp_layer_types",
)


def _shrunk(values):
    small = {name: size for size, names in SIZES.items() for name in names}
    return {
        name: _shrunk(value) if name.endswith("_config") and isinstance(value, dict) else small.get(name, value)
        for name, value in values.items()
        if name not in _DERIVED
    }


def build(kind):
    """A model, and the keywords of a call."""
    torch.manual_seed(0)
    config_class = transformers.CONFIG_MAPPING[kind]
    config = config_class.from_dict(_shrunk(config_class().to_dict()) | SPECIAL.get(kind, {}))
    tokens, pixels = torch.tensor([[3, 5, 4, 7, 5, 9]]), torch.randn(1, 3, 16, 16)
    auto, inputs = transformers.AutoModel, {"input_ids": tokens}
    if kind in TEXT + STATE_SPACE:
        auto = transformers.AutoModelForCausalLM
    elif kind in SEQUENCE_TO_SEQUENCE:
        auto, inputs["decoder_input_ids"] = transformers.AutoModelForSeq2SeqLM, tokens
    elif kind in VISION:
        inputs = {"pixel_values": pixels}
    elif kind == "whisper":
        inputs = {"input_features": torch.randn(1, 8, 8), "decoder_input_ids": tokens}
    elif kind in AUDIO:
        inputs = {"input_values": torch.randn(1, 16, 16) if "spectrogram" in kind else torch.randn(1, 2000)}
    elif kind in MULTIMODAL:
        inputs["pixel_values"] = pixels
        if hasattr(config, "image_token_index"):
            auto = transformers.AutoModelForImageTextToText
            inputs["input_ids"] = torch.cat([torch.full((1, 4), 63), tokens], 1)
    return auto.from_config(config), inputs


@torch.no_grad()
def output(model, inputs, dtype):
    torch.manual_seed(0)
    result = model(**{name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()})
    return next(value for value in result.values() if isinstance(value, torch.Tensor))


def with_values_of(dense, packed):
    """Gives a dense twin the values that a quantized model's weights stand for."""
    for name, weight in packed.named_parameters(remove_duplicate=False):
        if isinstance(weight, lmm.QuantizedTensor):
            is_turned = type(dense.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D"
            dense.get_parameter(name).data.copy_(values_of(weight).T if is_turned else values_of(weight))
    return dense
