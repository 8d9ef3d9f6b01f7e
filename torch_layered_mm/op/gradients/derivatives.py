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

from ...call.activations import ACTIVATIONS, check_activation
from ...call.call import OPERAND_TENSORS, OTHER, PART_ARGUMENTS, SLOTS, Call, Epilogue
from ...call.strategy import Strategy
from ...errors import UnavailableError
from ...quant.dtypes import FLOATS, wide
from ...quant.part_table import FACTORS
from .scale_grads import scale_grads
from .value_grads import is_one, sum_to, values_grad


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
def needs(
    arguments: tuple[str, ...], requires_grad: tuple[bool, ...], activation: str | None, has_residual: bool
) -> Needs:
    """A layer with a frozen weight and no activation keeps no input alive."""
    wanted = frozenset(itertools.compress(arguments, requires_grad))
    factors = sorted(name for name in wanted if SLOTS[name].part in FACTORS)
    if factors and "ids" in arguments:
        raise UnavailableError(f"{factors[0]} requires grad; gather_mm has no gradient for it, so expected it detached")
    check_activation(activation)
    inner = wanted - {"residual"}
    output = activation is not None and ACTIVATIONS[activation].shows_slope and not has_residual  # saves a product
    names = {"ids"}
    if "alpha" in inner or (inner and activation is not None and not output):
        names = set(arguments) - {"residual"}
    for side, parts in OPERAND_TENSORS.items():
        if inner.intersection(parts):
            names |= {"alpha", *OPERAND_TENSORS[OTHER[side]]}
        if inner.intersection(parts[1:]):
            names |= set(parts)
    layouts = tuple((name, index) for index, name in enumerate(arguments) if name in wanted or name in OPERAND_TENSORS)
    return Needs(wanted, tuple(name in names for name in arguments), output, layouts)


def gradients(
    call: Call, out: Tensor | None, grad: Tensor, layouts: Mapping[str, InputLayout], wanted: frozenset[str]
) -> dict[str, Tensor]:
    """The gradient of each wanted input. `out` is given if `needs` asks for it."""
    for name in wanted:
        check_differentiable(name, layouts[name].dtype)
    call = call._replace(strategy=call.strategy and str(Strategy.parse(call.strategy).for_backward()))
    dtype = wide(grad.dtype, layouts["lhs"].dtype, layouts["rhs"].dtype)
    grads = {}

    def unbroadcast(name: str, full: Tensor) -> None:
        if name in wanted:
            grads[name] = sum_to(full, layouts[name].shape, layouts[name].dtype)

    unbroadcast("residual", grad)
    if wanted <= {"residual"}:
        return grads

    product = bare_product(call, dtype) if "alpha" in wanted else None
    if call.epilogue.activation is not None:
        backward = ACTIVATIONS[call.epilogue.activation].backward
        grad = backward(grad.to(dtype), activation_input(call, dtype, product)) if out is None else backward(grad, out)
    unbroadcast("bias", grad)
    if product is not None:
        unbroadcast("alpha", grad * product)

    # A single alpha stays in the products' epilogues: a global scale would flush a float16 gradient to zero.
    alpha = call.epilogue.alpha
    if alpha is not None and all(map(is_one, alpha.shape)):
        alpha = alpha.reshape(())
    elif alpha is not None:
        grad, alpha = grad.to(dtype) * alpha.to(dtype), None
    if len(layouts["rhs"].shape) == 1:
        grad = grad.unsqueeze(-1)
    if len(layouts["lhs"].shape) == 1:
        grad = grad.unsqueeze(-2)

    for side, parts in OPERAND_TENSORS.items():
        if not wanted.intersection(parts):
            continue
        other, layout = call.rows_by_k(OTHER[side]), layouts[side]
        transposed = side == "rhs" and len(layout.shape) > 1
        if side in wanted:
            grad = grad.to(layout.dtype)  # two dense operands have one dtype, so the other side reuses this copy
            *batch, rows, columns = layout.shape if len(layout.shape) > 1 else (1, *layout.shape)
            shape = (*batch, columns, rows) if transposed else (*batch, rows, columns)
            # In the weight's own layout, the gradient is accumulated without a copy.
            rows_first, by_columns = grad if side == "lhs" else grad.mT, transposed and layout.row_major
            full = values_grad(rows_first, other, shape, layout.dtype, alpha, call.strategy, by_columns)
            unbroadcast(side, full.mT if transposed else full)
        else:
            blocks = scale_grads(grad if side == "lhs" else grad.mT, call.rows_by_k(side), other, call.strategy)
            for name, full in zip((f"{side}_scale", f"{side}_zero"), blocks, strict=True):
                full = full if alpha is None else full * alpha
                unbroadcast(name, full.mT if transposed else full)
    return grads


