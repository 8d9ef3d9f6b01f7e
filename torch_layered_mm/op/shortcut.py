"""A layer's usual call goes straight to its backend when PyTorch's dispatcher would only pass it on.

The dispatcher takes longer over the operator's fourteen arguments than a small layer's kernel runs. Every step here
is paid hundreds of times for each token, so loops over tensors are left to `map`.
"""

from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling
from torch.nn import Parameter

from ..backends import run
from ..torch_private import any_requires_grad, is_dispatch_plain

_PLAIN = frozenset((Tensor, Parameter))
_is_neg = Tensor.is_neg


def shortcut(lhs: Any, rhs: Any, bias: Any, activation: Any, strategy: Any, rhs_by_rows: bool) -> Tensor | None:
    """`activation(lhs @ rhs + bias)`, or None if it needs the dispatcher. With `rhs_by_rows`, `rhs` is (N, K).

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
    return run(tensors, given, (None, scheme, activation, None, strategy), rhs_by_rows)
