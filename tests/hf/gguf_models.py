"""Writes a transformers model as a GGUF file, with random blocks of any type, and gives the model those values."""

import gguf
import numpy as np
import torch
import transformers

Type = gguf.GGMLQuantizationType
# For the types that gguf can't quantize, where a block's float16 factors lie.
FACTORS = {
    "Q2_K": (80, 84),
    "Q3_K": (108, 110),
    "Q4_K": (0, 4),
    "Q5_K": (0, 4),
    "Q6_K": (208, 210),
    "IQ4_NL": (0, 2),
    "IQ4_XS": (0, 2),
}
TYPES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4", *FACTORS]
ARCHITECTURES = {
    "mixtral": "llama",
    "mistral": "llama",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
}
NAMES = {
    "embed_tokens": "token_embd", "lm_head": "output", "norm": "output_norm", "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv", "self_attn.o_proj": "attn_output", "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm", "post_attention_layernorm": "ffn_norm", "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up", "mlp.gate_up_proj": "ffn_up", "mlp.down_proj": "ffn_down", "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp", "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp", "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "pre_feedforward_layernorm": "ffn_norm", "post_feedforward_layernorm": "post_ffw_norm",
}  # fmt: skip


def random_data(shape, kind, random):
    """As the file stores it, with values of about 0.05."""
    if kind not in FACTORS:
        return gguf.quantize(random.normal(0, 0.05, shape).astype(np.float32), Type[kind])
    (start, stop), (values, size) = FACTORS[kind], gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = random.integers(256, size=(np.prod(shape) // values, size), dtype=np.uint8)
    factors = (
        random.uniform(0.5, 1, (len(blocks), 1))
        * [1, {"Q2_K": 1.5, "Q4_K": 7.5}.get(kind, 15.5)][: (stop - start) // 2]
    )
    blocks[:, start:stop] = factors.astype(np.float16).view(np.uint8)
    blocks[:, start:stop] = (
        (factors / 20 / gguf.dequantize(blocks[:64], Type[kind]).std()).astype(np.float16).view(np.uint8)
    )
    return blocks.reshape(*shape[:-1], -1)


def tiny(kind="llama", **fields):
    sizes = {
        "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4,
        "num_key_value_heads": 2, "vocab_size": 16, "max_position_embeddings": 64, "pad_token_id": None,
    }  # fmt: skip
    if "moe" in kind or kind == "mixtral":
        sizes |= {"num_local_experts" if kind == "mixtral" else "num_experts": 3, "num_experts_per_tok": 2}
        sizes |= {
            "moe_intermediate_size": 256,
            "shared_expert_intermediate_size": 256,
            "norm_topk_prob": kind == "qwen3_moe",
        }
    if kind.startswith(("gemma", "qwen3")):
        sizes["head_dim"] = 128
    if kind.startswith("gemma"):
        sizes |= {"query_pre_attn_scalar": 128, "sliding_window": 4}
    config = transformers.AutoConfig.for_model(kind, **sizes | fields)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def _pieces(model):
    """Each tensor of the file, with the view of the model's weight that it holds."""
    is_gemma = model.config.model_type.startswith("gemma")
    for key, weight in model.named_parameters():
        words = key.removeprefix("model.").split(".")
        block, words = (f"blk.{words[1]}.", words[2:]) if words[0] == "layers" else ("", words)
        if "experts" in words:
            parts = words[-1].split("_")[:-1]
            yield from zip(
                (f"{block}ffn_{part}_exps.weight" for part in parts), weight.data.chunk(len(parts), 1), strict=True
            )
            continue
        name = "post_attention_norm" if is_gemma and "post_attention" in key else NAMES[".".join(words[:-1])]
        yield f"{block}{name}.{words[-1]}", weight.data[0] if name == "ffn_gate_inp_shexp" else weight.data


def write(model, path, kind="Q4_K", kinds=None, metadata=None, tensors=None, special=(), **options):
    """`kinds` has other types by parts of names. In `metadata` and `tensors`, None leaves one out.

    A key that starts with "/" is outside the architecture's names. `special` are the last tokens before `<s>`.
    """
    config, random = model.config, np.random.default_rng(0)
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    writer, rope = gguf.GGUFWriter(path, architecture, **options), config.rope_parameters
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    own = {
        "context_length": config.max_position_embeddings, "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size, "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads, "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps, "attention.key_length": head,
        "rope.dimension_count": head, "rope.freq_base": float(rope.get("full_attention", rope)["rope_theta"]),
        "vocab_size": config.vocab_size, "expert_used_count": getattr(config, "num_experts_per_tok", None),
        "expert_count": getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None),
        "expert_feed_forward_length": config.moe_intermediate_size if "moe" in architecture else None,
        "attention.sliding_window": config.sliding_window if "gemma" in architecture else None,
    }  # fmt: skip
    adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    adders |= {bool: writer.add_bool, list: writer.add_array}
    for key, value in (own | (metadata or {})).items():
        if value is not None:
            adders[type(value)](key[1:] if key[0] == "/" else f"{architecture}.{key}", value)
    writer.add_name("tiny")
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([*[*"abcdefghijk", "ab", "bc", "Ġ"][: 14 - len(special)], *special, "<s>", "</s>"])
    writer.add_token_types([1] * 14 + [3, 3])
    writer.add_token_merges(["a b", "b c"])
    writer.add_bos_token_id(14)
    writer.add_eos_token_id(15)

    for name, weight in _pieces(model):
        chosen = next((own for part, own in (kinds or {}).items() if part in name), kind)
        chosen = "F32" if weight.dim() == 1 or ("gate_inp" in name and chosen == kind) else chosen
        data = (
            random_data(weight.shape, chosen, random) + np.float32(1)
            if "norm" in name
            else random_data(weight.shape, chosen, random)
        )
        values = torch.from_numpy(gguf.dequantize(data, Type[chosen]).copy())
        if architecture == "llama" and ("attn_q" in name or "attn_k" in name):
            values = torch.cat(
                [values[0::2].unflatten(0, (-1, head // 2)), values[1::2].unflatten(0, (-1, head // 2))], 1
            ).flatten(0, 1)
        weight.copy_(values - 1 if "norm" in name and architecture.startswith("gemma") else values)
        if name not in (tensors or {}):
            writer.add_tensor(name, data, raw_dtype=Type[chosen])
    for name, data in (tensors or {}).items():
        if data is not None:
            writer.add_tensor(name, data.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
