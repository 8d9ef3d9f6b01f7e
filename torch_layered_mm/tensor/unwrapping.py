"""Turns a call with `QuantizedTensor`s into the call on plain tensors that the operator receives."""

import functools

import torch
from torch import Tensor

from ..call.activations import check_activation, sums_per_output
from ..call.call import OTHER, PART_ARGUMENTS, SCHEME_ARGUMENTS, SIDES, SLOTS, TERMS, Call, k_dim_of
from ..errors import InvalidInputError
from ..op.autocast import AUTOCAST_DEVICES
from ..quant.dtypes import FLOATS, wide
from ..quant.operand import Operand
from ..quant.part_table import OPERAND_PARTS
from ..quant.parts import Parts, other_dim, refusal
from ..quant.scales import decode_scale
from ..quant.storage import check_storage
from .subclass import QuantizedTensor, parts_of, with_alpha

Unsorted = list[tuple[int, Tensor]]  # the dimensions of a result that come out in a stored order, each with that order


def unwrap(call: Call) -> tuple[Call, Unsorted]:
    for name, tensor in call.given().items():
        check_storage(name, tensor)  # a stored order reads it before the operator does
        if isinstance(tensor, QuantizedTensor) and name not in SIDES:
            if name not in TERMS:
                raise refusal(f"{name} can't be quantized")
            call = call.with_arguments(**{name: tensor.dequantize()})
    sides = [side for side in SIDES if isinstance(call.tensor(side), QuantizedTensor)]
    if sides and call.epilogue.out_dtype is None and not _has_dense_floats(call.operand(OTHER[sides[0]])):
        call = call.with_arguments(out_dtype=out_dtype_of(call.tensor(sides[0])))

    if call.ids is not None and "lhs" in sides and call.tensor("lhs").k_dim != -1:
        raise refusal("ids pick single rows, and lhs is quantized along them")

    unsorted: Unsorted = []
    for side in sides:
        for name in (*PART_ARGUMENTS[side].values(), SCHEME_ARGUMENTS[side]):
            if (call.tensor(name) if name in SLOTS else call.operand(side).scheme_text) is not None:
                raise InvalidInputError(f"{name} is given, but {side} is a QuantizedTensor; expected only one")
        if call.tensor(side).order is not None:
            call, dims = _in_order_of(call, side)
            unsorted += dims
    for side in sides:
        x = call.tensor(side)
        others = {name: getattr(x, name) for name in OPERAND_PARTS[1:] if getattr(x, name) is not None}
        call = call.with_operand(side, Operand(x.codes, x._along_k if _contracts_k(x, side) else x._along_free, others))
        if x.global_scale is not None:
            call = _with_global_scale(call, side, x, x.global_scale)
    return call, unsorted


def out_dtype_of(x: QuantizedTensor) -> torch.dtype:
    """Of a product in which no dense float takes part. Autocast treats it as the dense tensor that it stands for."""
    device = x.codes.device.type
    is_cast = device in AUTOCAST_DEVICES and x.dtype != torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else x.dtype


def _has_dense_floats(operand: Operand) -> bool:
    """Such an operand gives the output its dtype."""
    is_plain = isinstance(operand.data, Tensor) and not isinstance(operand.data, QuantizedTensor)
    return is_plain and operand.is_dense and operand.data.dtype in FLOATS


def _contracts_k(x: QuantizedTensor, side: str) -> bool:
    return x.k_dim == k_dim_of(side, x.codes)


def _with_global_scale(call: Call, side: str, x: QuantizedTensor, factor: Tensor) -> Call:
    if factor.dim() > 0:
        free_dim = other_dim(x.k_dim)
        if not _contracts_k(x, side) and factor.shape[free_dim] > 1:  # inside the sum, where alpha can't reach
            return _with_scale_times(call, side, parts_of(x).refined(x.dim() + free_dim), factor, transposed=True)
        if call.ids is not None and side == "lhs":  # alpha follows the experts, and not the rows
            parts = functools.reduce(Parts.refined, range(x.dim() - 1), parts_of(x))
            return _with_scale_times(call, side, parts, factor, transposed=False)
        if call.ids is not None or call.tensor(OTHER[side]).dim() == 1:
            factor = factor.squeeze(k_dim_of(side, factor))
    alpha = call.epilogue.alpha
    if alpha is not None and alpha.dtype not in FLOATS:  # the operator refuses it
        return call
    return call.with_arguments(alpha=with_alpha(factor, alpha))


def _with_scale_times(call: Call, side: str, parts: Parts, factor: Tensor, transposed: bool) -> Call:
    names, dtype = parts.scheme.format.proportional, wide(factor.dtype)
    data, _, others = parts.with_tensors(**{x: decode_scale(parts.tensors[x], dtype) * factor for x in names}).operand
    return call.with_operand(
        side, Operand(data, str(parts.scheme.transposed() if transposed else parts.scheme), others)
    )


def _in_order_of(call: Call, side: str) -> tuple[Call, Unsorted]:
    """Brings the rest of the call into the order in which one operand stores its K."""
    x, other = call.tensor(side), call.tensor(OTHER[side])
    order = x.order
    if _contracts_k(x, side):
        dim = k_dim_of(OTHER[side], other)
        if not call.operand(OTHER[side]).is_dense:
            raise InvalidInputError(
                f"{side} has an order, and {OTHER[side]} is raw codes; expected a dense tensor or a QuantizedTensor"
            )
        if other.dim() == 0 or other.shape[dim] != order.shape[0]:
            raise InvalidInputError(
                f"{side} has K = {len(order)} and {OTHER[side]} has shape {tuple(other.shape)}; expected the same K"
            )
        return call.with_arguments(**{OTHER[side]: other.index_select(dim, order)}), []
    check_activation(call.epilogue.activation)
    if side == "rhs" and sums_per_output(call.epilogue.activation) > 1:  # of neighbouring columns, so sort them first
        return call.with_arguments(rhs=x.index_select(-1, torch.arange(order.shape[0], device=order.device))), []
    dim = -1 if side == "rhs" or other.dim() == 1 else -2
    for name in TERMS:
        term = call.tensor(name)
        if term is not None and term.dim() >= -dim and term.shape[dim] == order.shape[0]:
            call = call.with_arguments(**{name: term.index_select(dim, order)})
    return call, [(dim, order)]
