"""A call goes straight to its backend when PyTorch's dispatcher would only pass it on.

The dispatcher takes longer over the operator's eighteen arguments than a small layer's kernel runs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter

from ..backends import find
from ..call.call import PRODUCTS, TENSORS, Places
from ..quant.dtypes import FLOATS
from ..torch_private import has_plain_keys, is_watched

_PLAIN = frozenset((Tensor, Parameter))
_RHS = {work: Places.of("rhs", names, 2 if work == "mm" else 3) for work, names in PRODUCTS.items()}
_ABSENT = [None] * (len(TENSORS) - 3)
_LHS_SCALE = TENSORS.index("lhs_scale")


def shortcut(work: str, tensors: list[Any], options: tuple[Any, ...], transposed: bool = False) -> Tensor | None:
    """The result of `mm` or `gather_mm`, or None if it needs the dispatcher. Arguments are in the schema's order.

    With `transposed`, the rhs is (N, K). One that wraps plain tensors puts them in with its method `_unwrap_into`.
    """
    lhs, rhs = tensors[0], tensors[1]
    if is_compiling() or type(lhs) is not Tensor or is_watched():
        return None
    if type(rhs) in _PLAIN:
        if transposed and rhs.dim() != _RHS[work].rank:
            return None
    elif hasattr(type(rhs), "_unwrap_into") and options[1] is None and (options[3] or lhs.dtype in FLOATS):
        if (scheme := rhs._unwrap_into(tensors, _RHS[work], -1 if transposed else -2)) is None:
            return None
        options = options[0], scheme, *options[2:]
    else:
        return None
    prepared = find(work, tensors, options, transposed, _passes_through)
    return prepared and prepared(tensors)


def layer_shortcut(
    x: Any,
    weight: Any,
    bias: Any,
    activation: str | None = None,
    strategy: str | None = None,
    scheme: str | None = None,
) -> Tensor | None:
    """`activation(x @ weight.T + bias)`. `scheme` quantizes x first, with float32 scales, beside a packed weight."""
    tensors, out_dtype = [x, weight, bias, *_ABSENT], None
    if scheme is not None:
        is_preset = "-" not in scheme  # whose scales are of its own kind
        if is_compiling() or type(x) is not Tensor or type(weight) in _PLAIN or is_preset or is_watched():
            return None
        quantize = find("quantize", (x,), (scheme, torch.float32, False), False, _passes_through)
        if (quantized := quantize and quantize((x,))) is None:
            return None
        (tensors[0], tensors[_LHS_SCALE]), out_dtype = quantized, x.dtype
    return shortcut("mm", tensors, (scheme, None, activation, out_dtype, strategy), True)


def _passes_through(given: Sequence[Any], options: tuple[Any, ...]) -> bool:
    if not _PLAIN.issuperset(map(type, given)) or not (given[0].is_cpu or given[0].is_cuda):
        return False
    kinds = (str, str, str, torch.dtype, str) if len(given) > 1 else map(type, options)
    return (
        all(option is None or type(option) is kind for option, kind in zip(options, kinds, strict=True))
        and has_plain_keys(given[0].device.type)
        and not any(map(Tensor.is_neg, given))
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in given))
    )
