"""A whole model: what rounding its activations costs, and the first token's compiling."""

import copy
import functools
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

import torch_layered_mm as lmm
from benchmarks import quality

SCHEME = "int4-g32"
PROMPT = 32  # tokens
INT8 = "auto:precision=int8"

Step = Callable[[Tensor], Tensor]  # from the next tokens to the last one's logits


@functools.cache
def dense() -> Any:
    return lmm.load_pretrained(quality.MODEL, dtype=torch.float32)


@functools.cache
def tokens() -> Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(quality.MODEL)
    return tokenizer(quality.default_text(), verbose=False, return_tensors="pt").input_ids


def quantized(dtype: torch.dtype = torch.float32, strategy: str | None = None, scheme: str = SCHEME) -> Any:
    model = copy.deepcopy(dense()).to(dtype)
    lmm.quantize_model(model, scheme, strategy=strategy, progress=False)
    return model


def _eager(model: Any) -> Step:
    cache = transformers.DynamicCache(config=model.config)
    return lambda ids: model(ids, past_key_values=cache).logits[0, -1]


def divergences() -> dict[str, float]:
    """The KL of each rounding from the same int4 model in true float32, over four windows of the text."""
    windows = tokens()[0].unfold(0, quality.WINDOW, tokens().numel() // 4)[:4]
    exact = quantized(strategy="auto:precision=ieee")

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
