"""llama.cpp's own decoding of a transformers Llama."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch

CONTEXT = 512


def write_gguf(model: Any, path: Path, kind: str = "Q4_0", embedding: str | None = None) -> None:
    """Every matrix gets that type, but for the embedding and the head if they have their own.

    Q4_0 has the bits of int4-g32. There is no tokenizer.
    """
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(CONTEXT)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # ggml's rotary pairs are neighbours
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        values, target = weight.detach().float().numpy(), names.get_name(name, (".weight",))
        if weight.dim() == 2:
            type_ = gguf.GGMLQuantizationType[kind if target.startswith("blk") else embedding or kind]
            writer.add_tensor(target, gguf.quantize(values, type_), raw_dtype=type_)
        else:
            writer.add_tensor(target, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize_gguf(model: Any, path: Path, kind: str, embedding: str | None = None, importance: Any = None) -> None:
    """With llama.cpp's own quantizer. `importance` has a float32 tensor by each weight's name."""
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if embedding:
        options.token_embedding_type = options.output_tensor_type = gguf.GGMLQuantizationType[embedding]
    if importance:
        entry, floats = llama_cpp.llama_model_imatrix_data, ctypes.POINTER(ctypes.c_float)
        entries = (entry(name.encode(), ctypes.cast(x.data_ptr(), floats), len(x)) for name, x in importance.items())
        options.imatrix = (entry * (len(importance) + 1))(*entries)
    write_gguf(model, source := path.with_suffix(".dense"), "F32")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
        raise SystemExit(f"llama.cpp failed to make {kind}")


def decoder(path: Path, vocabulary: int) -> Callable[..., torch.Tensor]:
    """A function from the next tokens to the last one's logits, on as many threads as PyTorch has."""
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    options = llama_cpp.llama_context_default_params()
    options.n_ctx, options.n_threads, options.n_threads_batch = CONTEXT, *[torch.get_num_threads()] * 2
    context = llama_cpp.llama_init_from_model(model, options)

    def step(tokens: torch.Tensor, afresh: bool = False) -> torch.Tensor:
        if afresh:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        array = (ctypes.c_int32 * tokens.numel())(*tokens.flatten().tolist())
        if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(array, len(array))):
            raise RuntimeError("llama.cpp failed to decode")
        return torch.from_numpy(np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, -1), (vocabulary,)))

    return step
