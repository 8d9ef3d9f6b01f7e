import argparse
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from ..errors import InvalidInputError
from ..models import export_pretrained, from_hf, quantize_model
from ..nn.convert import nbytes_of, report_of
from ..nn.weights import select
from ..quant.scheme import Scheme
from .common import DTYPES

SUMMARY = "Quantize a Hugging Face model as it is read, and save it with its tokenizer."

COMPANIONS = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
    "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model",
    "normalizer.json", "chat_template.jinja", "chat_template.json", "preprocessor_config.json",
    "processor_config.json", "video_preprocessor_config.json",
)  # fmt: skip


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hugging Face model, a folder or a GGUF file")
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("--scheme", required=True, help="such as int4-g128, int8-channel or nvfp4")
    parser.add_argument("--format", choices=("layered_mm", "compressed-tensors"), default="layered_mm")
    parser.add_argument("--activation-scheme", help="such as int8-channel, for W8A8")
    parser.add_argument("--skip", nargs="+", default=[], metavar="MODULE", help="keep these dense, such as lm_head")
    parser.add_argument("--search", action="store_true", help="search for better scales, which is slower")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), help="by default the model's")


def run(options: argparse.Namespace) -> int:
    out = options.out.expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InvalidInputError(f"{options.out} exists already; expected a new or empty folder")
    scheme = Scheme.parse(options.scheme, "--scheme")
    if options.format == "compressed-tensors":
        from_hf("quantize", "export").check_schemes(scheme, options.activation_scheme)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{out.name}.unfinished.", dir=out.parent) as scratch:
            draft = Path(scratch, "model")
            summary = _write(options, scheme, draft)
            os.replace(draft, out)
    except OSError as error:
        raise InvalidInputError(f"{options.model} can't be read, or {options.out} written: {error}") from error
    print(f"{summary}\nSaved in {options.out}, as {options.format}.")
    return 0


def _write(options: argparse.Namespace, scheme: Scheme, folder: Path) -> str:
    settings: dict[str, Any] = {"modules_to_not_convert": options.skip, "search": options.search}
    settings["activation_scheme"] = options.activation_scheme
    loader = from_hf("quantize", "loader")
    model = loader.load(options.model, {"dtype": DTYPES.get(options.dtype)}, loader.LayeredConfig(scheme, **settings))
    if model.config.quantization_config.scheme is None:  # the checkpoint was quantized already
        report = quantize_model(model, scheme, **settings)
    else:
        weights = select(model, scheme, None, left_out=options.skip)
        before = sum(x.numel() * x.itemsize for x in (*model.parameters(), *model.buffers()))
        report = report_of(weights, dict.fromkeys(weights), before, nbytes_of(model))
    if options.format == "compressed-tensors":
        export_pretrained(model, folder)
    else:
        model.save_pretrained(folder)

    repository = loader.Repository(options.model)
    if repository.gguf_file:
        repository.tokenizer().save_pretrained(folder)
    for path in () if repository.gguf_file else filter(None, map(repository.find, COMPANIONS)):
        shutil.copyfile(path, folder / path.name)
    return str(report)
