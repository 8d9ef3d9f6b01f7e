"""One token of a model that Inductor has compiled, in each of its forms, beside llama.cpp."""

import runpy
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

import torch_layered_mm as lmm
from benchmarks.cpu import generating, llama, model

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "export_package.py"))
TOKENS = 128


def _with_a_static_cache(**options: Any) -> Any:
    language_model = model.quantized()
    cache = transformers.StaticCache(config=language_model.config, max_cache_len=EXAMPLE["CONTEXT"])
    language_model(model.tokens()[:, :1], past_key_values=cache)  # which allocates it
    compiled = torch.compile(language_model, backend="layered", fullgraph=True, options=options)

    def step(token: torch.Tensor, position: int) -> torch.Tensor:
        if not position:
            cache.reset()
        return compiled(token, past_key_values=cache).logits

    return step


def _replayed() -> Any:
    lmm.replay(language_model := model.quantized())
    caches: list[Any] = []

    def step(token: torch.Tensor, position: int) -> torch.Tensor:
        if not position:
            caches[:] = [transformers.DynamicCache(config=language_model.config)]
        return language_model(token, past_key_values=caches[0]).logits

    return step


@torch.inference_mode(False)
@torch.no_grad()
def measure() -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        llama.write_gguf(model.dense(), path := Path(folder) / "model.gguf", embedding="Q8_0")
        peer = llama.decoder(path, model.dense().config.vocab_size)
        package = torch._inductor.aoti_load_package(EXAMPLE["export_package"](model.quantized(), f"{folder}/m.pt2"))
    steps = {
        generating.PEER: lambda token, position: peer(token, afresh=not position),
        "`replay`": _replayed(),
        "`torch.compile`": _with_a_static_cache(),
        "`torch.compile`, with `cpp_wrapper`": _with_a_static_cache(cpp_wrapper=True),
        "an AOTInductor package": lambda token, position: package(token, torch.tensor([position])),
    }
    text = [token.clone().view(1, 1) for token in model.tokens()[0, 1000 : 1000 + TOKENS]]

    def last_logits(step: Any) -> torch.Tensor:
        for position, token in enumerate(text):
            logits = step(token, position)
        return logits

    want = model.quantized()(torch.cat(text, 1)).logits[:, -1:]
    for name in list(steps)[1:]:
        torch.testing.assert_close(last_logits(steps[name]), want, rtol=0, atol=0.05)
    times = generating.medians({name: lambda step=step: last_logits(step) for name, step in steps.items()}, 9)
    return {f"{TOKENS} tokens, one at a time": {name: round(TOKENS / seconds, 1) for name, seconds in times.items()}}
