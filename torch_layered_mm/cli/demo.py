import argparse
import copy
import timeit
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backends import backend
from ..errors import InvalidInputError, UnavailableError
from ..explaining import explain
from ..models import dequantize_model, quantize_model, replay
from ..nn import Linear
from ..op import mm
from ..tensor import QuantizedTensor, quantize
from .common import kernel_host, load_model
from .language import generate, plain_copy, tokenized

SUMMARY = "Run a transformer block, or a real model, on the operator, compare with float64, and time it."

SCHEME, MODEL_SCHEME = "int4-g128", "iq4-g32"
WITH_INT16 = 2e-3  # of the largest value. Each quantized layer rounds its input to 2**-15 of a group's largest
MAX_COMPARED = 10**9  # weights


class Block(nn.Module):
    def __init__(self, width: int = 512, heads: int = 8) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(F.rms_norm(x, x.shape[-1:])).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(F.rms_norm(x, x.shape[-1:]))))


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="a folder, a GGUF file or a name such as HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", help="for the model")


def run(options: argparse.Namespace) -> int:
    if options.prompt is not None and not options.model:
        raise InvalidInputError("--prompt is given without --model; expected both")
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with torch.no_grad():
        if options.model:
            matches = _model(options.model, options.prompt or "What is a matrix?", device)
        else:
            matches = _block(device)
    return 0 if all(matches) else 1


def _block(device: torch.device) -> list[bool]:
    original, x = Block().to(device), torch.randn(2, 16, 512, device=device)
    print(f"A transformer block in float32 on {device}. Errors are against float64, with the same weights.")
    matches = []
    for scheme in (None, SCHEME):
        block = copy.deepcopy(original)
        report = quantize_model(block, scheme, progress=False)
        want = plain_copy(block).double()(x.double())
        print(f"\n{scheme or 'dense'}: {_memory(report)}")
        for mode, model in (("eager", block), ("compiled", torch.compile(block, fullgraph=True))):
            matches.append(_compare(mode, model(x), want, WITH_INT16 if scheme else 1e-5))
    if device.type == "cuda":
        return matches + _kernels("its first layer", original.qkv.weight) + _cpu_kernels()
    return matches + _cpu_kernels() + _kernels("its first layer", original.qkv.weight)


def _model(name: str, prompt: str, device: torch.device) -> list[bool]:
    loaded = load_model(name, torch.float32).to(device)
    tokenizer, inputs = tokenized(name, prompt, device)
    if any(isinstance(weight, QuantizedTensor) for weight in loaded.parameters()):
        return _quantized_model(loaded, tokenizer, inputs)
    original = dequantize_model(loaded)
    speed = generate(original, inputs, tokenizer)[1]
    print(f"The original model in float32 on {device}: {speed:.1f} tokens a second")
    matches = []
    for scheme in (None, "int8-channel", MODEL_SCHEME):
        model = copy.deepcopy(original)
        report = quantize_model(model, scheme)
        layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
        on_operator = sum(isinstance(layer, Linear) for layer in layers)
        print(f"\n{scheme or 'dense'}: {on_operator} of {len(layers)} linear layers on the operator, {_memory(report)}")
        if device.type == "cpu":
            print(f"  one token runs on {_runs_on(torch.ones(1, layers[0].in_features), layers[0].weight.T)}")
        reference = "the original model" if scheme is None else "the model with dequantized weights"
        want = (original if scheme is None else plain_copy(model))(**inputs).logits
        matches.append(
            _compare(f"logits against {reference}", model(**inputs).logits, want, WITH_INT16 if scheme else 1e-4)
        )
        replay(model)
        text, ours = generate(model, inputs, tokenizer)
        print(f"  {text!r}\n  {ours:.1f} tokens a second, {ours / speed:.2f}x the original's")
    title, layer = next((title, module) for title, module in original.named_modules() if isinstance(module, nn.Linear))
    return matches + _kernels(title, layer.weight)


