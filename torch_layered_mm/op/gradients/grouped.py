"""The derivatives of `gather_mm`, and of `_outer_sums`, which gives those of its weights. Each is the other's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ... import backends, torch_private
from ...call.activations import ACTIVATIONS
from ...call.call import GROUPED_TENSORS, NAMES, SIDES, Call, Epilogue
from ...errors import UnavailableError
from ...quant.dtypes import wide
from ...quant.operand import Operand
from ..library import GATHER_MM, library
from .autograd import register
from .derivatives import InputLayout, activation_input, bare_product, check_differentiable, for_each_id, tangent
from .value_grads import backward_strategy, is_one, sum_to

_FACTORS = {name for side in SIDES for name in NAMES[side].tensors[1:]}
_Function: Any = torch_private.SingleLevelFunction


def _fake_outer_sums(lhs: Tensor, rhs: Tensor, ids: Tensor, *, experts: int, out_dtype: Any, strategy: Any) -> Tensor:
    return lhs.new_empty((experts, lhs.shape[-1], rhs.shape[-1]), dtype=out_dtype)


library.define(
    "_outer_sums(Tensor lhs, Tensor rhs, Tensor ids, *, int experts, ScalarType out_dtype, str? strategy) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
library.impl("_outer_sums", backends.outer_sums, "CompositeExplicitAutograd")
torch.library.register_fake("layered::_outer_sums", _fake_outer_sums, lib=library)
OUTER_SUMS = torch.ops.layered._outer_sums.default


def gradients(call: Call, grad: Tensor, layouts: dict[str, InputLayout], experts: int) -> dict[str, Tensor]:
    """Of each input in `layouts`."""
    for name, layout in layouts.items():
        check_differentiable(name, layout.dtype)
    call = call._replace(strategy=backward_strategy(call.strategy))
    dtype, grads = wide(grad.dtype, *(layouts[side].dtype for side in SIDES if side in layouts)), {}

    def by_experts(lhs: Tensor, rhs: Tensor, out_dtype: torch.dtype, strategy: str | None) -> Tensor:
        return OUTER_SUMS(lhs, rhs, call.ids, experts=experts, out_dtype=out_dtype, strategy=strategy)

    def add_up(name: str, rows: Tensor) -> None:
        sums = by_experts(rows.new_ones(*rows.shape[:-1], 1), rows, dtype, "auto:precision=ieee").squeeze(1)
        grads[name] = sum_to(sums, layouts[name].shape, layouts[name].dtype)

    if call.epilogue.activation is not None:
        grad = ACTIVATIONS[call.epilogue.activation].backward(grad.to(dtype), activation_input(call, dtype))
    if "bias" in layouts:
        add_up("bias", grad)
    if "alpha" in layouts:
        add_up("alpha", grad * bare_product(call, dtype))

    # An alpha for each expert is applied after the sums: a global scale would flush a float16 gradient to zero.
    alpha = call.epilogue.alpha
    if alpha is not None and alpha.dim() and not is_one(alpha.shape[-1]) and layouts.keys() & SIDES:
        grad, alpha = grad.to(dtype) * for_each_id(alpha.to(dtype), call), None
    if own := layouts.get("lhs"):
        is_shared = len(own.shape) > 1 and is_one(own.shape[-2])
        epilogue = Epilogue(alpha, out_dtype=wide(own.dtype) if is_shared else own.dtype)
        rows = Call(Operand(grad.to(own.dtype)), _turned(call.rhs), epilogue, call.strategy, call.ids).run()
        grads["lhs"] = sum_to(rows, own.shape, own.dtype)
    if own := layouts.get("rhs"):
        lhs = call.lhs.data if call.lhs.is_dense else _values(call, own.dtype)
        sums_dtype, grad = own.dtype if alpha is None else dtype, grad.to(own.dtype)
        # In the weight's own layout, the gradient is accumulated without a copy.
        sums = by_experts(*((lhs, grad) if own.row_major else (grad, lhs)), sums_dtype, call.strategy)
        sums = sums if alpha is None else (sums * alpha.reshape(-1, 1, 1)).to(own.dtype)
        grads["rhs"] = sums if own.row_major else sums.mT
    return grads


def _turned(rhs: Operand) -> Operand:
    return rhs.at_rank(3).transposed()


def _values(call: Call, dtype: torch.dtype) -> Tensor:
    values = call.rows_by_k("lhs").dequantize(wide(dtype)).to(dtype)
    return values[0] if call.lhs.data.dim() == 1 else values


def _refuse_factors(names: Any) -> None:
    for name in sorted(_FACTORS.intersection(names)):
        raise UnavailableError(f"{name} requires grad; gather_mm has no gradient for it, so expected it detached")


class LayeredGatherMm(_Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[..., Tensor], options: dict[str, Any], *tensors: Any) -> Tensor:
        given = dict(zip(GROUPED_TENSORS, tensors, strict=False))
        wanted = {name for name, needed in zip(given, ctx.needs_input_grad[2:], strict=True) if needed}
        _refuse_factors(wanted)
        out = run(tensors, options)
        ctx.options, ctx.backend, ctx.experts = options, backends.current_backend(), given["rhs"].shape[0]
        ctx.layouts = {name: InputLayout.of(given[name]) for name in wanted}
        # Frozen experts with no activation keep no input alive.
        needs_lhs = options.get("activation") is not None or wanted & {"rhs", "alpha"}
        ctx.save_for_backward(*(x if needs_lhs or not name.startswith("lhs") else None for name, x in given.items()))
        if torch_private.in_dual_level():
            ctx.save_for_forward(*tensors)
            ctx.out = out.shape, out.dtype
        ctx.set_materialize_grads(False)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        grads = {}
        if grad is not None:
            with backends.backend(ctx.backend):
                grads = gradients(Call.grouped(*ctx.saved_tensors, **ctx.options), grad, ctx.layouts, ctx.experts)
        return (None, None, *map(grads.get, GROUPED_TENSORS[: len(ctx.needs_input_grad) - 2]))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        given = {name: x for name, x in zip(GROUPED_TENSORS, tangents[2:], strict=False) if x is not None}
        with torch_private.set_forward_grad_enabled(True):
            primals: list[Any] = [None if x is None else unpack_dual(x).primal for x in ctx.saved_tensors]
            return tangent(Call.grouped(*primals, **ctx.options), given, *ctx.out)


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
            return (
                None,
                None,
                of(lhs, rhs, grad.mT) if wants_lhs else None,
                of(rhs, lhs, grad) if wants_rhs else None,
                None,
            )

    @staticmethod
    def jvp(ctx: Any, _run: None, _options: None, lhs_tangent: Tensor, rhs_tangent: Tensor, _ids: None) -> Tensor:
        with torch_private.set_forward_grad_enabled(True):
            lhs, rhs, ids = (unpack_dual(x).primal for x in ctx.saved_tensors)
            return OUTER_SUMS(lhs_tangent, rhs, ids, **ctx.options) + OUTER_SUMS(lhs, rhs_tangent, ids, **ctx.options)


register(GATHER_MM, backends.execute_grouped, LayeredGatherMm)
register(OUTER_SUMS, backends.outer_sums, LayeredOuterSums)
