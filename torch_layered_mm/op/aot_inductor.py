"""Carries `out_dtype` through an AOTInductor package on PyTorch 2.11.

There the package stores a dtype by export's numbering and passes it on by ATen's, so float32 arrives as float64 and
float16 as float32. 2.14 is right. While such a package is compiled, a call with `out_dtype` becomes one that has the
dtype's name.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..quant.dtypes import dtype_name
from .library import GATHER_MM, GROUPED_SCHEMA, MM, SCHEMA, library


def _by_name(operator: Any, *tensors: Any, out_dtype: str, **options: Any) -> Tensor:
    return operator(*tensors, out_dtype=getattr(torch, out_dtype), **options)


def _functionalize(twin: str, mode: Any, operator: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if kwargs.get("out_dtype") is not None and torch_private.is_aot_compiling():
        operator = getattr(torch.ops.layered, twin).default
        kwargs = kwargs | {"out_dtype": dtype_name(kwargs["out_dtype"])}
    return mode.__torch_dispatch__(operator, types, args, kwargs)


def _register(operator: Any, schema: str) -> None:
    # On every version, since a stored program may hold it.
    twin = library.define("_" + schema.replace("mm(", "mm_by_dtype_name(").replace("ScalarType?", "str?"), tags=MM.tags)
    library.impl(twin, functools.partial(_by_name, operator), "CompositeExplicitAutograd")
    torch.library.register_fake(f"layered::{twin}", functools.partial(_by_name, operator), lib=library)
    if torch.__version__ < "2.14":  # a TorchVersion, which compares as a version
        rule = functools.partial(_functionalize, twin)
        torch.library.register_torch_dispatch(operator, torch_private.FunctionalTensorMode, rule, lib=library)


_register(MM, SCHEMA)
_register(GATHER_MM, GROUPED_SCHEMA)
