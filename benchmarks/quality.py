"""Each scheme's size, perplexity and KL divergence from the dense model, beside torchao and bitsandbytes.

    python benchmarks/quality.py [--text FILE] [--json FILE] [ROW ...]

A peer's rows are left out if its package is not installed. The default text is the Python language reference as
`pydoc` ships it, so nothing but the model is downloaded.
"""

import argparse
import copy
import hashlib
import importlib.metadata
import importlib.util
import json
import math
import platform
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer

import torch_layered_mm as lmm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 512

# "+search" turns the scale search on, and "*scheme" quantizes the activations too.
OURS = (
    "int8-channel", "int8-channel*int8-channel", "e4m3-channel", "e4m3-channel*e4m3-channel", "mxfp8",
    "int4-g128", "int4-g128+search", "uint4-g128", "uint4-g128+search", "int4-g64", "uint4-g64", "int4-g32",
    "uint4-g32", "nf4-g64", "nf4-g64+search", "mxfp4", "nvfp4", "nvfp4+search", "uint2-g32",
)  # fmt: skip


def torchao_config(make: Callable) -> Callable[[Tensor], Tensor]:
    def round_trip(weight: Tensor) -> Tensor:
        from torchao import quantization

        layer = nn.Linear(1, 1, bias=False)
        layer.weight = nn.Parameter(weight)
        quantization.quantize_(layer, make(quantization))
        return layer.weight.dequantize()

    return round_trip


def torchao_int4(group: int, mapping: str) -> Callable[[Tensor], Tensor]:
    return torchao_config(
        lambda ao: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(group), mapping_type=ao.MappingType[mapping])
    )


def torchao_mxfp4(weight: Tensor) -> Tensor:
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    return MXTensor.to_mx(weight, torch.float4_e2m1fn_x2).dequantize(torch.float32)


def torchao_nvfp4(weight: Tensor) -> Tensor:
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    scale = per_tensor_amax_to_scale(weight.abs().max())
    return NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=scale).dequantize(torch.float32)


def bitsandbytes_nf4(weight: Tensor) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    return dequantize_4bit(*quantize_4bit(weight, blocksize=64, quant_type="nf4"))


# Each takes float32 weights and gives them back rounded, so its scales are float32 where ours are bfloat16.
PEERS = {
    "torchao:int8-channel": torchao_config(lambda ao: ao.Int8WeightOnlyConfig()),
    "torchao:e4m3-channel": torchao_config(lambda ao: ao.Float8WeightOnlyConfig()),
    "torchao:int4-g64": torchao_int4(64, "SYMMETRIC"),
    "torchao:int4-g32": torchao_int4(32, "SYMMETRIC"),
    "torchao:uint4-g64": torchao_int4(64, "ASYMMETRIC"),
    "torchao:uint4-g32": torchao_int4(32, "ASYMMETRIC"),
    "torchao:mxfp4": torchao_mxfp4,
    "torchao:nvfp4": torchao_nvfp4,
    "bitsandbytes:nf4-g64": bitsandbytes_nf4,
}


def quantized(dense: nn.Module, row: str) -> tuple[nn.Module, dict]:
    """A quantized copy of a bfloat16 model, which computes in float32, and its size."""
    model = copy.deepcopy(dense)
    if row in PEERS:
        for layer in model.float().model.modules():
            if isinstance(layer, nn.Linear):
                layer.weight.copy_(PEERS[row](layer.weight.detach()))
        return model, {}
    scheme, _, activation_scheme = row.removesuffix("+search").partition("*")
    # As in the peers' rows, the embedding stays dense and nothing else rounds the activations.
    like_the_peers = {
        "modules_to_not_convert": ["lm_head"],
        "strategy": None if activation_scheme else "auto:precision=ieee",
    }
    report = lmm.quantize_model(
        model, scheme, activation_scheme=activation_scheme or None, search="+" in row, **like_the_peers
    )
    count = sum(model.get_submodule(name).weight.numel() for name in report.layers)
    bits = 8 * sum(layer.nbytes for layer in report.layers.values()) / count
    return model.float(), {"bits": round(bits, 2), "megabytes": round(report.bytes_after / 1e6, 1)}


