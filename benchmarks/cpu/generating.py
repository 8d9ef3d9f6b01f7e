"""`generate` after `quantize_model` and `replay`, beside llama.cpp."""

import copy
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import torch_layered_mm as lmm
from benchmarks.cpu import llama, model

PEER = "llama.cpp"
NEW_TOKENS, LONG_PROMPT = 128, 250
# Those of Llama 3.2 1B.
BILLION = {
    "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32,
    "num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True,
}  # fmt: skip

Generator = Callable[[Tensor, int], Tensor]  # from a prompt, so many greedy tokens


def medians(calls: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Seconds. The contenders take turns, after one that isn't timed."""
    times = {name: list[float]() for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def _of_llama_cpp(dense: Any) -> Generator:
    with tempfile.TemporaryDirectory() as folder:
        llama.write_gguf(dense, path := Path(folder) / "model.gguf", embedding="Q8_0")
        return llama_cpp_generator(path, dense)


def _of_iq4_nl(dense: Any) -> Generator:
    with tempfile.TemporaryDirectory() as folder:
        llama.quantize_gguf(dense, path := Path(folder) / "model.gguf", "IQ4_NL", "Q8_0")
        return llama_cpp_generator(path, dense)


def llama_cpp_generator(path: Path, dense: Any) -> Generator:
    step = llama.decoder(path, dense.config.vocab_size)
    prompt = model.tokens()[:, : model.PROMPT]
    if torch.corrcoef(torch.stack([step(prompt), dense(prompt).logits[0, -1].float()]))[0, 1] < 0.8:
        raise SystemExit("llama.cpp gives other logits than the dense model")

    def generate(prompt: Tensor, count: int) -> Tensor:
        tokens = [step(prompt, afresh=True).numpy().argmax()]
        while len(tokens) < count:
            tokens.append(step(torch.tensor(tokens[-1])).numpy().argmax())
        return torch.tensor(tokens)

    return generate


def generator(language_model: Any, replayed: bool = True) -> Generator:
    if replayed:
        lmm.replay(language_model)
    options = {"do_sample": False, "eos_token_id": None}
    return lambda prompt, count: language_model.generate(prompt, max_new_tokens=count, **options)


def speeds(field: dict[str, Generator], prompt: int, count: int, rounds: int) -> dict[str, float]:
    """Tokens a second: the new ones, or with only one, the prompt's."""
    text = model.tokens()[:, 1000 : 1000 + prompt]
    times = medians({name: functools.partial(generate, text, count) for name, generate in field.items()}, rounds)
    return {name: round((count if count > 1 else prompt) / seconds, 1) for name, seconds in times.items()}


def small_model() -> dict[str, dict[str, float]]:
    lmm.quantize_model(calibrated := copy.deepcopy(model.dense()).bfloat16(), "iq4-g32", calibration="self")
    field = {
        PEER: _of_llama_cpp(model.dense()),
        f"{PEER}, IQ4_NL": _of_iq4_nl(model.dense()),
        "the README's: calibrated `iq4-g32`": generator(calibrated),
        "bfloat16, as it is stored": generator(model.quantized(torch.bfloat16)),
        "float32": generator(model.quantized()),
        "float32, `precision=int8`": generator(model.quantized(strategy=model.INT8)),
        "bfloat16, without `replay`": generator(model.quantized(torch.bfloat16), replayed=False),
    }
    return {
        f"{NEW_TOKENS} new tokens": speeds(field, 8, NEW_TOKENS, 9),
        f"a prompt of {LONG_PROMPT}": speeds(field, LONG_PROMPT, 1, 9),
    }


def large_model() -> dict[str, dict[str, float]]:
    torch.manual_seed(0)
    dense = transformers.AutoModelForCausalLM.from_config(
        transformers.LlamaConfig(**BILLION), dtype=torch.bfloat16
    ).eval()
    field = {PEER: _of_llama_cpp(dense)}
    lmm.quantize_model(dense, model.SCHEME, progress=False)
    lmm.quantize_model(rounding := copy.deepcopy(dense), None, strategy=model.INT8)
    field |= {"bfloat16": generator(dense), "bfloat16, `precision=int8`": generator(rounding)}
    return {"32 new tokens": speeds(field, 1, 32, 3)}