def tangent(call: Call, tangents: Mapping[str, Tensor], out_shape: torch.Size, out_dtype: torch.dtype) -> Tensor:
    """The output's tangent. The product is linear in each operand, in each scale and in each zero."""
    for name, part in tangents.items():
        check_differentiable(name, part.dtype)
    dtype = wide(out_dtype, call.lhs.data.dtype, call.rhs.data.dtype)
    terms = []
    for side, parts in OPERAND_TENSORS.items():
        for name in filter(tangents.__contains__, parts):
            changed = {name: tangents[name]} | _without_other_term(call, side, SLOTS[name].part)
            terms.append(activation_input(call.with_arguments(bias=None, **changed), dtype))
    if "alpha" in tangents:
        terms.append(activation_input(call.with_arguments(bias=None, alpha=tangents["alpha"]), dtype))
    if "bias" in tangents:
        bias = tangents["bias"].to(dtype)
        terms.append(bias if call.ids is None else for_each_id(bias, call.ids, call.rhs.data.shape[0]))

    if terms and call.epilogue.activation is not None:
        y = activation_input(call, dtype)
        terms = [ACTIVATIONS[call.epilogue.activation].tangent(sum(terms[1:], terms[0]).expand_as(y), y)]
    if "residual" in tangents:
        terms.append(tangents["residual"].to(dtype))
    return sum(terms[1:], terms[0]).expand(out_shape).to(out_dtype).contiguous()


def _without_other_term(call: Call, side: str, part: str) -> dict[str, Tensor]:
    """Arguments that leave only the term of an operand's values which is proportional to this part."""
    scheme, blanks = call.operand(side).scheme, []
    if scheme and part == "zero":
        blanks = [PART_ARGUMENTS[side].get(plane, side) for plane in scheme.format.planes]
    elif scheme and scheme.format.has_offset:
        blanks = [f"{side}_zero"]
    return {name: torch.zeros_like(call.tensor(name)) for name in blanks}


def for_each_id(term: Tensor, ids: Tensor, experts: int) -> Tensor:
    """A grouped product's bias or alpha, as it broadcasts to the product. An id of no expert gets zeros."""
    rows = torch.atleast_1d(term).expand(experts, -1)[ids.clamp(0, experts - 1)]
    return torch.where(((ids >= 0) & (ids < experts)).unsqueeze(-1), rows, 0)


def check_differentiable(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOATS:
        raise UnavailableError(
            f"{name} has dtype {dtype}, which has no gradient; expected it detached, or in float64, float32, float16 "
            "or bfloat16"
        )


def bare_product(call: Call, dtype: torch.dtype) -> Tensor:
    return activation_input(call.with_arguments(bias=None, alpha=None), dtype)


def activation_input(call: Call, dtype: torch.dtype, product: Tensor | None = None) -> Tensor:
    """The activation's input, from the product if that is at hand."""
    alpha, bias = call.epilogue.alpha, call.epilogue.bias
    if product is not None and alpha is not None:
        scaled = product * alpha.to(dtype)
        return scaled if bias is None else scaled + bias.to(dtype)
    return call._replace(epilogue=Epilogue(alpha, bias, out_dtype=dtype)).run()
