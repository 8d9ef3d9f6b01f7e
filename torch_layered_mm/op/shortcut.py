"""A layer's usual call goes straight to its backend when PyTorch's dispatcher would only pass it on.

The dispatcher takes longer over the operator's fourteen arguments than a small layer's kernel runs. Every step here
is paid hundreds of times for each token, so loops over tensors are left to `map`.
"""

from typing import Any

from torch import Tensor, float32, is_grad_enabled
from torch.compiler import is_compiling
from torch.nn import Parameter

from ..backends import quantize_rows, run
from ..quant.scheme import Scheme
from ..torch_private import any_requires_grad, is_dispatch_plain

_PLAIN = frozenset((Tensor, Parameter))
_is_neg = Tensor.is_neg


def shortcut(
    lhs: Any, rhs: Any, bias: Any, activation: Any, strategy: Any, rhs_by_rows: bool, lhs_scheme: str | None = None
) -> Tensor | None:
    """`activation(lhs @ rhs + bias)`, or None if it needs the dispatcher. With `rhs_by_rows`, `rhs` is (N, K).

    `lhs_scheme` quantizes the lhs first, with float32 scales.
    An rhs that wraps plain tensors gives the operator's tensors and its scheme from its method `_as_rhs`.
    """
    if is_compiling() or type(lhs) is not Tensor or not is_dispatch_plain():
        return None
    tensors: Any
    if type(rhs) in _PLAIN and rhs.dim() == 2:
        tensors, scheme = (lhs, rhs, bias), None
    elif hasattr(rhs, "_as_rhs") and (unwrapped := rhs._as_rhs(lhs, bias, rhs_by_rows)):
        tensors, scheme = unwrapped
    else:
        return None
    given = [tensor for tensor in tensors if tensor is not None]
    if not _PLAIN.issuperset(map(type, given)) or any(map(_is_neg, given)) or not (lhs.is_cpu or lhs.is_cuda):
        return None
    if is_grad_enabled() and any_requires_grad(*given):
        return None
    if lhs_scheme is None:
        return run(tensors, given, (None, scheme, activation, None, strategy), rhs_by_rows)
    if scheme is None or not (encoded := lhs.dim() and quantize_rows(lhs, Scheme.parse(lhs_scheme), float32, False)):
        return None
    tensors = encoded[0], *tensors[1:3], encoded[1], *tensors[4:]
    given = [tensor for tensor in tensors if tensor is not None]
    return run(tensors, given, (lhs_scheme, scheme, activation, lhs.dtype, strategy), rhs_by_rows)
