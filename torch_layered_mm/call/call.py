"""One call of the operator: as its flat arguments, and as two operands and an epilogue."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..quant.operand import Operand
from ..quant.part_table import PARTS
from .strategy import Strategy

SIDES = ("lhs", "rhs")
OTHER = {"lhs": "rhs", "rhs": "lhs"}
TERMS = ("alpha", "bias", "residual")


class Arguments(NamedTuple):
    """In the order of the operator's schema."""

    lhs: Tensor
    rhs: Tensor
    bias: Tensor | None = None
    lhs_scale: Tensor | None = None
    rhs_scale: Tensor | None = None
    lhs_zero: Tensor | None = None
    rhs_zero: Tensor | None = None
    alpha: Tensor | None = None
    residual: Tensor | None = None
    lhs_high_codes: Tensor | None = None
    rhs_high_codes: Tensor | None = None
    lhs_sub_scale: Tensor | None = None
    rhs_sub_scale: Tensor | None = None
    lhs_scheme: str | None = None
    rhs_scheme: str | None = None
    activation: str | None = None
    out_dtype: torch.dtype | None = None
    strategy: str | None = None


class Slot(NamedTuple):
    """Where a `Call` keeps a tensor argument."""

    owner: str  # "lhs", "rhs" or "epilogue"
    part: str  # "data", a name in the operand's `others`, or a term


# For each side, the argument that takes each of its parts besides the data; and the one that takes its scheme.
PART_ARGUMENTS = {
    side: {part: f"{side}_{part}" for part in PARTS if f"{side}_{part}" in Arguments._fields} for side in SIDES
}
SCHEME_ARGUMENTS = {side: f"{side}_scheme" for side in SIDES}
OPERAND_TENSORS = {side: (side, *PART_ARGUMENTS[side].values()) for side in SIDES}
SLOTS = {
    **{side: Slot(side, "data") for side in SIDES},
    **{name: Slot(side, part) for side in SIDES for part, name in PART_ARGUMENTS[side].items()},
    **{term: Slot("epilogue", term) for term in TERMS},
}
TENSORS = tuple(name for name in Arguments._fields if name in SLOTS)
KEYWORDS = tuple(name for name in Arguments._fields if name not in SLOTS)
GROUPED_TENSORS = (*SIDES, "ids", *(name for name in TENSORS if name not in (*SIDES, "residual")))
PRODUCTS = {"mm": TENSORS, "gather_mm": GROUPED_TENSORS}


class Places(NamedTuple):
    """Where the parts of a quantized operand go among an operator's tensors."""

    parts: tuple[tuple[str, int], ...]  # each with its position, the codes first
    alpha: int  # takes a global scale
    rank: int | None  # the one that the operand must have, if any

    @staticmethod
    def of(side: str, names: tuple[str, ...], rank: int | None) -> "Places":
        arguments = {"codes": side, **PART_ARGUMENTS[side]}
        return Places(tuple((part, names.index(name)) for part, name in arguments.items()), names.index("alpha"), rank)


class Epilogue(NamedTuple):
    """out = activation(alpha * product + bias) + residual"""

    alpha: Tensor | None = None
    bias: Tensor | None = None
    activation: str | None = None
    residual: Tensor | None = None
    out_dtype: torch.dtype | None = None


