import argparse
import shutil
from pathlib import Path
from typing import Any

from ..checkpoints.folders import replacing
from ..errors import InvalidInputError
from ..models import export_pretrained, from_hf, quantize_model
from ..nn.convert import nbytes_of, report_of
from ..nn.names import is_under
from ..nn.weights import Weight, select
from ..quant.scheme import Scheme
from ..tensor import QuantizedTensor
from .common import DTYPES
from .language import tokenized_file

SUMMARY = "Quantize a Hugging Face model as it is read, and save it with its tokenizer."


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hugging Face model, a folder or a GGUF file")
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("--scheme", help="such as int4-g128 or nvfp4. Without it, a quantized model keeps its own")
    parser.add_argument("--format", choices=("layered_mm", "compressed-tensors"), default="layered_mm")
    parser.add_argument("--activation-scheme", help="such as int8-channel, for W8A8")
    parser.add_argument("--skip", nargs="+", default=[], metavar="MODULE", help="keep these dense, such as lm_head")
    parser.add_argument("--calibration", metavar="self|FILE", help="text that the model samples, or a UTF-8 text file")
    parser.add_argument("--bits", type=float, help="a budget for the mean bits a weight, spent where it helps most")
    parser.add_argument(
        "--search", action=argparse.BooleanOptionalAction, help="for better scales; by default under 8 bits"
    )
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), help="by default the model's")


def run(options: argparse.Namespace) -> int:
    out = options.out.expanduser()
    if out.exists() and (not out.is_dir() or any(not path.name.startswith(".") for path in out.iterdir())):
        raise InvalidInputError(f"{options.out} exists already; expected a new or empty folder")
    scheme = options.scheme and Scheme.parse(options.scheme, "--scheme")
    if scheme and options.format == "compressed-tensors":
        from_hf("quantize", "export").check_schemes(scheme, options.activation_scheme)
    try:
        with replacing(out) as draft:
            summary = _write(options, scheme, draft)
    except OSError as error:
        raise InvalidInputError(f"{options.model} can't be read, or {options.out} written: {error}") from error
    print(f"{summary}\nSaved in {options.out}, as {options.format}.")
    return 0


def _write(options: argparse.Namespace, scheme: Scheme | None, folder: Path) -> str:
    skip = [name for word in options.skip for name in word.split(",") if name]
    settings: dict[str, Any] = {"modules_to_not_convert": skip, "search": options.search}
    settings["activation_scheme"] = options.activation_scheme
    loader = from_hf("quantize", "loader")
    repository = loader.Repository(options.model)
    if not repository.gguf_file and repository.find("adapter_config.json"):
        raise InvalidInputError(f"{options.model} holds an adapter; expected a model that it was merged into")
    given = {"calibration": options.calibration, "bits": options.bits}
    if options.calibration not in (None, "self"):
        given["calibration"] = tokenized_file(options.calibration, repository.tokenizer)
    needs_dense = any(value is not None for value in given.values())
    recipe = None if needs_dense else loader.LayeredConfig(scheme, **settings)
    model = loader.load(options.model, {"dtype": DTYPES.get(options.dtype)}, recipe)
    weights = select(model, scheme, None, left_out=skip)
    if recipe and scheme and getattr(getattr(model.config, "quantization_config", None), "scheme", None):
        before = sum(x.numel() * x.itemsize for x in (*model.parameters(), *model.buffers()))
        report = report_of(weights, dict.fromkeys(weights), before, nbytes_of(model))
    else:  # it is still dense, or was quantized already
        _check_packed(options.model, weights, scheme, skip)
        report = quantize_model(model, scheme, **settings, **given)
    if options.format == "compressed-tensors":
        export_pretrained(model, folder)
    else:
        model.save_pretrained(folder)

    if repository.gguf_file:
        repository.tokenizer().save_pretrained(folder)
    for name, path in () if repository.gguf_file else repository.companions().items():
        if not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)
    return str(report)


def _check_packed(model: str, weights: list[Weight], scheme: Scheme | None, skip: list[str]) -> None:
    """Rounding again would add a second error to the first, so a packed layer is only ever carried over."""
    packed = {name: x.scheme for w in weights if isinstance(x := w.tensor, QuantizedTensor) for name in w.layers}
    if not packed and scheme is None:
        raise InvalidInputError(f"--scheme is missing; expected one, since {model} is dense")
    vocabulary = {name for weight in weights if weight.is_vocabulary for name in weight.layers}
    for name, own in packed.items():
        if is_under(name, skip) or (scheme and name not in vocabulary and own.transposed() != scheme.transposed()):
            raise InvalidInputError(
                f"{model} has {name} in {own} already; expected its dense original, or neither --scheme nor --skip"
            )
