"""A product in PyTorch's own operators, with no loop over a size that may vary."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..call.call import Call, CheckedCall, Epilogue
from ..call.strategy import Strategy
from ..cpu import reference
from ..quant import portable
from ..quant.operand import Operand

Multiply = Callable[[Operand, Operand, CheckedCall], Tensor]  # the sums of two operands of (*batch, free, K)


def values(operand: Operand, dtype: torch.dtype) -> Tensor:
    scheme = operand.scheme
    return operand.data.to(dtype) if scheme is None else portable.dequantize(operand.parts, scheme, dtype)


def multiply(lhs: Operand, rhs: Operand, checked: CheckedCall) -> Tensor:
    return values(lhs, checked.sum_dtype) @ values(rhs, checked.sum_dtype).mT


def product(call: Call, checked: CheckedCall, multiply: Multiply = multiply) -> Tensor:
    if call.ids is not None:
        return _by_experts(call, call.ids, checked, multiply)
    if call.lhs.data.is_floating_point() and reference.is_linear(call, checked, in_own_dtype=True):
        return F.linear(call.lhs.data, call.rhs.data.T, call.epilogue.bias)
    return finish(multiply(call.rows_by_k("lhs"), call.rows_by_k("rhs"), checked), call, checked)


def finish(sums: Tensor, call: Call, checked: CheckedCall) -> Tensor:
    return reference.finish(sums, call, checked._replace(strategy=Strategy()))  # which takes all the rows at once


def _by_experts(call: Call, ids: Tensor, checked: CheckedCall, multiply: Multiply) -> Tensor:
    (experts,), rhs, ids = checked.batch, call.rows_by_k("rhs"), ids.flatten()
    lhs = values(call.lhs.at_rank(call.lhs.data.dim() + 1), checked.sum_dtype)
    lhs = lhs.expand(1, *checked.out_shape[:-1], -1).reshape(-1, checked.k)
    rows = [(ids == expert).nonzero()[:, 0] for expert in range(experts)]
    sums = [multiply(Operand(lhs.index_select(0, own)), rhs.matrix(at), checked) for at, own in enumerate(rows)]
    order = torch.cat(rows)
    total = lhs.new_zeros(checked.m, checked.n).index_put((order,), torch.cat(sums))

    known = ids.clamp(0, experts - 1)
    alpha, bias = (x if x is None else x.expand(experts, checked.n).index_select(0, known) for x in call.epilogue[:2])
    flat = call._replace(epilogue=Epilogue(alpha, bias, call.epilogue.activation))
    out = finish(total, flat, checked._replace(product_shape=total.shape))
    return torch.where((ids == known)[:, None], out, 0).view(checked.out_shape)
