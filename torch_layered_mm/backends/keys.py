"""Which calls share a plan: those that differ only in how many rows they have."""

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from ..call.call import NAMES, SLOTS, TENSORS
from ..quant.scheme import Scheme

_OF_RHS = frozenset(index for index, name in enumerate(TENSORS) if SLOTS[name].owner == "rhs")
_LHS_FACTORS = [TENSORS.index(name) for name in NAMES["lhs"].tensors if name != "lhs"]

_describe, _stride = operator.attrgetter("shape", "dtype", "is_cpu"), Tensor.stride


def quick_key(given: Sequence[Tensor]) -> Hashable:
    """The key of a call in which the lhs alone has rows. No other kind of call is ever stored under it."""
    lhs, *others = given
    shape = lhs.shape
    return len(shape), shape[-1], lhs.dtype, lhs.is_contiguous(), *map(_describe, others), *map(_stride, others)


def key_of(tensors: Sequence[Any], lhs_scheme: str | None, rhs_scheme: str | None) -> tuple[Hashable, list[int]]:
    """The key of any call, and the positions of the tensors whose rows it leaves out, as each has the lhs's."""
    rows, key, by_rows = tensors[0].shape[:-1], list[Any](), []
    is_general = bool(rows) and tensors[1].dim() == 2
    for index, tensor in enumerate(tensors):
        if tensor is None:
            continue
        if index in _OF_RHS or len(shape := tensor.shape) < 2:
            key += _describe(tensor), tensor.stride()
        else:
            is_general &= shape[:-1] == rows and (index in _LHS_FACTORS or tensor.is_contiguous())
            key += len(shape), shape[-1], tensor.dtype, tensor.is_cpu
            by_rows.append(index)
    if lhs_scheme is not None:  # it must be the activations, and not the weight
        is_general &= rhs_scheme is not None and _LHS_FACTORS[0] in by_rows and _scales_each_row(lhs_scheme)
    if is_general:
        return ("any rows", *key), by_rows
    return exact_key(tensors), []


def exact_key(tensors: Sequence[Any]) -> Hashable:
    return tuple((_describe(tensor), tensor.stride()) for tensor in tensors if tensor is not None)


def order_of_factors(tensors: Sequence[Any]) -> tuple[str, ...] | None:
    """How each of the lhs's scale and zero lies: as rows, or as columns of M. None for any other strides."""
    orders = []
    for factor in (tensors[index] for index in _LHS_FACTORS if index < len(tensors) and tensors[index] is not None):
        if factor.dim() > 1 and not factor.is_contiguous() and not factor.movedim(-1, 0).is_contiguous():
            return None
        orders.append("rows" if factor.dim() < 2 or factor.is_contiguous() else "columns")
    return tuple(orders)


@functools.lru_cache(maxsize=1024)
def _scales_each_row(text: str) -> bool:
    scheme = Scheme.parse(text, "lhs_scheme")
    return scheme.block[:-1] == (1,) and not scheme.mn
