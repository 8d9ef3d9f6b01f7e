"""A `QuantizedTensor` and its views are one family, which becomes dense together when a write needs that.

A parameter must become dense in place, since optimizers and libraries hold it and write through `.data`. Weak
references to the members would stop `Module.to` from swapping them. So a member finds out when it is next used, and
brings along the parameter that it was made from.
"""

import math
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..quant.part_table import PARTS
from ..quant.parts import Parts
from ..torch_private import DisableTorchFunctionSubclass, swap_in_place

# The dense families that still have packed members. It is nearly always empty, and then nothing needs a look.
UNPACKED: "weakref.WeakSet[Family]" = weakref.WeakSet()
_OWN_ATTRIBUTES = {*PARTS, "k_dim", "_along_k", "_along_free", "_view", "_is_param"}


class Family:
    dense: Tensor | None = None  # the whole's values, once it has become dense
    has_snapshot = False  # a member holds a copy of the parts, which a write to them wouldn't reach

    def __init__(self, whole: Parts, dtype: torch.dtype, is_inference: bool) -> None:
        self.whole, self.dtype, self.is_inference = whole, dtype, is_inference

    def unpack(self) -> None:
        with torch.inference_mode(self.is_inference), torch.no_grad():
            self.dense = self.whole.dense(self.dtype)
        warn_of_growth(self.whole, self.dtype)
        UNPACKED.add(self)


class ViewFacts(NamedTuple):
    """What a write must know of a member."""

    family: Family
    strides: tuple[int, ...]  # that it would have as a view of the dense whole
    offset: int = 0
    shared: frozenset[str] = frozenset()  # as in `Parts`
    parameter: Any = None


def warn_of_growth(parts: Parts, dtype: torch.dtype) -> None:
    """The text is the same for a model's layers, so Python shows it once."""
    stored = sum(part.numel() * part.itemsize for part in parts.tensors.values())
    growth = math.prod(parts.shape) * dtype.itemsize / max(stored, 1)
    warnings.warn(
        f"a weight in {parts.scheme} has become dense, with about {growth:.0f} times its bytes, since it is to train "
        "or to hold other values. The others stay packed, and quantize_model packs it again",
        stacklevel=1,
    )


def dense_view(x: Any) -> Any:
    """What a member of a dense family stands for. Anything else is itself, and a list is taken apart."""
    if isinstance(x, list | tuple):
        return [dense_view(item) for item in x] if any(map(is_stale, x)) else x
    if not is_stale(x):
        return x
    return x._view.family.dense.as_strided(x.shape, x._view.strides, x._view.offset)


def is_stale(x: Any) -> bool:
    view = getattr(x, "_view", None)
    return isinstance(view, ViewFacts) and view.family.dense is not None


def stale_among(arguments: Any) -> Iterator[Any]:
    for x in arguments:
        if isinstance(x, list | tuple):
            yield from stale_among(x)
        elif is_stale(x):
            yield x


def settle(arguments: Any) -> None:
    """Makes the members of dense families among them plain tensors."""
    for x in stale_among(arguments):
        for member in filter(is_stale, (x._view.parameter, x)):
            with DisableTorchFunctionSubclass(), torch.inference_mode(member._view.family.is_inference):
                become(member, dense_view(member))


def become(x: Any, values: Tensor) -> None:
    """In place, with the attributes that others have given it."""
    plain = torch.nn.Parameter(values, False) if isinstance(x, torch.nn.Parameter) else values.detach()
    vars(plain).update({name: value for name, value in vars(x).items() if name not in _OWN_ATTRIBUTES})
    swap_in_place(x, plain)
