"""The derivatives of `gather_mm`, and of `_outer_sums`, which gives those of its weights. Each is the other's."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ... import backends, torch_private
from ...call.activations import ACTIVATIONS
from ...call.call import SIDES, Call, Epilogue
from ...call.strategy import Strategy
from ...problem.problem import ALIGNMENT
from ...quant.dtypes import wide
from ...quant.operand import Operand
from ..library import GATHER_MM, library
from .autograd import Product, register
from .derivatives import InputLayout, activation_input, bare_product, check_differentiable, for_each_id
from .value_grads import is_one, sum_to

_Function: Any = torch_private.SingleLevelFunction


def _outer_sums(lhs: Tensor, rhs: Tensor, ids: Tensor, *, experts: int, out_dtype: Any, strategy: Any) -> Tensor:
    """For each expert, the sum of the outer products of the rows of lhs and rhs whose id it is.

    Either operand may have one row for all the ids along their last axis.
    """
    shape = experts, lhs.shape[-1], rhs.shape[-1]
    if 0 in shape or not ids.numel():
        return lhs.new_zeros(shape, dtype=out_dtype)
    in_order, order = ids.flatten().sort(stable=True)
    starts = torch.searchsorted(in_order, torch.arange(experts + 1, dtype=ids.dtype, device=ids.device), out_int32=True)

    def sorted_rows(x: Tensor) -> Tensor:
        """A copy whose every row is aligned, since any may be an expert's first."""
        rows, padding = x.reshape(-1, x.shape[-1]), -x.shape[-1] % ALIGNMENT
        padded = torch.nn.functional.pad(rows, (0, padding)) if padding else rows
        return padded.index_select(0, order // (ids.numel() // len(rows))).contiguous()

    tensors = sorted_rows(lhs), sorted_rows(rhs), starts
    return backends.find("outer_sums", tensors, (shape, out_dtype, strategy))(tensors)


def _fake_outer_sums(lhs: Tensor, rhs: Tensor, ids: Tensor, *, experts: int, out_dtype: Any, strategy: Any) -> Tensor:
    return lhs.new_empty((experts, lhs.shape[-1], rhs.shape[-1]), dtype=out_dtype)


library.define(
    "_outer_sums(Tensor lhs, Tensor rhs, Tensor ids, *, int experts, ScalarType out_dtype, str? strategy) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
library.impl("_outer_sums", _outer_sums, "CompositeExplicitAutograd")
torch.library.register_fake("layered::_outer_sums", _fake_outer_sums, lib=library)
OUTER_SUMS = torch.ops.layered._outer_sums.default


def gradients(
    call: Call, out: Tensor | None, grad: Tensor, layouts: Mapping[str, InputLayout], wanted: frozenset[str]
) -> dict[str, Tensor]:
    """As `derivatives.gradients`."""
    assert call.ids is not None
    ids, experts, layouts = call.ids, layouts["rhs"].shape[0], {name: layouts[name] for name in wanted}
    for name, layout in layouts.items():
        check_differentiable(name, layout.dtype)
    call = call._replace(strategy=call.strategy and str(Strategy.parse(call.strategy).for_backward()))
    dtype, grads = wide(grad.dtype, *(layouts[side].dtype for side in SIDES if side in layouts)), {}

    def by_experts(lhs: Tensor, rhs: Tensor, out_dtype: torch.dtype, strategy: str | None) -> Tensor:
        return OUTER_SUMS(lhs, rhs, call.ids, experts=experts, out_dtype=out_dtype, strategy=strategy)

    def add_up(name: str, rows: Tensor) -> None:
        sums = by_experts(rows.new_ones(*rows.shape[:-1], 1), rows, dtype, "auto:precision=ieee").squeeze(1)
        grads[name] = sum_to(sums, layouts[name].shape, layouts[name].dtype)

    if call.epilogue.activation is not None:
        backward = ACTIVATIONS[call.epilogue.activation].backward
        grad = backward(grad.to(dtype), activation_input(call, dtype)) if out is None else backward(grad, out)
    if "bias" in layouts:
        add_up("bias", grad)
    if "alpha" in layouts:
        add_up("alpha", grad * bare_product(call, dtype))

    # An alpha for each expert is applied after the sums: a global scale would flush a float16 gradient to zero.
    alpha = call.epilogue.alpha
    if alpha is not None and alpha.dim() and not is_one(alpha.shape[-1]) and layouts.keys() & SIDES:
        grad, alpha = grad.to(dtype) * for_each_id(alpha.to(dtype), ids, experts), None
    if own := layouts.get("lhs"):
        is_shared = len(own.shape) > 1 and is_one(own.shape[-2])
        epilogue = Epilogue(alpha, out_dtype=wide(own.dtype) if is_shared else own.dtype)
        rows = Call(
            Operand(grad.to(own.dtype)), call.rhs.at_rank(3).transposed(), epilogue, call.strategy, call.ids
        ).run()
        grads["lhs"] = sum_to(rows, own.shape, own.dtype)
    if own := layouts.get("rhs"):
        lhs = call.lhs.data if call.lhs.is_dense else _values(call, own.dtype)
        sums_dtype, grad = own.dtype if alpha is None else dtype, grad.to(own.dtype)
        # In the weight's own layout, the gradient is accumulated without a copy.
        sums = by_experts(*((lhs, grad) if own.row_major else (grad, lhs)), sums_dtype, call.strategy)
        sums = sums if alpha is None else (sums * alpha.reshape(-1, 1, 1)).to(own.dtype)
        grads["rhs"] = sums if own.row_major else sums.mT
    return grads


def _values(call: Call, dtype: torch.dtype) -> Tensor:
    values = call.rows_by_k("lhs").dequantize(wide(dtype)).to(dtype)
    return values[0] if call.lhs.data.dim() == 1 else values


class LayeredGatherMm(Product):
    work, gradients = "gather_mm", staticmethod(gradients)


class LayeredOuterSums(_Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[..., Tensor], options: dict[str, Any], *tensors: Tensor) -> Tensor:
        ctx.options, ctx.backend = options, backends.current_backend()
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        return run(tensors, options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        def of(own: Tensor, other: Tensor, matrices: Tensor) -> Tensor:
            rows = GATHER_MM(other, matrices.to(own.dtype), ids, strategy=ctx.options["strategy"])
            return sum_to(rows, own.shape, own.dtype)

        with backends.backend(ctx.backend):
            (lhs, rhs, ids), (_, _, wants_lhs, wants_rhs, _) = ctx.saved_tensors, ctx.needs_input_grad
            grads = of(lhs, rhs, grad.mT) if wants_lhs else None, of(rhs, lhs, grad) if wants_rhs else None
        return None, None, *grads, None

    @staticmethod
    def jvp(ctx: Any, _run: None, _options: None, lhs_tangent: Tensor, rhs_tangent: Tensor, _ids: None) -> Tensor:
        with torch_private.set_forward_grad_enabled(True):
            lhs, rhs, ids = (unpack_dual(x).primal for x in ctx.saved_tensors)
            return OUTER_SUMS(lhs_tangent, rhs, ids, **ctx.options) + OUTER_SUMS(lhs, rhs_tangent, ids, **ctx.options)


register(GATHER_MM, functools.partial(backends.execute, "gather_mm"), LayeredGatherMm)
register(OUTER_SUMS, _outer_sums, LayeredOuterSums)
