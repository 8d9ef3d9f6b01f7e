"""A GGUF file under `replay` beside llama.cpp: its size in memory, its greedy tokens, and tokens a second."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

import torch_layered_mm as lmm
from benchmarks.cpu import generating, llama, model
from benchmarks.cpu.generating import LONG_PROMPT, NEW_TOKENS, PEER
from benchmarks.quality import MODEL

COMPARED = 48  # tokens
WAYS = {
    "as it loads, in float32": (None, None),
    "`precision=int8`": (None, model.INT8),
    "float16": (torch.float16, None),
}


def measure() -> dict[str, Any]:
    """SmolLM2's Q4_K_M, as llama.cpp quantizes it."""
    with tempfile.TemporaryDirectory() as folder:
        llama.quantize_gguf(model.dense(), path := Path(folder, "q4_k_m.gguf"), "Q4_K_M")
        field, sizes = {PEER: generating.llama_cpp_generator(path, model.dense())}, {PEER: path.stat().st_size}
        for name, (dtype, strategy) in WAYS.items():
            loaded = lmm.load_pretrained(path, dtype=dtype)
            lmm.quantize_model(loaded, None, strategy=strategy)
            field[name], sizes[name] = generating.generator(loaded), loaded.get_memory_footprint()
    chat, tokenizer = [{"role": "user", "content": "What is a matrix?"}], AutoTokenizer.from_pretrained(MODEL)
    question = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    texts = {name: run(question, COMPARED).flatten()[-COMPARED:] for name, run in field.items()}
    new, prompt = generating.speeds(field, 8, NEW_TOKENS, 7), generating.speeds(field, LONG_PROMPT, 1, 7)
    return {
        name: {
            "bytes": sizes[name],
            "same tokens": int((texts[name] == texts[PEER]).cumprod(0).sum()),
            "new tokens a second": new[name],
            "prompt tokens a second": prompt[name],
        }
        for name in field
    }
