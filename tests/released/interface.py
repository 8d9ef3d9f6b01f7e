"""The public interface as plain data: signatures, operator schemas and command-line flags."""

import contextlib
import inspect
import io
import pkgutil
import re

import torch

import torch_layered_mm as lmm
from torch_layered_mm.cli import main

ELSEWHERE = {
    "checkpoints": ("from_gguf", "from_mxfp4", "load_file", "save_file"),
    "compile": ("LayeredPass", "backend"),
    "hf": ("LayeredConfig",),
}
PATHS = [
    *(f"torch_layered_mm:{name}" for name in lmm.__all__ if name != "__version__"),
    *(f"torch_layered_mm.{module}:{name}" for module, names in ELSEWHERE.items() for name in names),
]
OPERATORS = (
    "mm", "gather_mm", "quantize", "_wrap", "_scale_grads", "_outer_sums", "_quantize_by_rows", "_mm_by_dtype_name",
    "_gather_mm_by_dtype_name",
)  # fmt: skip
COMMANDS = ("demo", "explain", "tune", "doctor", "bench", "quantize")


def public_objects():
    """Each public name, and the public members that its class defines."""
    for path in PATHS:
        value = pkgutil.resolve_name(path)
        yield path, value
        for name in vars(value) if isinstance(value, type) else ():
            if not name.startswith("_"):
                yield f"{path}.{name}", getattr(value, name)


def parameters(value):
    """Each as its name, its kind and its default. The manual gives `warmup`'s tokens no spelling for theirs."""
    if not callable(value) or (isinstance(value, type) and issubclass(value, Exception | torch.Tensor)):
        return []
    return [
        f"{each.name} {each.kind.name} {'optional' if value is lmm.warmup and each.name == 'tokens' else default(each)}"
        for each in inspect.signature(value).parameters.values()
    ]


def default(parameter):
    return "required" if parameter.default is parameter.empty else repr(parameter.default)


def schema(operator):
    return str(getattr(torch.ops.layered, operator).default._schema)


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([command, "--help"])
    return sorted(set(re.findall(r"(?<= )--[a-z-]+", text.getvalue())))