def _quantized_model(model: Any, tokenizer: Any, inputs: Any) -> list[bool]:
    schemes = Counter(str(weight.scheme) for weight in model.parameters() if isinstance(weight, QuantizedTensor))
    listed = ", ".join(f"{count} in {scheme}" for scheme, count in schemes.most_common())
    print(f"The model as it is stored takes {model.get_memory_footprint() / 2**20:.1f} MiB. Its weights: {listed}")
    replay(model)
    text, speed = generate(model, inputs, tokenizer)
    print(f"  {text!r}\n  {speed:.1f} tokens a second, in float32 on {model.device}")
    if model.num_parameters() > MAX_COMPARED:
        print("  It is too large to compare with a dense copy.")
        return []
    want = plain_copy(model)(**inputs).logits
    return [_compare("logits against the model with dequantized weights", model(**inputs).logits, want, WITH_INT16)]


def _runs_on(lhs: Tensor, rhs: Tensor) -> str:
    lines = str(explain(lhs, rhs, gpu="cpu")).splitlines()
    return next(line for line in lines if line.startswith("runs on")).removeprefix("runs on").strip()


def _cpu_kernels() -> list[bool]:
    wide = torch.randn(4096, 4096)
    dense, matches = wide.bfloat16(), []
    packed = quantize(dense, SCHEME)
    print(f"\nA 4096 x 4096 weight on {torch.get_num_threads()} CPU thread(s), with bfloat16 activations:")
    for m in (1, 16):
        x = torch.randn(m, 4096).bfloat16()
        peers = {"bfloat16": _seconds(F.linear, x, dense), "float32": _seconds(F.linear, x.float(), wide)}
        print(f"M = {m}: PyTorch takes " + " and ".join(f"{1e3 * t:.2f} ms in {name}" for name, t in peers.items()))
        for name, weight, values in (("dense", dense, dense), (SCHEME, packed, packed.float().dequantize())):
            seconds = _seconds(mm, x, weight.T)
            speeds = " and ".join(f"{t / seconds:.1f}x" for t in peers.values())
            print(f"  {name}: {1e3 * seconds:.2f} ms, {speeds} their speed, on {_runs_on(x, weight.T)}")
            matches.append(_compare("  against float64", mm(x, weight.T), x.double() @ values.double().T, 2**-7))
    return matches


def _seconds(function: Callable[..., Any], *arguments: Tensor) -> float:
    return min(timeit.repeat(lambda: function(*arguments), number=1, repeat=10))


def _kernels(title: str, weight: Tensor) -> list[bool]:
    try:
        host = kernel_host()
    except UnavailableError as error:
        print(f"\nThe GPU kernels can't run here: {error}")
        return []
    print(f"\nThe GPU kernels on {host.device.name}, for {title} in bfloat16, against float64:")
    dense = weight.detach().to(host.torch_device, torch.bfloat16)
    packed, matches = quantize(dense, SCHEME), []
    for name, operand, values in (("dense", dense, dense), (SCHEME, packed, packed.to(torch.float64).dequantize())):  # type: ignore[attr-defined]
        for m in (1, 64):
            x = torch.randn(m, dense.shape[1], device=host.torch_device).bfloat16()
            with backend(host.backend):
                got = torch.ops.layered.mm(x, operand.T)
            matches.append(_compare(f"{name}, M = {m}", got, x.double() @ values.double().T, 2**-7))
    plan = explain(x[:1], packed.T, gpu=None if x.is_cuda else "cpu")
    print(f"\nThis machine's plan for {SCHEME} at M = 1:\n{plan}")
    return matches


def _memory(report: Any) -> str:
    saved = 1 - report.bytes_after / report.bytes_before
    return f"{report.bytes_after / 2**20:.1f} MiB" + (f", {saved:.0%} saved" if saved > 0 else "")


def _compare(title: str, got: Tensor, want: Tensor, allowed: float) -> bool:
    error = float((got - want).abs().max() / want.abs().max())
    print(
        f"  {title}: largest error {error:.1e} of the largest value, {'ok' if error <= allowed else 'WRONG'}",
        flush=True,
    )
    return error <= allowed
