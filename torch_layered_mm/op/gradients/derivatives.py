"""The operator's derivatives, in differentiable operations, so that they compose to any order.

    product = lhs @ rhs        sum = alpha * product + bias        out = activation(sum) + residual

The forward pass is the same fused call with or without gradients. An activation's input is therefore computed again
when it is needed, and is never kept.
"""

import functools
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ... import torch_private
from ...call.call import TENSORS, Call
from ...errors import UnavailableError
from ...quant.dtypes import FLOATS, wide
from ..library import MM
from .scale_grads import scale_grads
from .value_grads import backward_strategy, is_one, sum_to, values_grad

aten = torch.ops.aten
_PARTS = {side: (side, f"{side}_scale", f"{side}_zero") for side in ("lhs", "rhs")}
_OTHER = {"lhs": "rhs", "rhs": "lhs"}


class InputLayout(NamedTuple):
    """What a gradient must know of an input that may not have been saved."""

    shape: torch.Size
    dtype: torch.dtype
    row_major: bool

    @staticmethod
    def of(tensor: Tensor) -> "InputLayout":
        return InputLayout(tensor.shape, tensor.dtype, tensor.dim() > 1 and is_one(tensor.stride(-1)))


class Needs(NamedTuple):
    """What `gradients` reads, and so what the forward pass saves."""

    wanted: frozenset[str]
    inputs: tuple[bool, ...]
    output: bool
    layouts: tuple[tuple[str, int], ...]  # the name and the position of each input whose layout is read


@functools.cache
def needs(requires_grad: tuple[bool, ...], activation: str | None, has_residual: bool) -> Needs:
    """A layer with a frozen weight and no activation keeps no input alive."""
    wanted = frozenset(itertools.compress(TENSORS, requires_grad))
    inner = wanted - {"residual"}
    output = activation == "relu" and not has_residual  # it shows where the sum was positive, which saves a product
    names: set[str] = set()
    if "alpha" in inner or (inner and activation is not None and not output):
        names = set(TENSORS) - {"residual"}
    for side, parts in _PARTS.items():
        if inner.intersection(parts):
            names |= {"alpha", *_PARTS[_OTHER[side]]}
        if inner.intersection(parts[1:]):
            names |= set(parts)
    layouts = tuple((name, index) for index, name in enumerate(TENSORS) if name in wanted or name in _PARTS)
    return Needs(wanted, tuple(name in names for name in TENSORS), output, layouts)


def gradients(
    call: Call, out: Tensor | None, grad: Tensor, layouts: Mapping[str, InputLayout], wanted: frozenset[str]
) -> dict[str, Tensor]:
    """The gradient of each wanted input. `out` is given if `needs` asks for it."""
    for name in wanted:
        _check_differentiable(name, layouts[name].dtype)
    call = call._replace(strategy=backward_strategy(call.strategy))
    dtype = wide(grad.dtype, layouts["lhs"].dtype, layouts["rhs"].dtype)
    grads = {}

    def unbroadcast(name: str, full: Tensor) -> None:
        if name in wanted:
            grads[name] = sum_to(full, layouts[name].shape, layouts[name].dtype)

    unbroadcast("residual", grad)
    if wanted <= {"residual"}:
        return grads

    product = _product(call, dtype) if "alpha" in wanted else None
    if out is not None:
        grad = aten.threshold_backward(grad, out, 0)
    elif call.activation is not None:
        grad = _activation_grad(call.activation, grad.to(dtype), _sum(call, dtype, product))
    unbroadcast("bias", grad)
    if product is not None:
        unbroadcast("alpha", grad * product)

    # A single alpha stays in the products' epilogues: a global scale would flush a float16 gradient to zero.
    alpha = call.alpha
    if alpha is not None and all(map(is_one, alpha.shape)):
        alpha = alpha.reshape(())
    elif alpha is not None:
        grad, alpha = grad.to(dtype) * alpha.to(dtype), None
    if len(layouts["rhs"].shape) == 1:
        grad = grad.unsqueeze(-1)
    if len(layouts["lhs"].shape) == 1:
        grad = grad.unsqueeze(-2)

    for side, parts in _PARTS.items():
        if not wanted.intersection(parts):
            continue
        other, layout = call.rows_by_k(_OTHER[side]), layouts[side]
        turned = side == "rhs" and len(layout.shape) > 1
        if side in wanted:
            grad = grad.to(layout.dtype)  # two dense operands have one dtype, so the other side reuses this copy
            *batch, rows, columns = layout.shape if len(layout.shape) > 1 else (1, *layout.shape)
            shape = (*batch, columns, rows) if turned else (*batch, rows, columns)
            # In the weight's own layout, the gradient is accumulated without a copy.
            full = values_grad(
                _facing(side, grad), other, shape, layout.dtype, alpha, call.strategy, turned and layout.row_major
            )
            unbroadcast(side, full.mT if turned else full)
        else:
            blocks = scale_grads(_facing(side, grad), call.rows_by_k(side), other, call.strategy)
            for name, full in zip(parts[1:], blocks, strict=True):
                full = full if alpha is None else full * alpha
                unbroadcast(name, full.mT if turned else full)
    return grads


