"""Which CPU calls share a plan: those that differ only in how many rows they have."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from ...plan.call import TENSORS
from ...quant.scheme import Scheme

LHS_FACTORS = TENSORS.index("lhs_scale"), TENSORS.index("lhs_zero")
_OF_RHS = frozenset(index for index, name in enumerate(TENSORS) if name.startswith("rhs"))


def key_of(tensors: Sequence[Any], options: Mapping[str, Any]) -> tuple[Hashable, list[int]]:
    """All that the checks and the plan depend on, and the positions of the tensors whose rows it leaves out."""
    lhs = tensors[0]
    shape, scheme = lhs.shape, options.get("lhs_scheme")
    if len(shape) < 2 or tensors[1].dim() != 2 or not lhs.is_contiguous():
        return _exact_key(tensors), []
    key, by_rows = [len(shape), shape[-1], lhs.dtype], [0]
    for index in range(1, len(tensors)):
        if (tensor := tensors[index]) is None:
            key.append(None)
        elif index in _OF_RHS or tensor.dim() < 2:
            key += tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cpu
        elif tensor.shape[:-1] == shape[:-1] and (index in LHS_FACTORS or tensor.is_contiguous()):
            key += tensor.shape[-1], tensor.dtype, tensor.is_cpu
            by_rows.append(index)
        else:
            return _exact_key(tensors), []
    if scheme is not None and not (LHS_FACTORS[0] in by_rows and options.get("rhs_scheme") and _is_by_rows(scheme)):
        return _exact_key(tensors), []
    return tuple(key), by_rows


def _exact_key(tensors: Sequence[Any]) -> Hashable:
    return tuple(None if x is None else (x.shape, x.stride(), x.dtype, x.is_cpu) for x in tensors)


@functools.lru_cache(maxsize=1024)
def _is_by_rows(text: str) -> bool:
    scheme = Scheme.parse(text, "lhs_scheme")
    return scheme.block[:-1] == (1,) and not scheme.mn
