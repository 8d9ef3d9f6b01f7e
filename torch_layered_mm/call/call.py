"""The arguments of one call of the operator, and what the checks learn from them."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..quant.scheme import Scheme
from .strategy import Strategy

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "swiglu")


class Operand(NamedTuple):
    """One side of a product. A dense one has only `data`."""

    data: Tensor
    scale: Tensor | None = None
    zero: Tensor | None = None
    scheme: Scheme | None = None


class Call(NamedTuple):
    """The operator's arguments, in the order of its schema."""

    lhs: Tensor
    rhs: Tensor
    bias: Tensor | None = None
    lhs_scale: Tensor | None = None
    rhs_scale: Tensor | None = None
    lhs_zero: Tensor | None = None
    rhs_zero: Tensor | None = None
    alpha: Tensor | None = None
    residual: Tensor | None = None
    lhs_scheme: str | None = None
    rhs_scheme: str | None = None
    activation: str | None = None
    out_dtype: torch.dtype | None = None
    strategy: str | None = None

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self[: len(TENSORS)]  # type: ignore[return-value]

    def operand(self, side: str) -> Operand:
        """The parts of "lhs" or "rhs", as they were given."""
        data, scale, zero, scheme = (getattr(self, side + part) for part in ("", "_scale", "_zero", "_scheme"))
        return Operand(data, scale, zero, None if scheme is None else Scheme.parse(scheme, f"{side}_scheme"))

    def rows_by_k(self, side: str) -> Operand:
        """Views of a checked operand's parts as (*batch, free, K), so that one piece of code serves both sides.

        A 1-D operand gains a free axis of 1, and the scale and the zero gain leading 1s up to the data's rank.
        """
        data, scale, zero, scheme = self.operand(side)

        def turn(part: Tensor) -> Tensor:
            part = part[(None,) * (max(data.dim(), 2) - part.dim())]
            return part.mT if side == "rhs" and data.dim() > 1 else part

        return Operand(turn(data), None if scale is None else turn(scale), None if zero is None else turn(zero), scheme)


TENSORS = Call._fields[:9]


class CheckedCall(NamedTuple):
    """The logical sizes and dtypes of a valid call. The sizes are symbolic under `torch.compile`."""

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
