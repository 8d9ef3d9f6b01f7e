"""Times the CPU kernels beside ggml, PyTorch, llama.cpp and ONNX Runtime, and writes benchmarks/results/cpu.md.

    make cpu-report [ARGS="--only products --shapes 2048x8192 --out /tmp/cpu.json"]

Run it on an idle machine. Each part is saved as it ends, in this machine's own file. Parts that are left out keep
their last figures, there and on that page.
"""

import argparse
import importlib.metadata
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import torch

from benchmarks.cpu import (
    compiled,
    encoder,
    experts,
    generating,
    ggml,
    gguf_model,
    model,
    onnx_products,
    page,
    products,
)
from torch_layered_mm.backends.prepare import on_processor
from torch_layered_mm.cpu.processor import host

RESULTS = Path(__file__).parents[1] / "results"
PACKAGES = ("torch", "llvmlite", "llama-cpp-python", "onnxruntime", "transformers")
ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128)
HEADLINE = [
    "float32 torch", products.READ, "ggml 4", "ggml 8", "int4-g128 int8", "int4-g128 bfloat16", "int4-g128 float32",
    "int4-g32 int8", "int4-g32 bfloat16", "int8-g32 bfloat16",
]  # fmt: skip
SCHEMES = (
    "int2-g64", "int4-g128", "uint4-g32", "int4-g16", "nf4-g64", "mxfp4", "nvfp4", "int8-channel", "uint8-g32",
    "e4m3-channel", "e4m3-b128x128", "e5m2-channel", "mxfp8", "int4-g128-mn", "int4-b128x1-mn", "bfloat16", "float16",
)  # fmt: skip


def on_threads(measure: Callable[[], Any], counts: list[int]) -> dict[str, Any]:
    results = {}
    for count in counts:
        torch.set_num_threads(count)
        results[str(count)] = measure()
    torch.set_num_threads(1)
    return results


def schemes(shape: str, seconds: float) -> dict[str, Any]:
    """Each beside PyTorch's float32 and the reference backend, in a race of its own."""
    ways = [(scheme, "bfloat16") for scheme in SCHEMES] + [("int8-channel", "W8A8")]
    return {
        f"{scheme} {how}": products.measure(
            shape, ["float32 torch", f"{scheme} reference", f"{scheme} {how}"], (1, 16, 128, 1024), seconds
        )
        for scheme, how in ways
    }


def gguf_types(shape: str, seconds: float) -> dict[str, Any]:
    return {
        kind: products.measure(shape, [f"ggml {kind}", f"{kind} int8", f"{kind} bfloat16"], page.ROWS, seconds)
        for kind in ("Q4_0", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS")
    }


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=list(page.SECTIONS))
    parser.add_argument("--shapes", nargs="+", default=["4096x4096", "576x1536", "4096x14336"], metavar="NxK")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seconds", type=float, default=0.5, help="for each contender and M")
    parser.add_argument("--instruction-set", choices=host().instruction_sets, help="the best by default")
    parser.add_argument("--out", type=Path, help="a JSON file for the results, which leaves the page alone")
    options = parser.parse_args()
    if not {"avx2", "neon"} & set(ggml.features()):
        parser.exit(1, "this ggml was built without AVX2 or NEON, so beating it would mean nothing\n")
    processor = host().limited_to(options.instruction_set) if options.instruction_set else host()

    def all_shapes() -> dict[str, Any]:
        first, *others = options.shapes
        rows = {first: ROWS} | dict.fromkeys(others, page.ROWS)
        return {shape: products.measure(shape, HEADLINE, rows[shape], options.seconds) for shape in rows}

    parts: dict[str, Callable[[], Any]] = {
        "products": lambda: on_threads(all_shapes, options.threads),
        "onnx-runtime": lambda: onnx_products.measure(2 * options.seconds),
        "schemes": lambda: schemes(options.shapes[0], options.seconds),
        "host": lambda: {"layers": products.tiny_layers(), "compiling": model.seconds_compiling()},
        "model": lambda: on_threads(generating.small_model, options.threads[-1:]),
        "large-model": lambda: on_threads(generating.large_model, options.threads[-1:]),
        "compiled": lambda: on_threads(compiled.measure, options.threads[-1:]),
        "encoder": lambda: on_threads(encoder.measure, options.threads[-1:]),
        "quality": model.divergences,
        "experts": lambda: experts.measure(page.TOKENS, options.threads, 2 * options.seconds),
        "gguf-types": lambda: gguf_types(options.shapes[0], options.seconds),
        "gguf-model": lambda: on_threads(gguf_model.measure, options.threads[-1:]),
    }
    setup = {
        "processor": f"{processor.name} ({llvm.get_host_cpu_name()})",
        "instruction set": processor.instruction_sets[0],
        "ggml features": ggml.features(),
        "versions": {name: importlib.metadata.version(name) for name in PACKAGES},
    }
    path, parts_measured = options.out or RESULTS / page.file_name(setup), {"setup": setup}
    stored = json.loads(path.read_text()) if path.exists() else {}
    torch.set_num_threads(1)
    for name in options.only or parts:
        with on_processor(processor):
            parts_measured[name] = parts[name]()
        stored[name] = {"setup": setup, "figures": parts_measured[name]}
        path.write_text(json.dumps(stored, indent=1) + "\n")
        print(page.SECTIONS[name](parts_measured), end="\n\n", flush=True)
    if not options.out:
        page.write(parts_measured, Path(__file__).parents[2])


if __name__ == "__main__":
    main()
