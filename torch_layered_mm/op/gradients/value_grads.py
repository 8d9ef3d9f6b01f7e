"""The products of a backward pass. Operands are (*batch, free, K), as `Call.rows_by_k` gives them."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...call.call import Call, Epilogue
from ...call.strategy import FLOAT32_PRECISIONS, Strategy
from ...quant.dtypes import wide
from ...quant.operand import Operand


def multiply(lhs: Operand, rhs: Operand, alpha: Tensor | None, out_dtype: torch.dtype, strategy: str | None) -> Tensor:
    """alpha * (lhs @ rhs.mT)."""
    return Call(lhs, rhs.map(lambda part: part.mT), Epilogue(alpha, out_dtype=out_dtype), strategy).run()


def values_grad(
    grad: Tensor,
    other: Operand,
    shape: Sequence[int],
    dtype: torch.dtype,
    alpha: Tensor | None,
    strategy: str | None,
    column_major: bool = False,
) -> Tensor:
    """The gradient of an operand of this shape, from that of its product with `other`: (*batch, free, other's free)."""
    if other.is_dense and all(map(is_one, shape[:-2])) and _can_fold(grad.mT) and _can_fold(other.data):
        # A weight that all batches share: one long sum, in place of a weight-sized gradient for each batch.
        grad, other = _fold(grad.mT).mT, Operand(_fold(other.data))
    out_dtype = wide(dtype) if _summed_dims(grad.shape[:-2], shape[:-2]) else dtype
    if column_major:
        total = multiply(other.transposed(), Operand(grad), alpha, out_dtype, strategy).mT
    else:
        total = multiply(Operand(grad), other.transposed(), alpha, out_dtype, strategy)
    return sum_to(total, shape, dtype)


def sum_to(grad: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Undoes broadcasting, and rounds to `dtype` once."""
    if dims := _summed_dims(grad.shape, shape):
        grad = grad.sum(dims, keepdim=True, dtype=torch.promote_types(grad.dtype, dtype))
    return (grad if grad.dim() == len(shape) else grad.reshape(shape)).to(dtype)


def without_precision(strategy: str | None) -> str | None:
    """For a call whose float32 operands have become something else, to which tf32 and flex32 don't apply."""
    parsed = Strategy.parse(strategy)
    return str(dataclasses.replace(parsed, precision=None)) if parsed.precision in FLOAT32_PRECISIONS else strategy


def is_one(size: int) -> bool:
    """A symbolic size is taken not to be 1, as tracing does, and so adds no guard."""
    return isinstance(size, int) and size == 1


def _summed_dims(given: Sequence[int], shape: Sequence[int]) -> list[int]:
    padded = (1,) * len(given) + tuple(shape)
    return [dim for dim, size in enumerate(given) if is_one(padded[dim - len(given)]) and not is_one(size)]


def _fold(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _can_fold(tensor: Tensor) -> bool:
    """A DTensor can merge its rows into its batches only if no more than the outermost of them is sharded."""
    inner = range(1, tensor.dim() - 1)
    return not any(getattr(placement, "dim", None) in inner for placement in getattr(tensor, "placements", ()))
