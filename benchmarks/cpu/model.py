"""A whole model: tokens a second beside float32 and llama.cpp, what rounding costs, and the first token's compiling."""

import copy
import functools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import torch_layered_mm as lmm
from benchmarks import quality
from benchmarks.cpu import llama

SCHEME = "int4-g32"
PROMPT, ROUNDS, TURN = 32, 16, 4  # tokens in the prompt; turns of each contender, and tokens in each
INT8 = "auto:precision=int8"

Step = Callable[[Tensor], Tensor]  # from the next tokens to the last one's logits


@functools.cache
def dense() -> Any:
    return lmm.load_pretrained(quality.MODEL, dtype=torch.float32)


@functools.cache
def tokens() -> Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(quality.MODEL)
    return tokenizer(quality.default_text(), verbose=False, return_tensors="pt").input_ids


def quantized(dtype: torch.dtype = torch.float32, strategy: str | None = None, fused: bool = False) -> Any:
    model = copy.deepcopy(dense()).to(dtype)
    lmm.quantize_model(model, SCHEME, overrides={"lm_head": SCHEME}, strategy=strategy, progress=False)
    if fused:
        lmm.fuse_swiglu(model)
    return model


def _eager(model: Any) -> Step:
    cache = transformers.DynamicCache(config=model.config)
    return lambda ids: model(ids, past_key_values=cache).logits[0, -1]


def _compiled(model: Any, backend: str) -> Step:
    cache = transformers.StaticCache(config=model.config, max_cache_len=128)
    forward = torch.compile(model.forward, backend=backend, fullgraph=True, dynamic=False)
    return lambda ids: (forward if ids.numel() == 1 else model)(ids, past_key_values=cache).logits[0, -1]


def tokens_a_second() -> dict[str, float]:
    """From the median token. The contenders read the same text, and take turns."""
    torch.compiler.reset()
    with tempfile.TemporaryDirectory() as folder:
        llama.write_gguf(dense(), path := Path(folder) / "model.gguf")
        steps = {
            "float32": _eager(dense()),
            "int4, float32": _eager(quantized()),
            "int4, bfloat16": _eager(quantized(torch.bfloat16)),
            "int4, float32, precision=int16": _eager(quantized(strategy="auto:precision=int16")),
            "int4, float32, precision=int8, fuse_swiglu": _eager(quantized(strategy=INT8, fused=True)),
            "the same, compiled": _compiled(quantized(strategy=INT8, fused=True), "layered"),
            "llama.cpp Q4_0": llama.decoder(path, dense().config.vocab_size),
        }
    text, times = tokens()[:, 1000:], {name: list[float]() for name in steps}
    want = dense()(text[:, : PROMPT + 1]).logits[0, -1]
    for name, step in steps.items():
        step(text[:, :PROMPT])
        got = step(text[:, PROMPT : PROMPT + 1].clone())
        if torch.corrcoef(torch.stack([got.float(), want]))[0, 1] < 0.8:
            raise SystemExit(f"{name} gives other logits than the dense model")
    for turn in text[:, PROMPT + 1 :].split(TURN, 1)[:ROUNDS]:
        for name, step in steps.items():
            for token in [token.clone(memory_format=torch.contiguous_format) for token in turn.split(1, 1)]:
                start = time.perf_counter()
                step(token)
                times[name].append(time.perf_counter() - start)
    return {name: round(1 / statistics.median(taken), 1) for name, taken in times.items()}


def divergences() -> dict[str, float]:
    """The KL of each rounding from the same int4 model in true float32, over four windows of the text."""
    windows = tokens()[0].unfold(0, quality.WINDOW, tokens().numel() // 4)[:4]
    exact = quantized()

    def divergence(model: Any) -> float:
        total = 0.0
        for window in windows:
            want, got = (each(window[None]).logits[0].double().log_softmax(-1) for each in (exact, model))
            total += torch.nn.functional.kl_div(got, want, reduction="batchmean", log_target=True).item()
        return float(f"{total / len(windows):.2g}")

    models = {f"precision={name}": quantized(strategy=f"auto:precision={name}") for name in ("int16", "int8")}
    models |= {"the model in bfloat16": copy.deepcopy(exact).bfloat16(), "the dense model": dense()}
    return {name: divergence(model) for name, model in models.items()}


def seconds_compiling() -> float:
    """What a prompt and the first token take longer in a new process than they do the second time."""
    code = "from benchmarks.cpu import model; print(model.first_token())"
    return float(subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout.split()[-1])


@torch.inference_mode()
def first_token() -> float:
    model, text, times = quantized(torch.bfloat16), tokens(), []
    for step in (_eager(model), _eager(model)):
        start = time.perf_counter()
        step(text[:, :PROMPT]), step(text[:, :1])
        times.append(time.perf_counter() - start)
    return round(times[0] - times[1], 2)
