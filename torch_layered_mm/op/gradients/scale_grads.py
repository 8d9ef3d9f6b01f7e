"""The gradients of a quantized operand's scale and zero.

They are sums over each block of the gradient of its values, which is as large as the dense weight and so is made a
slab at a time. That loop is an operator of its own, so that a compiled graph holds one node for it.
"""

import math
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import UnavailableError
from ...quant.dtypes import FLOATS, wide
from ...quant.operand import Operand
from ...quant.scales import decode_scale
from ...quant.windows import whole
from ..library import library
from .value_grads import values_grad

_FIRST, _LAST = ("scale", "zero"), ("high_codes", "sub_scale")  # of each operand, before and after the strings
GRAD_SLAB = 1 << 22  # values; enough to fill a GPU, where the CPU path's slab is sized for a cache


def scale_grads(grad: Tensor, operand: Operand, other: Operand, strategy: str | None) -> tuple[Tensor, Tensor]:
    """Both gradients, for every block: the caller sums over those that share a scale or a zero.

    The operands are (*batch, free, K), and `grad` is that of their product, (*batch, free, other's free).
    """
    if other.is_dense:
        if other.data.dtype not in FLOATS:
            other = Operand(other.data.to(wide(grad.dtype)))
        grad = grad.to(other.data.dtype)
    sides = operand, other
    first = (x for side in sides for x in (side.data, *map(side.others.get, _FIRST)))
    last = (x for side in sides for x in map(side.others.get, _LAST))
    return _FirstOrder.apply(grad, *first, operand.scheme_text, other.scheme_text, strategy, *last)


def nested(grad: Tensor, *arguments: Any) -> tuple[Tensor, Operand, Operand, str | None]:
    """The arguments of `scale_grads`, from those of its operator."""
    own, other, (scheme, other_scheme, strategy), last = arguments[:3], arguments[3:6], arguments[6:9], arguments[9:]

    def operand(text: str | None, data: Tensor, *others: Tensor | None) -> Operand:
        return Operand(data, text, {name: x for name, x in zip(_FIRST + _LAST, others, strict=False) if x is not None})

    return grad, operand(scheme, *own, *last[:2]), operand(other_scheme, *other, *last[2:]), strategy


def _by_slabs(*arguments: Any) -> tuple[Tensor, Tensor]:
    grad, operand, other, strategy = nested(*arguments)
    assert operand.scheme is not None
    dtype, blocks = wide(grad.dtype), operand.scheme.blocks(operand.data.dim())
    *batch, free, k = operand.shape
    scale_grad, value_sums = (part.zero_() for part in _empty(*arguments))
    one, has_offset = grad.new_ones((1,) * len(blocks), dtype=dtype), operand.scheme.format.has_offset
    unscaled = operand._replace(others={**operand.others, "scale": one, **({"zero": 0 * one} if has_offset else {})})
    by_zero = operand._replace(others={**operand.others, "scale": 0 * one, "zero": one})  # if it is an offset

    folds = other.is_dense and math.prod(batch) == 1
    step = max(GRAD_SLAB // max(k * (1 if folds else math.prod(grad.shape[:-2])), 1), 1)
    block = blocks[-2] or free
    start = 0
    while start < free and k > 0:
        # A slab is whole blocks, or lies inside one.
        stop = start + step // block * block if block <= step else min(start + step, (start // block + 1) * block)
        rows = slice(start, min(stop, free))
        values = values_grad(grad[..., rows, :], other, (*batch, rows.stop - start, k), dtype, None, strategy)
        target = (..., slice(start // block, (rows.stop - 1) // block + 1), slice(None))
        window = (*whole(batch), rows, slice(0, k))
        if operand.scheme.format.has_zero:
            slopes = values * by_zero.dequantize(dtype, window) if has_offset else values
            value_sums[target] += _block_sums(slopes, blocks)
        values *= unscaled.dequantize(dtype, window)
        scale_grad[target] += _block_sums(values, blocks)
        start = rows.stop
    if has_offset:
        return scale_grad, value_sums
    return scale_grad, value_sums.mul_(decode_scale(operand.others["scale"], dtype)).neg_()


def _block_sums(values: Tensor, blocks: tuple[int, ...]) -> Tensor:
    for dim in reversed(range(values.dim())):
        size, block = values.shape[dim], blocks[dim]
        if block == 0 or block >= size > 1:
            values = values.sum(dim, keepdim=True)
        elif block > 1 and size > 1:
            if size % block:
                values = F.pad(values, (0, 0) * (values.dim() - 1 - dim) + (0, -size % block))
            values = values.unflatten(dim, (-1, block)).sum(dim + 1)
    return values


def _empty(*arguments: Any) -> tuple[Tensor, Tensor]:
    grad, operand, *_ = nested(*arguments)
    assert operand.scheme is not None
    shape = operand.scheme.scale_shape(operand.shape)
    return grad.new_empty(shape, dtype=wide(grad.dtype)), grad.new_empty(shape, dtype=wide(grad.dtype))


library.define(
    "_scale_grads(Tensor grad, Tensor codes, Tensor scale, Tensor? zero, Tensor other, Tensor? other_scale, "
    "Tensor? other_zero, str scheme, str? other_scheme, str? strategy, Tensor? high_codes=None, "
    "Tensor? sub_scale=None, Tensor? other_high_codes=None, Tensor? other_sub_scale=None) -> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
library.impl("_scale_grads", _by_slabs, "CompositeExplicitAutograd")
torch.library.register_fake("layered::_scale_grads", _empty, lib=library)
_SCALE_GRADS = torch.ops.layered._scale_grads.default


@torch.library.register_vmap("layered::_scale_grads", lib=library)
def _each_example(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> tuple[tuple[Tensor, ...], tuple[int, int]]:
    results = [
        _SCALE_GRADS(*(arg if dim is None else arg.select(dim, index) for arg, dim in zip(args, in_dims, strict=True)))
        for index in range(info.batch_size)
    ]
    return tuple(map(torch.stack, zip(*results, strict=True))), (0, 0)


def _refuse(ctx: Any, *grads: Any) -> NoReturn:
    raise UnavailableError("the gradient of a scale or a zero has no gradient itself; expected a first-order gradient")


class _FirstOrder(torch.autograd.Function):
    generate_vmap_rule = True
    backward = jvp = staticmethod(_refuse)

    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, Tensor]:
        return _SCALE_GRADS(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """There is nothing to save."""
