"""Which CPU calls share a plan: those that differ only in how many rows they have."""

import functools
import operator
from collections.abc import Hashable, Sequence

from torch import Tensor

from ...plan.call import TENSORS, Call
from ...quant.scheme import Scheme

LHS_FACTORS = TENSORS.index("lhs_scale"), TENSORS.index("lhs_zero")

_describe, _stride = operator.attrgetter("shape", "dtype", "is_cpu"), Tensor.stride


def quick_key(given: Sequence[Tensor]) -> Hashable:
    """The key of a call in which the lhs alone has rows. No other kind of call is ever stored under it."""
    lhs, *others = given
    shape = lhs.shape
    return len(shape), shape[-1], lhs.dtype, lhs.is_contiguous(), *map(_describe, others), *map(_stride, others)


def key_of(call: Call, by_rows: Sequence[int]) -> Hashable:
    """All that the checks and the plan depend on, without the rows of the tensors at the positions `by_rows`."""
    return tuple(
        (x.dim(), x.shape[-1], x.dtype, x.is_cpu) if index in by_rows else (_describe(x), x.stride())
        for index, x in enumerate(call.tensors)
        if x is not None
    )


def tensors_by_rows(call: Call) -> list[int]:
    """The positions of the tensors that have a row for each of the lhs's. Empty if more than they depends on M."""
    if call.lhs.dim() < 2 or call.rhs.dim() != 2:
        return []
    found, rows = [], call.lhs.shape[:-1]
    for index, tensor in enumerate(call.tensors):
        if tensor is None or tensor.dim() < 2 or TENSORS[index].startswith("rhs"):
            continue
        if tensor.shape[:-1] != rows or not (index in LHS_FACTORS or tensor.is_contiguous()):
            return []
        found.append(index)
    if call.lhs_scheme is not None:
        is_activations = call.rhs_scheme is not None and LHS_FACTORS[0] in found
        return found if is_activations and _scales_each_row(call.lhs_scheme) else []
    return found


@functools.lru_cache(maxsize=1024)
def _scales_each_row(text: str) -> bool:
    scheme = Scheme.parse(text, "lhs_scheme")
    return scheme.block[:-1] == (1,) and not scheme.mn
