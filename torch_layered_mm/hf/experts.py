"""Registers `gather_mm` with transformers' experts interface, and stacks a checkpoint's experts."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ..errors import InvalidInputError
from ..nn import experts
from ..quant.joining import concatenated, joinable
from ..quant.parts import same_values
from ..tensor.subclass import QuantizedTensor, parts_of, wrap

ALL_EXPERTS_FUNCTIONS.register(experts.IMPLEMENTATION, experts.forward)

_DEFAULTS = (None, "auto", "grouped_mm")


@contextlib.contextmanager
def keeping_a_choice(model: nn.Module) -> Iterator[None]:
    """Puts back an `experts_implementation` that the caller has asked for."""
    before = {module: module.config._experts_implementation for module in experts.named_stacks(model).values()}
    yield
    for module, name in before.items():
        if name not in _DEFAULTS:
            experts.use_operator(module, name)


def joined(name: str, pieces: Sequence[Tensor], count: int | None = None) -> Tensor:
    """One (E, N, K) weight from stacks whose rows it joins, or from the matrices of `count` experts in a row."""
    packed = [parts_of(piece) for piece in pieces if isinstance(piece, QuantizedTensor)]
    if not all(same_values(packed[0].order, parts.order) for parts in packed):
        raise InvalidInputError(f"{name}: the experts store K in orders of their own (desc_act); expected one order")
    alike = joinable(packed) if len(packed) == len(pieces) else None
    if alike is None:
        if packed:
            warnings.warn(f"{name} is loaded dense, as its parts have no scheme in common", stacklevel=2)
        rows = torch.cat([piece.dequantize() if isinstance(piece, QuantizedTensor) else piece for piece in pieces], -2)
        return rows if count is None else rows.unflatten(0, (count, -1))
    if count is None:
        return wrap(concatenated(alike, 1), pieces[0].dtype)
    each = len(alike) // count
    matrices = (concatenated(alike[at : at + each], 0) for at in range(0, len(alike), each))
    return wrap(concatenated([x.map_axes(lambda _, part: part[None]) for x in matrices], 0), pieces[0].dtype)