class Call(NamedTuple):
    lhs: Operand
    rhs: Operand
    epilogue: Epilogue = Epilogue()
    strategy: str | None = None
    ids: Tensor | None = None  # in a grouped product, the matrix of the rhs that each row of the output takes

    @staticmethod
    def of(*tensors: Any, ids: Tensor | None = None, **keywords: Any) -> "Call":
        """From `mm`'s arguments."""
        flat = Arguments(*tensors, **keywords)
        lhs = Operand(flat.lhs, flat.lhs_scheme, _given_parts(flat, "lhs"))
        rhs = Operand(flat.rhs, flat.rhs_scheme, _given_parts(flat, "rhs"))
        epilogue = Epilogue(flat.alpha, flat.bias, flat.activation, flat.residual, flat.out_dtype)
        return Call(lhs, rhs, epilogue, flat.strategy, ids)

    @property
    def names(self) -> tuple[str, ...]:
        """Of the operator's positional arguments."""
        return TENSORS if self.ids is None else GROUPED_TENSORS

    @property
    def tensors(self) -> tuple[Any, ...]:
        return tuple(self.tensor(name) for name in self.names)

    @property
    def keywords(self) -> dict[str, Any]:
        options = self.epilogue.activation, self.epilogue.out_dtype, self.strategy
        return dict(zip(KEYWORDS, (self.lhs.scheme_text, self.rhs.scheme_text, *options), strict=True))

    def run(self) -> Tensor:
        operator = torch.ops.layered.mm if self.ids is None else torch.ops.layered.gather_mm
        return operator.default(*self.tensors, **self.keywords)

    def tensor(self, name: str) -> Any:
        if name == "ids":
            return self.ids
        owner, part = SLOTS[name]
        return getattr(self, owner).others.get(part) if part in PARTS else getattr(getattr(self, owner), part)

    def given(self) -> dict[str, Tensor]:
        """The tensor arguments that are not None."""
        return {name: tensor for name, tensor in zip(self.names, self.tensors, strict=True) if tensor is not None}

    def with_arguments(self, **changed: Any) -> "Call":
        return Call.of(**{**self.given(), **self.keywords, **changed})

    def operand(self, side: str) -> Operand:
        return self.lhs if side == "lhs" else self.rhs

    def with_operand(self, side: str, operand: Operand) -> "Call":
        lhs, rhs = (operand, self.rhs) if side == "lhs" else (self.lhs, operand)
        return Call(lhs, rhs, self.epilogue, self.strategy, self.ids)

    def rows_by_k(self, side: str) -> Operand:
        """Views of a checked operand's parts as (*batch, free, K), so that one piece of code serves both sides.

        A 1-D operand gains a free axis of 1, and the other parts gain leading 1s up to the data's rank.
        """
        operand = self.operand(side)
        lifted = operand.at_rank(max(operand.data.dim(), 2))
        return lifted.map(lambda part: part.mT) if k_dim_of(side, operand.data) == -2 else lifted


def call_of(product: str, *tensors: Any, **keywords: Any) -> Call:
    """From the arguments of `mm` or of `gather_mm`."""
    return Call.of(**dict(zip(PRODUCTS[product], tensors, strict=False)), **keywords)


def _given_parts(flat: Arguments, side: str) -> dict[str, Tensor]:
    return {part: getattr(flat, name) for part, name in PART_ARGUMENTS[side].items() if getattr(flat, name) is not None}


def k_dim_of(side: str, data: Tensor) -> int:
    """The dimension that a product contracts."""
    return -2 if side == "rhs" and data.dim() > 1 else -1


def ids_per_row(lhs: Tensor, ids: Tensor) -> int | None:
    """How many consecutive ids share a row of the lhs. It is 0 if all do, and None if the shapes don't fit."""
    rows, shape = lhs.shape[:-1], ids.shape
    if lhs.dim() != ids.dim() + 1 or rows[:-1] != shape[:-1]:
        return None
    if rows == shape:
        return 1
    return None if rows[-1] != 1 else shape[-1] if ids.dim() > 1 else 0


class CheckedCall(NamedTuple):
    """The logical sizes and dtypes of a valid call. The sizes are symbolic under `torch.compile`.

    In a grouped product the batch is the experts, and M is the number of ids.
    """

    batch: tuple[int, ...]
    m: int
    n: int
    k: int
    product_shape: tuple[int, ...]  # as `torch.matmul` gives it: a 1-D operand's free axis is dropped
    out_shape: tuple[int, ...]
    out_dtype: torch.dtype
    sum_dtype: torch.dtype
    epilogue_dtype: torch.dtype
    strategy: Strategy
