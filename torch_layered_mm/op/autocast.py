"""Autocast. `torch.library.register_autocast` would also cast scales and float8 data, and takes no keywords."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..quant.dtypes import INTEGERS
from ..torch_private import DispatchKey, DispatchKeySet, ExcludeKeys
from .gradients.value_grads import without_precision
from .library import MM, library

_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)  # PyTorch's autocast leaves float64 alone too


def _autocast(device_type: str, key: Any, lhs: Tensor, rhs: Tensor, *rest: Any, **options: Any) -> Tensor:
    dtype = torch.get_autocast_dtype(device_type)
    dense = [x.dtype for x, side in ((lhs, "lhs"), (rhs, "rhs")) if options.get(f"{side}_scheme") is None]
    with ExcludeKeys(key):
        # The bias, alpha and the residual are applied in the sum's precision whatever their dtype, and need no cast.
        lhs, rhs = (x.to(dtype) if x.dtype in _CASTABLE else x for x in (lhs, rhs))
        if torch.float32 in dense:
            options["strategy"] = without_precision(options.get("strategy"))
        integers = len(dense) == 2 and dense[0] in INTEGERS
        if not integers and not any(given in (*_CASTABLE, torch.float64) for given in dense):
            options.setdefault("out_dtype", dtype)  # no operand would carry it to the output
        return MM(lhs, rhs, *rest, **options)


for _device_type, _key in (("cpu", DispatchKey.AutocastCPU), ("cuda", DispatchKey.AutocastCUDA)):
    library.impl("mm", functools.partial(_autocast, _device_type, DispatchKeySet(_key)), _key.name)
