"""The flop formula: a multiplication and an addition for each term of the product, as PyTorch counts `addmm`."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ..call.activations import sums_per_output
from ..call.call import PRODUCTS, call_of
from ..call.checks import logical_shape
from .gradients.scale_grads import nested


def register() -> None:
    from torch.utils.flop_counter import register_flop_formula

    for product in PRODUCTS:
        register_flop_formula(getattr(torch.ops.layered, product), get_raw=True)(functools.partial(_product, product))
    register_flop_formula(torch.ops.layered._outer_sums, get_raw=True)(_outer_sums)
    register_flop_formula(torch.ops.layered._scale_grads, get_raw=True)(_scale_grads)


def _outer_sums(lhs: Tensor, rhs: Tensor, ids: Tensor, **_: Any) -> int:
    return 2 * math.prod(ids.shape) * lhs.shape[-1] * rhs.shape[-1]


def _product(product: str, *tensors: Any, out_val: Tensor, **options: Any) -> int:
    call = call_of(product, *tensors, **options)
    k = logical_shape(call.lhs, -1, "lhs")[-1]
    return 2 * k * math.prod(out_val.shape) * sums_per_output(call.epilogue.activation)


def _scale_grads(*arguments: Any, out_val: Any) -> int:
    grad, operand, *_ = nested(*arguments)
    return 2 * math.prod(grad.shape) * operand.shape[-1]
