"""The operator's Autograd kernel.

`torch.library.register_autograd` costs four times as much a call, and turns forward-mode tangents into zeros.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .. import backends
from ..plan.call import TENSORS, Call
from . import derivatives, torch_private
from .library import MM, library
from .torch_private import AFTER_AUTOGRAD, BelowAutograd, DispatchKey, DispatchKeySet, any_requires_grad, in_dual_level

# What is left below autograd when no mode, subclass or transform takes part.
_PLAIN = {DispatchKeySet(key).raw_repr() for key in (DispatchKey.CPU, DispatchKey.CUDA)}


def _autograd(keys: Any, *tensors: Any, **options: Any) -> Tensor:
    grad_enabled = torch.is_grad_enabled()
    if not (grad_enabled and any_requires_grad(*tensors)) and not in_dual_level():
        return _below_autograd(keys, tensors, options)
    state = _State(keys, options, grad_enabled, torch_private.is_forward_grad_enabled())
    with torch_private.allow_single_level():
        return LayeredMm.apply(state, *tensors)  # type: ignore[attr-defined]


def _below_autograd(keys: Any, tensors: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
    keys = keys & AFTER_AUTOGRAD
    with BelowAutograd():
        if keys.raw_repr() in _PLAIN:
            return backends.execute(*tensors, **options)  # saves a second trip through the dispatcher
        return MM.redispatch(keys, *tensors, **options)


class _State(NamedTuple):
    keys: Any
    options: dict[str, Any]
    grad_enabled: bool
    forward_grad_enabled: bool


class LayeredMm(torch_private.SingleLevelFunction):
    """Its name is the one that profiles and `grad_fn` show."""

    @staticmethod
    def forward(ctx: Any, state: _State, *tensors: Any) -> Tensor:
        # `apply` has turned both modes off, but an outer `torch.func` transform has yet to see this call.
        with (
            torch.set_grad_enabled(state.grad_enabled),
            torch_private.set_forward_grad_enabled(state.forward_grad_enabled),
        ):
            out = _below_autograd(state.keys, tensors, state.options)

        call = Call(*tensors, **state.options)
        given = {name: tensor for name, tensor in zip(TENSORS, tensors, strict=False) if tensor is not None}
        ctx.options, ctx.backend, ctx.count = state.options, backends.current_backend(), len(tensors)
        ctx.layouts = {name: derivatives.Layout.of(tensor) for name, tensor in given.items()}
        ctx.wanted = {name for name, tensor in given.items() if tensor.requires_grad}
        keep = derivatives.names_to_save(call, ctx.wanted)
        ctx.save_for_backward(
            out if derivatives.uses_output(call) else None,
            *(given.get(name) if name in keep else None for name in TENSORS),
        )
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
                grads = derivatives.gradients(Call(*tensors, **ctx.options), out, grad, ctx.layouts, ctx.wanted)
        return (None, *map(grads.get, TENSORS[: ctx.count]))

    @staticmethod
    def jvp(ctx: Any, _state: None, *tangents: Tensor | None) -> Tensor:  # type: ignore[override]
        given = {name: tangent for name, tangent in zip(TENSORS, tangents, strict=False) if tangent is not None}
        # With forward mode left off, an outer `jvp` would take this tangent for a constant.
        with torch_private.set_forward_grad_enabled(True):
            primals: list[Any] = [
                None if tensor is None else unpack_dual(tensor).primal for tensor in ctx.saved_tensors
            ]
            return derivatives.tangent(Call(*primals, **ctx.options), given, *ctx.out)


library.impl("mm", _autograd, "Autograd", with_keyset=True)
