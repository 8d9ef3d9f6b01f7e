"""Writes a transformers model with the keys and tensors that llama.cpp's converter gives it."""

import re

import gguf
import pytest
import torch
import transformers

Type = gguf.GGMLQuantizationType
VOCABULARY, HEAD = 288, 32
IS_OLDEST = transformers.__version__.startswith("5.0.")
SIZES = {
    "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": HEAD, "vocab_size": VOCABULARY, "max_position_embeddings": 256,
    "tie_word_embeddings": False, "pad_token_id": None, "bos_token_id": 260, "eos_token_id": 261,
}  # fmt: skip
USUAL_KEYS = {
    "block_count": "num_hidden_layers", "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size", "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads", "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps", "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
}  # fmt: skip


def dense_model(model_type, fields):
    """No norm stays 1 and no bias 0, so that a tensor in the wrong place shows. A field of `...` is left out."""
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    if IS_OLDEST and model_type == "deepseek_v2":
        pytest.skip("this transformers gets DeepSeek-V2's YaRN and its groups of experts wrong")
    fields = {name: value for name, value in (SIZES | fields).items() if value is not ...}
    auto = transformers.AutoModel if fields.get("use_bidirectional_attention") else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(model_type, **fields), attn_implementation="eager")
    for name, x in model.state_dict().items():
        x.normal_(0, fields["hidden_size"] ** -0.5) if x.dim() > 1 else x.add_(0.2 * torch.randn_like(x))
        x *= 0.2 if re.search(r"q_norm|post_\w+norm|_coefs", name) else 1  # or a deep model magnifies its rounding
    return model.eval()


def usual_keys(config):
    fields = config.to_dict()
    rope = fields["rope_parameters"].get("full_attention", fields["rope_parameters"])
    keys = {key: fields.get(name) for key, name in USUAL_KEYS.items()} | {"rope.freq_base": float(rope["rope_theta"])}
    if rope["rope_type"] == "yarn":
        keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": rope["factor"]}
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    return keys


def _linear_attention(key, x):
    """For 2 key heads with 3 value heads each."""
    heads = torch.tensor([0, 3, 1, 4, 2, 5])
    rows = (HEAD * heads[:, None] + torch.arange(HEAD)).flatten()
    if re.search(r"in_proj_qkv|conv1d", key):
        return torch.cat([x[: 4 * HEAD], x[4 * HEAD :][rows]]).squeeze()
    if re.search(r"in_proj_[zab]\.|A_log|dt_bias", key):
        return x[rows if "_z." in key else heads]
    return x[:, rows] if "out_proj" in key else x


