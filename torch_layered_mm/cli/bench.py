import argparse
import copy
import functools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..call.strategy import Strategy
from ..errors import InvalidInputError
from ..gpu.runtime.devices import current_gpu
from ..gpu.tuning.timer import median_seconds
from ..models import quantize_model, replay
from ..op.front import mm
from ..quant.dtypes import dtype_name
from ..quant.scheme import Scheme
from ..tensor.quantization import quantize
from ..tuning import timer
from ..tuning.cases import Case, parse_shape
from ..tuning.warming import cases_of
from ..version import __version__
from .common import DTYPES, load_model
from .language import generate, plain_copy, tokenized

SUMMARY = "Time each scheme beside plain PyTorch on this GPU or CPU, for shapes or a model."

SHAPES = ("1x4096x4096", "16x4096x4096", "256x4096x4096")
SCHEMES = ("int8-channel", "int4-g128", "nf4-g64", "mxfp4")
MODEL_SCHEMES = ("int8-channel", "int4-g32", "iq4-g32")
TEXT = (
    "A matrix is a table of numbers in rows and columns. To multiply two of them, take each row of the first and each "
    "column of the second, multiply their entries in pairs, and add the products. A language model spends most of its "
    "time on this, and when it writes one word at a time, most of that time goes into reading its weights from memory."
)

Row = dict[str, Any]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shapes", nargs="*", help=f"each MxNxK ({' '.join(SHAPES)})")
    parser.add_argument("--model", help="a Hugging Face model or folder, in place of shapes")
    parser.add_argument("--schemes", "--scheme", nargs="+", help=f"of the weight ({' '.join(SCHEMES)})")
    parser.add_argument(
        "--dtype", choices=("bfloat16", "float16", "float32"), help="bfloat16; float32 for a model on a CPU"
    )
    parser.add_argument("--strategy", help="such as auto:precision=int8")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")


def run(options: argparse.Namespace) -> int:
    if options.shapes and options.model:
        raise InvalidInputError("shapes are given with --model; expected one or the other")
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        raise InvalidInputError(f"--json is {options.json}; expected a file in a folder that exists")
    device = current_gpu() or torch.device("cpu")
    dtype = DTYPES[options.dtype or ("float32" if options.model and device.type == "cpu" else "bfloat16")]
    schemes = [
        str(Scheme.parse(text, "--schemes"))
        for text in options.schemes or (MODEL_SCHEMES if options.model else SCHEMES)
    ]
    cases = [Case(**parse_shape(shape), dtype=dtype) for shape in options.shapes or SHAPES]
    if any(case.batch != 1 or not case.flops for case in cases):
        raise InvalidInputError("a shape has batches or a size of 0; expected MxNxK of a linear layer")
    Strategy.parse(options.strategy)

    name = torch.cuda.get_device_name() if device.type == "cuda" else torch.cpu.get_capabilities()["cpu_name"]
    setup = {
        "device": name,
        "threads": torch.get_num_threads(),
        "dtype": dtype_name(dtype),
        "torch": str(torch.__version__),
    }
    print(", ".join(f"{key} {value}" for key, value in setup.items()), flush=True)
    torch.manual_seed(0)
    with torch.no_grad():
        if options.model:
            rows = _shown(_model(options.model, schemes, dtype, options.strategy, device))
        else:
            rows = _shown(row for case in cases for row in _shape(case, schemes, options.strategy, device))
    if options.json:
        options.json.write_text(
            json.dumps({"format": 1, "package": __version__, **setup, "results": rows}, indent=1) + "\n"
        )
    return int(not all(row["right"] for row in rows))


def _shape(case: Case, schemes: Sequence[str], strategy: str | None, device: torch.device) -> Iterator[Row]:
    x, dense = (torch.randn(rows, case.k, device=device).to(case.dtype) for rows in (case.m, case.n))
    measure = median_seconds if x.is_cuda else timer.median_cpu_seconds
    where = {"work": f"{case.m}x{case.n}x{case.k}"}
    peer = measure(F.linear, timer.rotated([x, dense]))
    yield {**where, "weight": "PyTorch", "right": True, "bytes": dense.nbytes, "seconds": peer, "speed": 1.0}
    for scheme in (None, *schemes):
        weight = quantize(dense, scheme) if scheme else dense
        want = x.double() @ (weight.double().dequantize() if scheme else dense.double()).T
        row = {**where, "weight": scheme or "dense", "right": _is_close(mm(x, weight.T, strategy=strategy), want)}
        if row["right"]:
            seconds = measure(functools.partial(mm, strategy=strategy), timer.rotated([x, weight.T]))
            row |= {"bytes": weight.nbytes, "seconds": seconds, "speed": peer / seconds}
        yield row


def _model(
    name: str, schemes: Sequence[str], dtype: torch.dtype, strategy: str | None, device: torch.device
) -> Iterator[Row]:
    original = plain_copy(load_model(name, dtype)).to(device)
    if not original.can_generate() or original.config.is_encoder_decoder:  # it has no one next token to time
        for case in cases_of(_converted(original, None, strategy)[0], [1, 64]):
            yield from _shape(case, schemes, strategy, device)
        return
    tokenizer, prompt = tokenized(name, "What is a matrix?", device)
    text = tokenizer(TEXT, return_tensors="pt").input_ids.to(device)
    logits, peer = original(text).logits[0].double(), generate(original, prompt, tokenizer)[1]
    size = sum(tensor.nbytes for tensor in (*original.parameters(), *original.buffers()))
    yield {"work": name, "weight": "PyTorch", "right": True, "bytes": size, "tokens_a_second": peer, "speed": 1.0}
    for scheme in schemes:
        model, size = _converted(original, scheme, strategy)
        got = model(text).logits[0].double()
        row = {"work": name, "weight": scheme, "right": _is_close(got, plain_copy(model)(text).logits[0], 0.15)}
        if row["right"]:
            replay(model)
            rate = generate(model, prompt, tokenizer)[1]
            kl = F.kl_div(got.log_softmax(-1), logits.log_softmax(-1), reduction="batchmean", log_target=True).item()
            row |= {"bytes": size, "tokens_a_second": rate, "speed": rate / peer, "kl": kl}
        yield row


def _converted(original: Any, scheme: str | None, strategy: str | None) -> tuple[Any, int]:
    model = copy.deepcopy(original)
    return model, quantize_model(model, scheme, strategy=strategy).bytes_after


def _is_close(got: Tensor, want: Tensor, allowed: float = 0.02) -> bool:
    """A wrong kernel is off by about the values' own size, and rounding by far less."""
    return bool((got - want).norm() <= allowed * want.norm())


def _shown(rows: Iterable[Row]) -> list[Row]:
    shown = []
    for row in rows:
        cells = ["WRONG results, so not timed"]
        if row["right"]:
            time = f"{row['seconds'] * 1e6:10.1f} us" if "seconds" in row else f"{row['tokens_a_second']:7.1f} tokens/s"
            cells = [f"{row['bytes'] / 1e6:9.1f} MB", time, f"{row['speed']:6.2f}x PyTorch's speed"]
            cells += [f"KL {row['kl']:.4f}"] if "kl" in row else []
        print(f"{row['work']:16}  {row['weight']:14}", *cells, sep="  ", flush=True)
        shown.append(row)
    return shown
