"""The flop formula: a multiplication and an addition for each term of the product, as PyTorch counts `addmm`."""

import math
from typing import Any

import torch
from torch import Tensor

from ..call.call import Call
from ..quant.decode import values_shape
from ..quant.scheme import Scheme


def register() -> None:
    from torch.utils.flop_counter import register_flop_formula

    register_flop_formula(torch.ops.layered.mm, get_raw=True)(_mm)
    register_flop_formula(torch.ops.layered._scale_grads, get_raw=True)(_scale_grads)


def _mm(*tensors: Any, out_val: Tensor, **options: Any) -> int:
    call = Call(*tensors, **options)
    lhs = call.operand("lhs")
    k = lhs.data.shape[-1] * (1 if lhs.scheme is None or lhs.scheme.mn else lhs.scheme.num_quants(lhs.data.dtype))
    return 2 * k * math.prod(out_val.shape) * (2 if call.activation == "swiglu" else 1)


def _scale_grads(grad: Tensor, codes: Tensor, *rest: Any, out_val: Any) -> int:
    return 2 * math.prod(grad.shape) * values_shape(codes, Scheme.parse(rest[5]))[-1]