def tangent(call: Call, tangents: Mapping[str, Tensor], out_shape: torch.Size, out_dtype: torch.dtype) -> Tensor:
    """The output's tangent. The product is linear in each operand, in each scale and in each zero."""
    for name, part in tangents.items():
        _check_differentiable(name, part.dtype)
    dtype = wide(out_dtype, call.lhs.dtype, call.rhs.dtype)
    terms = []
    for side, parts in _PARTS.items():
        for name in filter(tangents.__contains__, parts):
            changed = {name: tangents[name]}
            if name == f"{side}_zero":
                changed[side] = torch.zeros_like(getattr(call, side))
            terms.append(_sum(call._replace(bias=None, **changed), dtype))  # type: ignore[arg-type]
    if "alpha" in tangents:
        terms.append(_sum(call._replace(bias=None, alpha=tangents["alpha"]), dtype))
    if "bias" in tangents:
        terms.append(tangents["bias"].to(dtype))

    if terms and call.activation is not None:
        terms = [_activation_tangent(call.activation, sum(terms[1:], terms[0]), _sum(call, dtype))]
    if "residual" in tangents:
        terms.append(tangents["residual"].to(dtype))
    return sum(terms[1:], terms[0]).expand(out_shape).to(out_dtype).contiguous()


def _check_differentiable(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOATS:
        raise UnavailableError(
            f"{name} has dtype {dtype}, which has no gradient; expected it detached, or in float64, float32, float16 "
            "or bfloat16"
        )


def _facing(side: str, grad: Tensor) -> Tensor:
    """The product's gradient, with this side's free axis as its rows."""
    return grad if side == "lhs" else grad.mT


def _product(call: Call, dtype: torch.dtype) -> Tensor:
    return _sum(call._replace(bias=None, alpha=None), dtype)


def _sum(call: Call, dtype: torch.dtype, product: Tensor | None = None) -> Tensor:
    """The activation's input, from the product if that is at hand."""
    if product is not None and call.alpha is not None:
        scaled = product * call.alpha.to(dtype)
        return scaled if call.bias is None else scaled + call.bias.to(dtype)
    return MM(
        *call._replace(residual=None).tensors,
        lhs_scheme=call.lhs_scheme, rhs_scheme=call.rhs_scheme, out_dtype=dtype, strategy=call.strategy,
    )  # fmt: skip


def _activation_grad(activation: str, grad: Tensor, y: Tensor) -> Tensor:
    if activation == "relu":
        return aten.threshold_backward(grad, y, 0)
    if activation in ("gelu", "gelu_tanh"):
        return aten.gelu_backward(grad, y, approximate="tanh" if activation == "gelu_tanh" else "none")
    if activation == "swiglu":
        gate, up = y[..., 0::2], y[..., 1::2]
        return torch.stack((_activation_grad("silu", grad * up, gate), grad * aten.silu(gate)), -1).view(y.shape)
    if not torch.is_grad_enabled() and not torch_private.in_dual_level():
        return aten.silu_backward(grad, y)  # one kernel, but it has no derivative of its own
    sigmoid = y.sigmoid()
    return grad * sigmoid * (1 + y * (1 - sigmoid))


def _activation_tangent(activation: str, y_tangent: Tensor, y: Tensor) -> Tensor:
    y_tangent = y_tangent.expand_as(y)
    if activation != "swiglu":
        return _activation_grad(activation, y_tangent, y)
    gate, up = y[..., 0::2], y[..., 1::2]
    return _activation_grad("silu", y_tangent[..., 0::2] * up, gate) + aten.silu(gate) * y_tangent[..., 1::2]
