"""`Signature`: all that the preparation of a call may know of it. Calls with one signature share what was prepared.

It alone decides what M may vary. Tensors "with rows" have the same leading sizes, which the signature leaves out:

    lhs (batch, tokens, K) and residual (batch, tokens, N)     keep (K,) and (N,)
    ids (tokens, top_k) and lhs (tokens, 1, K)                 keep (top_k,) and (1, K)
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..call.call import KEYWORDS, OPERAND_TENSORS, PART_ARGUMENTS, PRODUCTS, SLOTS, Call, call_of
from ..call.checks import MAX_RANK
from ..quant.part_table import WORD_PARTS
from ..quant.scheme import Scheme
from ..quant.storage import DEVICES, span
from ..torch_private import tensor_guard
from .problem import MAX_EXTENT

_OF_RHS = {work: frozenset(map(names.index, OPERAND_TENSORS["rhs"])) for work, names in PRODUCTS.items()}
_LHS_PARTS = {work: tuple(map(names.index, PART_ARGUMENTS["lhs"].values())) for work, names in PRODUCTS.items()}
_IDS = PRODUCTS["gather_mm"].index("ids")

# How a tensor with rows may lie. "any" is for those that the prepared call copies into rows.
_ORDERS: dict[str, Callable[[Tensor], bool]] = {
    "rows": Tensor.is_contiguous,
    "columns": lambda x: x.movedim(-1, 0).is_contiguous(),
    "any": lambda x: True,
}


class TensorSpec(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    layout: torch.layout
    shape: tuple[int, ...]  # of a tensor with rows, what follows them
    strides: Any  # of a tensor with rows, a name in `_ORDERS`


class Card(NamedTuple):
    """What Triton's kernels depend on besides the tensors' layouts."""

    device: torch.device
    context: Hashable  # which card the tensors' device stands for
    allows_tf32: bool
    m: int = 0  # the largest of its class
    addresses: tuple[int, ...] = ()  # the last four bits of each given tensor's


class Signature(NamedTuple):
    work: str  # one of `PRODUCTS`, or "outer_sums", "quantize" or "virtual"
    backend: str
    machine: Any  # a `Card`, or the CPU's `Processor`
    options: tuple[Any, ...]  # of a product, in the schema's order
    tensors: tuple[TensorSpec | None, ...] = ()
    with_rows: tuple[int, ...] = ()  # the positions of those tensors. The first gives the output its leading sizes
    rows: int | None = None  # how many, in a signature that is for no other number

    def stand_ins(self, rows: int = 2) -> list[Any]:
        """Meta tensors, with one leading dimension for the rows."""

        def stand_in(position: int, spec: TensorSpec) -> Tensor:
            if position not in self.with_rows:
                return torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device="meta")
            if spec.strides == "columns":
                return torch.empty((*spec.shape, rows), dtype=spec.dtype, device="meta").T
            return torch.empty((rows, *spec.shape), dtype=spec.dtype, device="meta")

        return [spec and stand_in(position, spec) for position, spec in enumerate(self.tensors)]

    def leading_sizes(self, tensors: Sequence[Any]) -> tuple[int, ...]:
        if not self.with_rows:
            return ()
        shape, spec = tensors[self.with_rows[0]].shape, self.tensors[self.with_rows[0]]
        return tuple(shape[: len(shape) - len(spec.shape if spec else ())])

    def call(self, tensors: Sequence[Any]) -> Call:
        """A product's call. Its rhs is as the signature describes it, though it may have come transposed."""
        tensors = list(tensors)
        for position in _OF_RHS[self.work]:
            if (spec := self.tensors[position]) is not None:
                tensors[position] = tensors[position].as_strided(spec.shape, spec.strides)
        return call_of(self.work, *tensors, **dict(zip(KEYWORDS, self.options, strict=True)))


def count_rows(work: str, tensors: Sequence[Any]) -> int:
    """M."""
    return tensors[_IDS].numel() if work == "gather_mm" else math.prod(tensors[0].shape[:-1])


def signature_of(
    work: str, backend: str, machine: Any, tensors: Sequence[Any], options: tuple[Any, ...], transposed: bool
) -> Signature:
    """With `transposed`, the parts of the rhs are (N, K) as a layer holds them, which only swaps their strides."""
    tensors = [*tensors, *[None] * (len(PRODUCTS.get(work, ())) - len(tensors))]
    leading, orders = _with_rows(work, tensors, options, isinstance(machine, Card))

    def spec(position: int, x: Tensor) -> TensorSpec:
        if position in orders:
            return TensorSpec(x.dtype, x.device, x.layout, tuple(x.shape[leading:]), orders[position])
        shape, strides = tuple(x.shape), x.stride()
        if transposed and position in _OF_RHS[work] and len(shape) > 1:
            shape, strides = ((*sizes[:-2], sizes[-1], sizes[-2]) for sizes in (shape, strides))
        return TensorSpec(x.dtype, x.device, x.layout, shape, strides)

    specs = tuple(None if x is None else spec(position, x) for position, x in enumerate(tensors))
    return Signature(work, backend, machine, options, specs, tuple(orders))


