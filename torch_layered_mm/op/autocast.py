"""Autocast. `torch.library.register_autocast` would also cast scales and float8 data, and takes no keywords."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..call.call import SCHEME_ARGUMENTS, SIDES
from ..quant.dtypes import FLOATS, INTEGERS
from ..quant.storage import check_storage
from .gradients.value_grads import without_precision
from .library import GATHER_MM, MM, library

AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)  # PyTorch's autocast leaves float64 alone too


def _autocast(operator: Any, device_type: str, lhs: Tensor, rhs: Tensor, *rest: Any, **options: Any) -> Tensor:
    check_storage("lhs", lhs)  # the cast reads them first
    check_storage("rhs", rhs)
    dtype = torch.get_autocast_dtype(device_type)
    dense = [x.dtype for x, side in zip((lhs, rhs), SIDES, strict=True) if options.get(SCHEME_ARGUMENTS[side]) is None]
    if torch.float32 in dense:
        options["strategy"] = without_precision(options.get("strategy"))
    integers = len(dense) == 2 and dense[0] in INTEGERS
    if not integers and not any(given in FLOATS for given in dense):
        options.setdefault("out_dtype", dtype)  # no operand would carry it to the output
    torch.set_autocast_enabled(device_type, False)
    try:
        # The bias, alpha and the residual are applied in the sum's precision whatever their dtype, and need no cast.
        return operator(*(x.to(dtype) if x.dtype in _CASTABLE else x for x in (lhs, rhs)), *rest, **options)
    finally:
        torch.set_autocast_enabled(device_type, True)


for _operator in (MM, GATHER_MM):
    for _device in AUTOCAST_DEVICES:
        library.impl(_operator, functools.partial(_autocast, _operator, _device), f"Autocast{_device.upper()}")
