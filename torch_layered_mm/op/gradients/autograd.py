"""The operators' Autograd kernel, and the function that both products share.

`torch.library.register_autograd` costs four times as much a call, and turns forward-mode tangents into zeros.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ... import backends, torch_private
from ...call.call import PRODUCTS, call_of
from ...torch_private import AFTER_AUTOGRAD, BelowAutograd, in_dual_level
from ..library import MM, library
from . import derivatives

# What is left below autograd when no mode, subclass or transform takes part.
_PLAIN = {torch_private.key_set(key).raw_repr() for key in ("CPU", "CUDA")}


def register(operator: Any, execute: Callable[..., Tensor], function: Any) -> None:
    """`function` is applied to what runs the call, its options and its tensors."""

    def below_autograd(keys: Any, tensors: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
        keys = keys & AFTER_AUTOGRAD
        if keys.raw_repr() in _PLAIN:
            return execute(*tensors, **options)  # saves a second trip through the dispatcher
        with BelowAutograd():
            return operator.redispatch(keys, *tensors, **options)

    def kernel(keys: Any, *tensors: Any, **options: Any) -> Tensor:
        is_tracked = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
        if not is_tracked and not in_dual_level():
            return below_autograd(keys, tensors, options)
        if not torch_private.in_transform():
            return function.apply(functools.partial(below_autograd, keys), options, *tensors)

        # `apply` turns both modes off, but an outer `torch.func` transform has yet to see this call.
        backward_mode, forward_mode = torch.is_grad_enabled(), torch_private.is_forward_grad_enabled()

        def run(*args: Any) -> Tensor:
            with torch.set_grad_enabled(backward_mode), torch_private.set_forward_grad_enabled(forward_mode):
                return below_autograd(keys, *args)

        with torch_private.allow_single_level():
            return function.apply(run, options, *tensors)

    library.impl(operator, kernel, "Autograd", with_keyset=True)


class Product(torch_private.SingleLevelFunction):  # type: ignore[name-defined]
    """What `mm` and `gather_mm` share. A subclass's name is the one that profiles and `grad_fn` show."""

    work: str
    gradients: Callable[..., dict[str, Tensor]]

    @classmethod
    def forward(cls, ctx: Any, run: Callable[..., Tensor], options: dict[str, Any], *tensors: Any) -> Tensor:
        ctx.work, ctx.names, ctx.gradients = cls.work, PRODUCTS[cls.work], cls.gradients
        has_residual = dict(zip(ctx.names, tensors, strict=False)).get("residual") is not None
        needs = derivatives.needs(ctx.names, ctx.needs_input_grad[2:], options.get("activation"), has_residual)
        out = run(tensors, options)
        ctx.wanted, ctx.options, ctx.backend = needs.wanted, options, backends.current_backend()
        ctx.layouts = {name: derivatives.InputLayout.of(tensors[index]) for name, index in needs.layouts}
        saved = [tensor if keep else None for tensor, keep in zip(tensors, needs.inputs, strict=False)]
        ctx.save_for_backward(out if needs.output else None, *saved)
        if in_dual_level():
            ctx.save_for_forward(*tensors)
            ctx.out = out.shape, out.dtype
        ctx.set_materialize_grads(False)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        grads = {}
        if grad is not None:
            # The saved tensors are read in here too, since checkpointing runs the forward pass again to get them.
            with backends.backend(ctx.backend):
                out, *tensors = ctx.saved_tensors
                grads = ctx.gradients(call_of(ctx.work, *tensors, **ctx.options), out, grad, ctx.layouts, ctx.wanted)
        return (None, None, *map(grads.get, ctx.names[: len(ctx.needs_input_grad) - 2]))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:  # type: ignore[override]
        given = {name: tangent for name, tangent in zip(ctx.names, tangents[2:], strict=False) if tangent is not None}
        # With forward mode left off, an outer `jvp` would take this tangent for a constant.
        with torch_private.set_forward_grad_enabled(True):
            primals: list[Any] = [None if x is None else unpack_dual(x).primal for x in ctx.saved_tensors]
            return derivatives.tangent(call_of(ctx.work, *primals, **ctx.options), given, *ctx.out)


class LayeredMm(Product):
    work, gradients = "mm", staticmethod(derivatives.gradients)


register(MM, functools.partial(backends.execute, "mm"), LayeredMm)