def _moved(architecture, keys, state):
    """The tensors by llama.cpp's names. No value changes."""
    code = next(code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(code, keys["block_count"]), {}
    own_names = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}
    for key, x in state.items():
        block = f"blk.{key.split('.')[2]}" if ".layers." in key else None
        if found := re.search(r"\.experts\.(\w+?)_proj(_bias)?$", key):
            parts = [found[1]] if architecture == "gemma4" else found[1].split("_")
            x = x.mT if architecture in ("gpt-oss", "llama4") and not found[2] else x
            pieces = [x[:, at :: len(parts)] for at in (0, 1)] if architecture == "gpt-oss" else x.chunk(len(parts), 1)
            suffix = "bias" if found[2] else "weight"
            tensors |= {f"{block}.ffn_{part}_exps.{suffix}": pieces[at] for at, part in enumerate(parts)}
        elif found := re.search(r"(altup_\w*projections)\.\d", key):
            stack = [state[f"model.{found[1]}.{index}.weight"] for index in range(3)]
            tensors[f"{names.get_name(f'model.{found[1]}')}.weight"] = torch.stack(stack)
        elif "kv_b_proj" in key and keys.get("attention.key_length_mla"):
            k, v = x.unflatten(0, (keys["attention.head_count"], -1)).split([HEAD, 2 * HEAD], 1)
            tensors |= {f"{block}.attn_k_b.weight": k.mT, f"{block}.attn_v_b.weight": v}
        elif own := own_names.get(key.split(".", 3)[-1]):
            tensors[f"{block}.{own}"] = x
        else:
            if re.search(r"\.[qk]_proj\.", key) and architecture in ("llama", "granite", "mistral3"):
                x = x.unflatten(0, (-1, 2, keys["rope.dimension_count"] // 2)).transpose(1, 2).flatten(0, 2)
            if re.search(r"\.[qk]_proj\.", key) and architecture == "glm4" and "rope.dimension_sections" in keys:
                order = [*range(0, HEAD // 2, 2), *range(1, HEAD // 2, 2), *range(HEAD // 2, HEAD)]
                x = x.unflatten(0, (-1, HEAD))[:, order].flatten(0, 1)
            x = _linear_attention(key, x) if "linear_attn" in key else x
            key = key.replace("correction_bias", "correction.bias").replace("dt_bias", "dt_proj.bias")
            key = key if key.endswith((".weight", ".bias", "A_log")) else f"{key}.weight"
            tensors[names.get_name(key, (".weight", ".bias"))] = x
    return tensors


def fused(tensors, whole, parts, axis=0):
    """Joins the parts, in each block that has them all."""
    for first in [name for name in tensors if f".{parts[0]}." in name]:
        if tensors.keys() >= {*(names := [first.replace(parts[0], part) for part in parts])}:
            tensors[first.replace(parts[0], whole)] = torch.cat([tensors.pop(name) for name in names], axis)


def tensors_of(model, architecture, keys, kind="F32", kinds=None, change=None, scaled=None):
    """Each tensor's data and type. The model gets the values that they stand for.

    `kinds` has other types by parts of names, `change` edits the tensors in place, and those that match `scaled` get a
    `.scale`. A tensor is first made of the places of its values in the model, so that they can be put back.
    """
    state = {key if "model." in key or "lm_head" in key else f"model.{key}": x for key, x in model.state_dict().items()}
    if model.config.tie_word_embeddings:
        state.pop("lm_head.weight", None)
    values, sizes = torch.cat([x.flatten() for x in state.values()]), [x.numel() for x in state.values()]
    places = zip(state.items(), torch.arange(len(values)).split(sizes), strict=True)
    moved, tensors = _moved(architecture, keys, {key: at.view(x.shape) for (key, x), at in places}), {}
    if change:
        change(moved)
    is_kept = torch.zeros(len(values), dtype=torch.bool)
    for name, at in moved.items():
        x, own = values[at], Type[next((own for part, own in (kinds or {}).items() if part in name), kind)]
        is_matrix = x.dim() > 1 and name.endswith("weight") and "gate_inp" not in name
        own, scale = own if is_matrix and x.shape[-1] % 32 == 0 else Type.F32, torch.ones(1)
        if scaled and is_matrix and re.search(scaled, name):
            scale = tensors[name.replace("weight", "scale")] = torch.rand(len(x) if "_exps" in name else 1) + 0.5
        scale = scale.view(-1, *[1] * (x.dim() - 1))
        data = gguf.quantize((x / scale).numpy(), own)
        values[at], is_kept[at] = torch.from_numpy(gguf.dequantize(data, own).copy()) * scale, True
        if architecture in ("qwen35", "gemma-embedding") and re.search(r"(?<!ssm_)norm\.weight", name):
            data = data + 1
        tensors[name] = -x.exp() if name.endswith("ssm_a") else (data, own)
    for x, own in zip(state.values(), (values * is_kept).split(sizes), strict=True):  # a bias that is left out is 0
        x.copy_(own.view(x.shape))
    return tensors


def byte_tokens(*special):
    """The keys of a byte-level vocabulary. Its tokens from 262 on are `special`."""
    printable, spare = {*range(33, 127), *range(161, 173), *range(174, 256)}, iter(range(256, 512))
    tokens = [chr(byte if byte in printable else next(spare)) for byte in range(256)] + ["th", "the", "12", "34"]
    tokens += ["<|begin|>", "<|stop|>", *special]
    own = {
        "model": "gpt2", "pre": "gpt-2", "tokens": tokens + [f"<|{at}|>" for at in range(len(tokens), VOCABULARY)],
        "token_type": [1] * 260 + [3] * (VOCABULARY - 260), "merges": ["t h", "th e", "1 2", "3 4"],
        "bos_token_id": 260, "eos_token_id": 261,
    }  # fmt: skip
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()}


def write(path, architecture, keys, tensors):
    """A key or a tensor of None is left out."""
    writer = gguf.GGUFWriter(path, architecture)
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in (byte_tokens() | keys).items():
        if value is not None:
            name = key if key.startswith("tokenizer.") else f"{architecture}.{key}"
            adders.get(type(value), writer.add_array)(name, value)
    for name, x in tensors.items():
        if x is not None:
            data, kind = x if isinstance(x, tuple) else (x.numpy(), None)
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
