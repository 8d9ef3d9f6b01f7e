"""Arithmetic that has no packed form: it sees a `QuantizedTensor`'s values, and a write into one rounds them again."""

import warnings
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..quant.dtypes import FLOATS
from ..quant.encode import encode
from ..quant.parts import Parts, refusal
from ..quant.recipe import Recipe
from .quantization import checked_finite
from .subclass import ANY_OTHER, FUNCTIONS, OPERATORS, QuantizedTensor, handles, parts_of, wrap

aten = torch.ops.aten


@handles(OPERATORS, ANY_OTHER)
def _on_values(operator: Any, args: Any, kwargs: Any) -> Any:
    changes_layout = operator.is_view or torch.Tag.inplace_view in operator.tags
    if changes_layout or operator.namespace != "aten" or operator.overloadpacket is aten.record_stream:
        raise refusal(f"{operator} would have to unpack it")
    dense: dict[int, Tensor] = {}

    def values(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return [values(item) for item in x]
        if isinstance(x, QuantizedTensor) and id(x) not in dense:
            dense[id(x)] = parts_of(x).dense(x.dtype)
        return dense.get(id(x), x)

    result = operator(*map(values, args), **{name: values(x) for name, x in kwargs.items()})
    written = [x for x in torch_private.written_by(operator, args, kwargs) if isinstance(x, QuantizedTensor)]
    for target, source in [(x, rounded_like(x, dense[id(x)])) for x in written]:
        OPERATORS[aten.copy_.default](target, source)
    return next((x for x in written if result is dense[id(x)]), result)


def rounded_like(target: QuantizedTensor, values: Tensor) -> QuantizedTensor:
    """Quantizes dense values as the target is: in its scheme and its order, and with its parts' dtypes."""
    if values.dim() != target.dim() or values.dtype not in FLOATS:
        raise refusal(f"it has {target.dim()} dimensions of floats, and can't take {values.dim()} of {values.dtype}")
    like = parts_of(target) if target.k_dim == -1 else parts_of(target).transposed()
    rows = torch.atleast_2d(values.detach() if target.k_dim == -1 else values.detach().mT)
    if like.order is not None:
        if rows.shape[-1] != len(like.order):
            raise refusal(f"it stores {len(like.order)} positions of K in an order of its own")
        rows = rows.index_select(-1, like.order.to(rows.device))
    recipe = Recipe(like.scheme, like.codes.dtype, like.scale.dtype).checked_for(rows, "the new value")
    parts = encode(rows, recipe)
    parts = parts if rows.is_meta or torch_private.is_tracing() else checked_finite("the new value", rows, parts)
    parts = parts.map_axes(lambda _, part: part[0]) if target.dim() == 1 else parts
    warnings.warn(
        f"writing into a QuantizedTensor rounds it to {like.scheme} again, which loses small changes; "
        "call dequantize_model first to keep them",
        stacklevel=1,  # one place, so that it shows once
    )
    parts = _with_layout_of(like, parts)
    return wrap(parts if target.k_dim == -1 else parts.transposed(), values.dtype)


def _with_layout_of(like: Parts, parts: Parts) -> Parts:
    """So that it can be copied into that tensor."""
    zero, factor = parts.zero, parts.global_scale
    if zero is not None and like.zero is not None and like.zero.dtype != torch.int8:
        zero = zero.to(like.zero.dtype)
    if like.global_scale is not None and parts.shape == like.shape:
        factor = torch.ones_like(like.global_scale) * (1 if factor is None else factor)
    order = None if like.order is None else like.order.to(parts.codes.device, copy=True)
    return parts.with_tensors(codes=parts.codes.view(like.codes.dtype), zero=zero, global_scale=factor, order=order)


def _register_scaling(operator: Any, exponent: int) -> None:
    @handles(OPERATORS, operator)
    def scale(x: Tensor, number: Any) -> Tensor:
        """A number that the scales can take exactly, such as a power of two, rounds nothing."""
        if isinstance(x, QuantizedTensor) and isinstance(number, int | float) and number and not x.is_meta:
            name = "scale" if x.scale.dtype in FLOATS or x.global_scale is None else "global_scale"
            part = getattr(x, name)
            if part.dtype in FLOATS and not torch_private.is_tracing():
                exact = part.detach().double() * float(number) ** exponent
                if torch.equal(exact.to(part.dtype).double(), exact):
                    changed = parts_of(x).with_tensors(**{name: exact.to(part.dtype)})
                    return OPERATORS[aten.copy_.default](x, wrap(changed, x.dtype))
        return _on_values(operator, (x, number), {})


_register_scaling(aten.mul_.Tensor, 1)
_register_scaling(aten.div_.Tensor, -1)


def _register_training(function: Any) -> None:
    @handles(FUNCTIONS, function)
    def set_requires_grad(x: Tensor, requires_grad: bool = True) -> Any:
        if requires_grad and isinstance(x, torch.nn.Parameter) and not torch_private.is_tracing():
            warnings.warn(
                "a quantized weight can't train; to train a layer, keep it dense with modules_to_not_convert=",
                stacklevel=1,
            )
        with torch_private.DisableTorchFunctionSubclass():
            return function(x, requires_grad)


_register_training(Tensor.requires_grad_)
_register_training(Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
