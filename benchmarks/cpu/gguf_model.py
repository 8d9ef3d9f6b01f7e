"""A GGUF file beside llama.cpp: its size in memory, its greedy tokens, and tokens a second."""

import ctypes
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llama_cpp
import torch
import transformers
from torch import Tensor

import torch_layered_mm as lmm
from benchmarks.cpu import llama
from benchmarks.quality import MODEL

TOKENS = 48
WAYS = {
    "float32": (torch.float32, None),
    "float32, precision=int8": (torch.float32, "auto:precision=int8"),
    "float16": (torch.float16, None),
}


def _greedy(step: Callable[[Tensor], Tensor], prompt: Tensor) -> tuple[list[int], float]:
    tokens, times = [int(step(prompt).argmax())], []
    while len(tokens) < TOKENS:
        start = time.perf_counter()
        tokens.append(int(step(torch.tensor([tokens[-1:]])).argmax()))
        times.append(time.perf_counter() - start)
    return tokens, round(1 / statistics.median(times), 1)


def _decoder(model: Any) -> Callable[[Tensor], Tensor]:
    cache = transformers.DynamicCache(config=model.config)
    return lambda tokens: model(tokens, past_key_values=cache).logits[0, -1]


def measure() -> dict[str, Any]:
    """SmolLM2's Q4_K_M, as llama.cpp quantizes it."""
    chat = [{"role": "user", "content": "What is a matrix?"}]
    prompt = transformers.AutoTokenizer.from_pretrained(MODEL).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]
    with tempfile.TemporaryDirectory() as folder:
        dense, path = Path(folder, "f32.gguf"), Path(folder, "q4_k_m.gguf")
        llama.write_gguf(original := transformers.AutoModelForCausalLM.from_pretrained(MODEL), dense, "F32")
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M
        llama_cpp.llama_model_quantize(bytes(dense), bytes(path), ctypes.byref(options))
        theirs, speed = _greedy(llama.decoder(path, original.config.vocab_size), prompt)
        results = {"llama.cpp": {"bytes": path.stat().st_size, "same tokens": TOKENS, "tokens a second": speed}}
        for name, (dtype, strategy) in WAYS.items():
            model = lmm.load_pretrained(path, dtype=dtype)
            lmm.quantize_model(model, None, strategy=strategy)
            ours, speed = _greedy(_decoder(model), prompt)
            same = next((index for index in range(TOKENS) if ours[index] != theirs[index]), TOKENS)
            results[name] = {"bytes": model.get_memory_footprint(), "same tokens": same, "tokens a second": speed}
    return results
