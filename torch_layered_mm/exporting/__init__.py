"""Graphs for programs that lack this library: AOTInductor's packages, and ONNX. Importing this package arranges that.

Both trace a graph again to make it functional, which is where a call of an operator is replaced.
"""

import functools
from typing import Any

import torch

from .. import torch_private
from ..op.aot_inductor import with_dtype_name
from ..tensor import quantization  # noqa: F401


def _functionalize(name: str, mode: Any, operator: Any, types: Any, args: Any, kwargs: Any) -> Any:
    is_for_onnx = torch_private.is_in_onnx_export()
    is_unwrapped = not any(hasattr(kind, "__tensor_flatten__") for kind in types)  # else it comes here again
    if is_unwrapped and (is_for_onnx or torch_private.is_aot_compiling()):
        from . import onnx, packages

        with mode:
            result = (onnx if is_for_onnx else packages).FORMS[name](*args, **kwargs)
        if result is None:
            operator, kwargs = with_dtype_name(operator, kwargs)
        elif result is not packages.KERNEL:
            return result
    return mode.__torch_dispatch__(operator, types, args, kwargs)


for _name in ("mm", "gather_mm", "quantize", "_quantize_by_rows"):
    _rule = functools.partial(_functionalize, _name)
    torch.library.register_torch_dispatch(f"layered::{_name}", torch_private.FunctionalTensorMode, _rule)
