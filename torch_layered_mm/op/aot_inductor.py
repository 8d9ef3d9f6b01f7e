"""Carries `out_dtype` through an AOTInductor package on PyTorch 2.11.

There the package stores a dtype by export's numbering and passes it on by ATen's, so float32 arrives as float64 and
float16 as float32. 2.14 is right. While such a package is compiled, a call with `out_dtype` becomes one that has the
dtype's name.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ..quant.dtypes import dtype_name
from .library import GATHER_MM, GROUPED_SCHEMA, MM, SCHEMA, library


def _by_name(operator: Any, *tensors: Any, out_dtype: str, **options: Any) -> Tensor:
    return operator(*tensors, out_dtype=getattr(torch, out_dtype), **options)


def with_dtype_name(operator: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The call that a package may hold in place of this one."""
    if kwargs.get("out_dtype") is None or torch.__version__ >= "2.14":  # a TorchVersion, which compares as a version
        return operator, kwargs
    twin = getattr(torch.ops.layered, f"_{operator.overloadpacket.__name__}_by_dtype_name").default
    return twin, kwargs | {"out_dtype": dtype_name(kwargs["out_dtype"])}


def _register(operator: Any, schema: str) -> None:
    # On every version, since a stored program may hold it.
    twin = library.define("_" + schema.replace("mm(", "mm_by_dtype_name(").replace("ScalarType?", "str?"), tags=MM.tags)
    library.impl(twin, functools.partial(_by_name, operator), "CompositeExplicitAutograd")
    torch.library.register_fake(f"layered::{twin}", functools.partial(_by_name, operator), lib=library)


_register(MM, SCHEMA)
_register(GATHER_MM, GROUPED_SCHEMA)
