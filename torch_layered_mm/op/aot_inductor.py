"""Carries `out_dtype` through an AOTInductor package on PyTorch 2.11.

There the package stores a dtype by export's numbering and passes it on by ATen's, so float32 arrives as float64 and
float16 as float32. 2.14 is right. While such a package is compiled, a call with `out_dtype` becomes one that has the
dtype's name.
"""

from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..quant.dtypes import dtype_name
from .library import MM, SCHEMA, library


def _by_name(*tensors: Any, out_dtype: str, **options: Any) -> Tensor:
    return MM(*tensors, out_dtype=getattr(torch, out_dtype), **options)


def _functionalize(mode: Any, operator: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if kwargs.get("out_dtype") is not None and torch_private.is_aot_compiling():
        operator = torch.ops.layered._mm_by_dtype_name.default
        kwargs = kwargs | {"out_dtype": dtype_name(kwargs["out_dtype"])}
    return mode.__torch_dispatch__(operator, types, args, kwargs)


# On every version, since a stored program may hold it.
library.define(SCHEMA.replace("mm(", "_mm_by_dtype_name(").replace("ScalarType?", "str?"), tags=MM.tags)
library.impl("_mm_by_dtype_name", _by_name, "CompositeExplicitAutograd")
torch.library.register_fake("layered::_mm_by_dtype_name", _by_name, lib=library)
if torch.__version__ < "2.14":  # a TorchVersion, which compares as a version
    torch.library.register_torch_dispatch(MM, torch_private.FunctionalTensorMode, _functionalize, lib=library)
