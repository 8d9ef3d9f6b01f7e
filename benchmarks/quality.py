"""Each scheme's size and KL divergence from the dense model, beside llama.cpp, torchao and bitsandbytes.

    python -m benchmarks.quality [--text FILE] [--json FILE] [--docs] [ROW ...]

A peer's rows are left out if its package is not installed. The default text is the Python language reference as
`pydoc` ships it, so nothing but the model is downloaded.
"""

import argparse
import copy
import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import platform
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

import torch_layered_mm as lmm
from benchmarks import quality_peers
from benchmarks.cpu.page import fill, table
from torch_layered_mm.hf.sampling import own_text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 512

# After a scheme, "+plain" turns the search off, "+self" calibrates, "+5.5" gives `bits`, and "+inputs" makes it W8A8.
CALIBRATED = ("iq4-g32+self", "iq4-g32+self+5.5", "iq4-g32+self+6.0", "iq4-g32+self+6.5", "int4-g32+self")
SEARCHED = ("iq4-g32", "nvfp4", "nf4-g64", "uint4-g32", "int4-g32", "uint4-g128", "int4-g128")
OTHERS = (
    "mxfp4", "int3-g32", "int3-g32+self", "int5-g32", "int6-g32",
    "int8-g32", "int8-channel", "int8-channel+inputs", "e4m3-channel", "e4m3-channel+inputs", "mxfp8",
    "uint2-g32", "uint2-g32+self",
)  # fmt: skip
LLAMA_CPP = ("Q4_0", "IQ4_NL", "Q4_K_M", "Q5_K_M")
ROWS = (
    *CALIBRATED,
    *(row + way for row in SEARCHED for way in ("", "+plain")),
    *OTHERS,
    *(f"llama_cpp:{kind}{way}" for kind in LLAMA_CPP for way in ("", "+self")),
    *quality_peers.ROUND_TRIPS,
)
Rows = dict[str, dict[str, float]]


@functools.cache
def _importance(dense: Any) -> dict[str, Tensor]:
    return quality_peers.importance_of(dense, own_text(copy.deepcopy(dense).float(), 0, False))


def quantized(dense: Any, row: str) -> tuple[Any, dict[str, float]]:
    """A quantized copy of a bfloat16 model, which computes in float32, and its size."""
    if row in quality_peers.ROUND_TRIPS:
        return quality_peers.by_round_trip(dense, row), {}
    scheme, *ways = row.split("+")
    if scheme.startswith("llama_cpp:"):
        model, size = quality_peers.by_llama_cpp(dense, scheme.partition(":")[2], _importance(dense) if ways else None)
        return model, {"megabytes": round(size / 1e6, 1)}
    known = {"plain": {"search": False}, "self": {"calibration": "self"}, "inputs": {"activation_scheme": scheme}}
    options = {key: value for way in ways for key, value in (known.get(way) or {"bits": float(way)}).items()}
    model, start = copy.deepcopy(dense), time.perf_counter()
    report = lmm.quantize_model(model, scheme, **options)
    seconds = time.perf_counter() - start
    return model.float(), {"megabytes": round(report.bytes_after / 1e6, 1), "seconds": round(seconds, 1)}


def log_probabilities(model: Any, window: Tensor) -> Tensor:
    return model(window[None]).logits[0, :-1].log_softmax(-1)


def divergence(model: Any, windows: Tensor, reference: list[Tensor]) -> float:
    pairs = zip((log_probabilities(model, window) for window in windows), reference, strict=True)
    each = [torch.nn.functional.kl_div(*pair, reduction="batchmean", log_target=True).item() for pair in pairs]
    return round(sum(each) / len(each), 5)


def default_text() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))