def log_probabilities(model: nn.Module, window: Tensor) -> Tensor:
    return model(window[None]).logits[0, :-1].log_softmax(-1)


def score(model: nn.Module, windows: Tensor, reference: list[Tensor]) -> dict:
    loss = divergence = 0.0
    for window, expected in zip(windows, reference, strict=True):
        actual = log_probabilities(model, window)
        loss += nn.functional.nll_loss(actual, window[1:]).item()
        divergence += nn.functional.kl_div(actual, expected, reduction="batchmean", log_target=True).item()
    return {"perplexity": round(math.exp(loss / len(windows)), 3), "kl": round(divergence / len(windows), 5)}


def default_text() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))


def plot(rows: dict[str, dict], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4), layout="constrained")
    shown = {name: row for name, row in rows.items() if not set(name) & set(":*+") and 4 <= row.get("bits", 0) < 16}
    for axes, is_narrow in zip(figure.subplots(1, 2, width_ratios=(3, 2)), (True, False), strict=True):
        for name, row in (item for item in shown.items() if (item[1]["bits"] < 6) == is_narrow):
            axes.plot(row["bits"], row["kl"], "o", color="C0")
            shift, side = (-6, "right") if name.endswith("g128") else (6, "left")  # clear of their neighbours
            axes.annotate(name, (row["bits"], row["kl"]), (shift, -3), textcoords="offset points", fontsize=8, ha=side)
        axes.margins(0.3, 0.1)
        axes.set(xlabel="bits a weight", ylabel="KL from the dense model (lower is better)" * is_narrow, ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(MODEL.partition("/")[2], fontsize=10)
    figure.savefig(path, dpi=120, metadata={"Software": None})


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help="such as int4-g32+search or torchao:mxfp4; by default all")
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens, spread evenly over the text")
    parser.add_argument("--json", type=Path, help="where to write the results; rows there from the same setup are kept")
    parser.add_argument("--plot", type=Path, help="where to draw quality against size")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    text = args.text.read_text(encoding="utf-8") if args.text else default_text()
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids, device=device)
    if not 0 < args.windows <= len(tokens) // WINDOW:
        parser.error(
            f"the text has {len(tokens) // WINDOW} windows of {WINDOW} tokens, and --windows is {args.windows}"
        )
    windows = tokens.unfold(0, WINDOW, len(tokens) // args.windows)[: args.windows]
    dense = lmm.load_pretrained(MODEL, dtype=torch.bfloat16).to(device)
    exact = copy.deepcopy(dense).float()
    reference = [log_probabilities(exact, window) for window in windows]

    peers = [name for name in ("torchao", "bitsandbytes") if importlib.util.find_spec(name)]
    size = {"bits": 16, "megabytes": round(sum(weight.nbytes for weight in dense.parameters()) / 1e6, 1)}
    rows = {"dense": {**size, **score(exact, windows, reference)}}
    results = {
        "model": MODEL,
        "text": str(args.text or f"pydoc_data.topics of Python {platform.python_version()}"),
        "text_sha256": hashlib.sha256(text.encode()).hexdigest(),
        "tokens": windows.numel(),
        "device": device,
        "versions": {name: importlib.metadata.version(name) for name in ("torch", "transformers", *peers)},
        "rows": rows,
    }
    if args.json and args.json.exists():
        earlier = json.loads(args.json.read_text())
        if {**earlier, "rows": rows} == results:
            rows.update(earlier["rows"])
    print("dense", rows["dense"], flush=True)
    for row in args.rows or [*OURS, *(row for row in PEERS if row.partition(":")[0] in peers)]:
        model, size = quantized(dense, row)
        rows[row] = {**size, **score(model, windows, reference)}
        print(row, rows[row], flush=True)
        if args.json:
            args.json.write_text(json.dumps(results, indent=1) + "\n")
    if args.plot:
        plot(rows, args.plot)


if __name__ == "__main__":
    main()