def _with_rows(work: str, tensors: list[Any], options: tuple[Any, ...], on_card: bool) -> tuple[int, dict[int, str]]:
    """How many leading dimensions are left out, and of which tensors, each with its order. None, if any can't be."""
    lhs, lhs_parts = tensors[0], [at for at in _LHS_PARTS.get(work, ()) if tensors[at] is not None]
    leading, positions, other_order = lhs.dim() - 1, [0, 1] if work == "outer_sums" else [0], "rows"
    if work in PRODUCTS and options[0] is not None and not Scheme.parse(options[0], "lhs_scheme").scales_each_row:
        return 0, {}
    if count_rows(work, tensors) > MAX_EXTENT:
        return 0, {}
    if work == "mm":
        is_weight = options[0] is not None and options[1] is None
        has_own_rows = leading > 0 and all(tensors[at].dim() > 1 for at in lhs_parts[:1])
        if tensors[1].dim() != 2 or is_weight or not has_own_rows:
            return 0, {}
        positions = [at for at, x in enumerate(tensors) if x is not None and x.dim() > 1 and at not in _OF_RHS[work]]
        other_order = "columns" if on_card else "any"
    elif work == "gather_mm":  # its kernels take the lhs as `Operand.with_own_rows` lays it out
        ids, parts = tensors[_IDS], [tensors[at] for at in (0, *lhs_parts)]
        if not all(x.dim() == lhs.dim() and x.shape[:-1] == lhs.shape[:-1] and x.is_contiguous() for x in parts):
            return 0, {}
        all_share_a_row = ids.dim() == 1 and lhs.shape[:1] == (1,) != ids.shape
        leading, positions = ids.dim() - (ids.dim() > 1), [_IDS] if all_share_a_row else [_IDS, 0, *lhs_parts]

    sizes, orders = tensors[positions[0]].shape[:leading], {}
    for at in positions:
        x = tensors[at]
        is_factor = at in lhs_parts and SLOTS[PRODUCTS[work][at]].part not in WORD_PARTS
        orders[at] = other_order if is_factor and (other_order == "any" or not x.is_contiguous()) else "rows"
        is_alike = x.shape[:leading] == sizes and (work != "mm" or x.dim() == lhs.dim())
        if not 0 <= leading < MAX_RANK or not is_alike or not _ORDERS[orders[at]](x):
            return 0, {}
    return leading, orders


def guard_of(signature: Signature, tensors: Sequence[Any]) -> Callable[[Sequence[Tensor]], bool]:
    """A quick test that other tensors, less those that are None, are as the signature describes these.

    It also fails for too many rows and for a freed storage, so that the full checks see those.
    """
    given = [position for position, x in enumerate(tensors) if x is not None]
    leading = len(signature.leading_sizes(tensors))
    are_alike = tensor_guard(
        [tensors[at] for at in given], [leading if at in signature.with_rows else None for at in given]
    )
    specs: Any = signature.tensors
    orders = [(given.index(at), _ORDERS[specs[at].strides]) for at in signature.with_rows]
    first: Any = orders[0][0] if orders else None
    others = orders[1:]
    most = 0 if first is None else MAX_EXTENT * _bytes_a_row(signature)
    # What each needs of its storage. Rows that leave no gaps span their own bytes, which is quicker to ask.
    needs = [
        (place, tensors[at].itemsize, 0 if at in signature.with_rows else span(tensors[at]), specs[at].strides == "any")
        for place, at in enumerate(given)
        if tensors[at].device.type in DEVICES
    ]

    def guard(given: Sequence[Tensor]) -> bool:
        if not are_alike(*given):
            return False
        if first is not None and (not given[first].is_contiguous() or given[first].nbytes > most):
            return False
        if others:
            sizes = [*given[first].shape][:leading]
            for at, is_in_order in others:
                if [*given[at].shape][:leading] != sizes or not is_in_order(given[at]):
                    return False
        for at, size, fixed, has_gaps in needs:
            x = given[at]
            if x.untyped_storage().nbytes() < x.storage_offset() * size + (span(x) if has_gaps else fixed or x.nbytes):
                return False
        return True

    return guard


def _bytes_a_row(signature: Signature) -> int:
    """Of the first tensor with rows. In a grouped product each id is a row of the output."""
    spec: Any = signature.tensors[signature.with_rows[0]]
    return spec.dtype.itemsize * (1 if signature.work == "gather_mm" else math.prod(spec.shape))