def plot(rows: Rows, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    lines = {
        "ours, calibrated: iq4-g32, and with bits=": (CALIBRATED[:-1], "C0", "-"),
        "ours, no data: iq4-g32": (["iq4-g32"], "C0", ""),
        "llama.cpp, with an importance matrix": ([f"llama_cpp:{x}+self" for x in LLAMA_CPP[1:]], "C1", "-"),
        "llama.cpp, no data": ([f"llama_cpp:{x}" for x in LLAMA_CPP[1:]], "C1", ":"),
    }
    for label, (names, color, style) in lines.items():
        points = [(rows[name]["megabytes"], rows[name]["kl"]) for name in names]
        face = color if style == "-" else "white"
        axes.plot(
            *zip(*points, strict=True), marker="o", color=color, linestyle=style, markerfacecolor=face, label=label
        )
        for name, point in zip(names, points, strict=True):
            text = name.removeprefix("llama_cpp:") if style == ":" else name.partition("self+")[2]
            axes.annotate(text, point, (6, 4) if style == ":" else (4, 4), textcoords="offset points", fontsize=8)
    axes.set(xlabel="MB", ylabel="KL from the dense model (lower is better)", yscale="log")
    axes.set_yticks(ticks := [0.01, 0.02, 0.05, 0.1, 0.2], map(str, ticks))
    axes.minorticks_off()
    axes.set_title(MODEL.partition("/")[2], fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8)
    figure.savefig(path, dpi=120, metadata={"Software": None})


def _title(row: str) -> str:
    scheme, *ways = row.split("+")
    words = {"self": "calibrated", "inputs": "activations too"}
    return ", ".join([f"`{scheme}`", *(words.get(way, f"`bits={way}`") for way in ways)])


def write(rows: Rows, root: Path) -> None:
    def kl(name: str) -> str:
        return f"{rows[name]['kl']:#.2g}" if name in rows else ""

    def peer(scheme: str) -> str:
        return next((f"{name.partition(':')[0]} {kl(name)}" for name in rows if name.endswith(f":{scheme}")), "")

    def ours(row: str) -> list[object]:
        return [_title(row), f"{rows[row]['megabytes']:.0f}", kl(row)]

    theirs = (
        [x, f"{rows[f'llama_cpp:{x}']['megabytes']:.0f}", kl(f"llama_cpp:{x}+self"), kl(f"llama_cpp:{x}")]
        for x in LLAMA_CPP
    )
    tables = {
        "calibrated": table(
            ["call", "MB", "KL", "seconds"], ([*ours(x), f"{rows[x]['seconds']:.0f}"] for x in CALIBRATED)
        ),
        "llama-cpp": table(["llama.cpp", "MB", "KL with an importance matrix", "without"], theirs),
        "all-schemes": table(
            ["scheme", "MB", "KL", "with `search=False`", "peer"],
            ([*ours(x), kl(f"{x}+plain"), peer(x)] for x in (*SEARCHED, *OTHERS)),
        ),
    }
    for page in (root / "docs/quality.md", root / "benchmarks/results/quality.md"):
        fill(page, tables)
    plot(rows, root / "docs/quality.png")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help="such as int4-g32+self+5 or llama_cpp:Q4_0; by default all")
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--windows", type=int, default=4, help=f"of {WINDOW} tokens, spread evenly over the text")
    parser.add_argument("--json", type=Path, help="where to write the results; rows there from the same setup are kept")
    parser.add_argument("--docs", action="store_true", help="rewrites the tables and the plot")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    text = args.text.read_text(encoding="utf-8-sig") if args.text else default_text()
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids, device=device)
    if not 0 < args.windows <= len(tokens) // WINDOW:
        parser.error(
            f"the text has {len(tokens) // WINDOW} windows of {WINDOW} tokens, and --windows is {args.windows}"
        )
    windows = tokens.unfold(0, WINDOW, len(tokens) // args.windows)[: args.windows]
    dense = lmm.load_pretrained(MODEL, dtype=torch.bfloat16).to(device)
    exact = copy.deepcopy(dense).float()
    reference = [log_probabilities(exact, window) for window in windows]

    peers = [name for name in ("llama_cpp", "torchao", "bitsandbytes") if importlib.util.find_spec(name)]
    packages = (name.replace("llama_cpp", "llama-cpp-python") for name in ("torch", "transformers", *peers))
    rows: Rows = {}
    results = {
        "model": MODEL,
        "text": str(args.text or f"pydoc_data.topics of Python {platform.python_version()}"),
        "text_sha256": hashlib.sha256(text.encode()).hexdigest(),
        "tokens": windows.numel(),
        "device": device,
        "versions": {name: importlib.metadata.version(name) for name in packages},
        "rows": rows,
    }
    if args.json and args.json.exists():
        earlier = json.loads(args.json.read_text())
        if {**earlier, "rows": rows} == results:
            rows.update(earlier["rows"])
    for row in args.rows or [row for row in ROWS if ":" not in row or row.partition(":")[0] in peers]:
        model, size = quantized(dense, row)
        rows[row] = {**size, "kl": divergence(model.to(device), windows, reference)}
        print(row, rows[row], flush=True)
        if args.json:
            args.json.write_text(json.dumps(results, indent=1) + "\n")
    if args.docs:
        write(rows, Path(__file__).parents[1])


if __name__ == "__main__":
    main()
