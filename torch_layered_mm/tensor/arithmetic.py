"""Arithmetic that has no packed form: it sees a `QuantizedTensor`'s values."""

from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..quant.dtypes import FLOATS
from ..quant.parts import refusal
from .subclass import ANY_OTHER, OPERATORS, QuantizedTensor, handles, parts_of, wrap
from .writes import copy_parts, write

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
    for target in written:
        write(target, dense[id(target)])
    return next((x for x in written if result is dense[id(x)]), result)


def _exactly_times(part: Tensor, number: float) -> Tensor | None:
    exact = part.detach().cpu().double() * number  # some devices have no float64
    return exact.to(part) if torch.equal(exact.to(part.dtype).double(), exact) else None


def _register_scaling(operator: Any, exponent: int) -> None:
    @handles(OPERATORS, operator)
    def scale(x: Tensor, number: Any) -> Tensor:
        """A number that the scales can take exactly, such as a power of two, leaves it packed."""
        if isinstance(x, QuantizedTensor) and isinstance(number, int | float) and number and not x.is_meta:
            names = (
                x.scheme.format.proportional if x.scale.dtype in FLOATS or x.global_scale is None else ("global_scale",)
            )
            parts = parts_of(x)
            if parts.tensors[names[0]].dtype in FLOATS and not torch_private.is_tracing():
                changed = {name: _exactly_times(parts.tensors[name], float(number) ** exponent) for name in names}
                are_exact = all(part is not None for part in changed.values())
                if are_exact and copy_parts(x, wrap(parts.with_tensors(**changed), x.dtype)):
                    return x
        return _on_values(operator, (x, number), {})


_register_scaling(aten.mul_.Tensor, 1)
_register_scaling(aten.div_.Tensor, -1)
