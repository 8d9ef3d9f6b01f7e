"""A layer's usual call goes straight to its backend when PyTorch's dispatcher would only pass it on.

The dispatcher takes longer over the operator's fourteen arguments than a small layer's kernel runs. So does reading
each tensor's layout in Python, and a repeated CPU call leaves that to one guard, as compiled graphs do.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, float32, is_grad_enabled
from torch.compiler import is_compiling
from torch.nn import Parameter

from ..backends import CPU_BACKENDS, cache, current_backend, find_prepared, quantize_rows
from ..quant.scheme import Scheme
from ..torch_private import guard_any_rows, has_plain_keys, is_watched

_PLAIN = frozenset((Tensor, Parameter))


def shortcut(
    lhs: Any, rhs: Any, bias: Any, activation: Any, strategy: Any, rhs_by_rows: bool, lhs_scheme: str | None = None
) -> Tensor | None:
    """`activation(lhs @ rhs + bias)`, or None if it needs the dispatcher.

    With `rhs_by_rows`, `rhs` is (N, K). `lhs_scheme` quantizes the lhs first, with float32 scales. An rhs that wraps
    plain tensors gives the operator's tensors and its scheme from its method `_as_rhs`.
    """
    if is_compiling() or type(lhs) is not Tensor or is_watched():
        return None
    tensors: Any
    if type(rhs) in _PLAIN and rhs.dim() == 2:
        tensors, scheme = (lhs, rhs, bias), None
    elif hasattr(rhs, "_as_rhs") and (unwrapped := rhs._as_rhs(lhs, bias, rhs_by_rows)):
        tensors, scheme = unwrapped
    else:
        return None
    given = [tensor for tensor in tensors if tensor is not None]
    backend, tracks_grad = current_backend(), is_grad_enabled()
    # The key tells a model's layers apart, and the guard checks all the rest.
    key = (
        backend, tracks_grad, rhs_by_rows, lhs_scheme, scheme, activation, strategy,
        lhs.dtype, lhs.dim(), given[1].shape, bias is None, len(given),
    )  # fmt: skip
    if (guarded := cache.find(key)) and guarded[0](*given) and lhs.is_contiguous():
        return guarded[1](tensors)

    if not _passes_through(given, tracks_grad):
        return None
    quantize = lhs_scheme and functools.partial(_with_quantized_lhs, Scheme.parse(lhs_scheme))
    if quantize and not (tensors := scheme and quantize(tensors)):
        return None
    prepared = find_prepared(tensors, (lhs_scheme, scheme, activation, quantize and lhs.dtype, strategy), rhs_by_rows)
    has_any_rows = lhs.is_cpu and lhs.dim() > 1 and lhs.is_contiguous() and (bias is None or bias.dim() < 2)
    if has_any_rows and backend in CPU_BACKENDS:  # whose plans hold for any number of such rows
        run = functools.partial(_run_quantized, quantize, prepared) if quantize else prepared
        cache.remember(key, (guard_any_rows(*given), run))
    return prepared(tensors)


def _passes_through(tensors: Sequence[Any], tracks_grad: bool) -> bool:
    if not _PLAIN.issuperset(map(type, tensors)) or not (tensors[0].is_cpu or tensors[0].is_cuda):
        return False
    return (
        has_plain_keys(tensors[0].device.type)
        and not any(map(Tensor.is_neg, tensors))
        and not (tracks_grad and any(x.requires_grad for x in tensors))
    )


def _with_quantized_lhs(scheme: Scheme, tensors: Sequence[Any]) -> tuple[Any, ...] | None:
    """None where the scheme has no kernel."""
    lhs, rhs, bias, _, *others = tensors
    encoded = quantize_rows(lhs, scheme, float32, False) if lhs.dim() else None
    return encoded and (encoded[0], rhs, bias, encoded[1], *others)


def _run_quantized(quantize: Callable[..., Any], prepared: cache.Prepared, tensors: Sequence[Any]) -> Tensor | None:
    return prepared(quantized) if (quantized := quantize(tensors)) else None
