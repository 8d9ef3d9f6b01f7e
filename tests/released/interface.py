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
    "nn": ("Linear", "fuse_swiglu", "quantize_model"),
    "tools": ("VirtualInput", "VirtualOutput", "explain", "launch_kernel_virtual", "tune", "warmup"),
    "checkpoints": ("from_gguf", "from_mxfp4", "load_pretrained"),
    "compile": ("LayeredPass", "backend"),
    "hf": ("LayeredConfig",),
}
PATHS = [
    *(f"torch_layered_mm:{name}" for name in lmm.__all__ if name != "__version__"),
    *(f"torch_layered_mm.{module}:{name}" for module, names in ELSEWHERE.items() for name in names),
]
OPERATORS = ("mm", "quantize", "_wrap", "_scale_grads", "_mm_by_dtype_name")


def public_objects():
    """Each public name, and the public members that its class defines."""
    for path in PATHS:
        value = pkgutil.resolve_name(path)
        yield path, value
        for name in vars(value) if isinstance(value, type) else ():
            if not name.startswith("_"):
                yield f"{path}.{name}", getattr(value, name)


def parameters(value):
    """Each as its name, its kind and its default."""
    if not callable(value) or (isinstance(value, type) and issubclass(value, Exception | torch.Tensor)):
        return []
    return [
        f"{each.name} {each.kind.name} {'required' if each.default is each.empty else repr(each.default)}"
        for each in inspect.signature(value).parameters.values()
    ]


def schema(operator):
    return str(getattr(torch.ops.layered, operator).default._schema)


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([command, "--help"])
    return sorted(set(re.findall(r"(?<= )--[a-z-]+", text.getvalue())))
