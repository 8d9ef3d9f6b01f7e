"""The search for scales. Every tensor here is laid out as (*batch, free, K).

Each candidate rounds a block to some codes. Least squares then gives the best scale for those, and its error.
"""

import math

import torch
from torch import Tensor

from .dtypes import FLOATS, wide
from .recipe import Recipe
from .scales import decode_scale, round_scale_up
from .windows import Runs, reduce_to, slab_size, windows

# How far past the last code a candidate puts a block's peak, in codes. The more values, the more may be clipped.
_OVERHANGS, _OF_LONG_BLOCKS, _LONG = (0.0, -1.0, -0.5, 0.5, 1.0), (1.7, 2.6), 128
_WITH_A_ZERO = (0.0, 0.5, 1.0)  # at both ends together
# A symmetric table or a float has no last step to go by. A wider range moves its finer values under the data.
_FACTORS = (1.0, 0.67, 0.75, 0.83, 0.92, 1.08, 1.16)
_UNMOVED = 1e-5
_EVEN_SHARE = 4  # without data, a value counts by its square, plus so many times its block's mean square


def search(
    x: Tensor, recipe: Recipe, low: Tensor, high: Tensor, global_scale: Tensor | None, importance: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Each block's scale and zero, given its range. Neither means anything if that is empty or not finite.

    `importance` weighs each position of K. Without it, a block's larger values count for more.
    """
    blocks = [min(block, size) or size for block, size in zip(recipe.scheme.blocks(x.dim()), x.shape, strict=True)]
    scale = torch.empty_like(low, dtype=recipe.scale_dtype)
    zero = torch.empty_like(low, dtype=torch.uint8) if recipe.scheme.format.has_zero else None
    for at in windows(low.shape, max(_slab(x) // math.prod(blocks), 1)):
        window = tuple(slice(span.start * block, span.stop * block) for span, block in zip(at, blocks, strict=True))
        factor = global_scale if global_scale is None or not global_scale.dim() else global_scale[at[:-1]]
        weights = None if importance is None else importance[window[-1]]
        scale[at], found = _best(x[window], recipe, low[at], high[at], factor, weights, math.prod(blocks) >= _LONG)
        if zero is not None and found is not None:
            zero[at] = found
    return scale, zero


def _slab(x: Tensor) -> int:
    return max(slab_size(x.device) // 4, 1)  # several tensors of this size are read again for each candidate


def _candidates(recipe: Recipe, low: Tensor, high: Tensor, is_long: bool) -> tuple[Tensor, Tensor | None]:
    """Steps and zeros, along a new first axis."""
    format = recipe.scheme.format
    bottom, top = format.range(recipe.symmetric_range)

    def along_first(values: list[float]) -> Tensor:
        return low.new_tensor(values).view(-1, *[1] * low.dim())

    longer = _OF_LONG_BLOCKS * is_long
    if format.has_zero:  # the zero point is a code, so it is tried on both sides of where it would lie
        overhangs, below = along_first([*_WITH_A_ZERO, *(2 * x for x in longer)]), -low.clamp(max=0)
        steps = (high.clamp(min=0) / 2 + below / 2) / ((top + overhangs) / 2)
        zeros = (below / steps - overhangs / 2).nan_to_num_().floor_()
        return torch.cat([steps, steps]), torch.cat([zeros, zeros + 1]).clamp_(0, top)
    code = 1 if format.is_integer else max(top, -bottom) / 10
    if format.is_lopsided(recipe.symmetric_range) and recipe.scale_dtype in FLOATS and not recipe.positive_scales:
        ends = [bottom - code * overhang for overhang in (*_OVERHANGS, *longer)]
        ends += [top + code * overhang for overhang in (*_OVERHANGS, *longer) if overhang != -1 and format.table]
        return torch.where(-low > high, low, high) / along_first(ends), None
    if format.is_integer:
        overhangs = along_first([x for x in (*_OVERHANGS, *longer) if top + x > 0])
        return torch.maximum(high / (top + overhangs), low / (bottom - overhangs)), None
    return torch.maximum(high / top, low / bottom) / along_first(list(_FACTORS)), None


def _best(
    x: Tensor,
    recipe: Recipe,
    low: Tensor,
    high: Tensor,
    global_scale: Tensor | None,
    importance: Tensor | None,
    is_long: bool,
) -> tuple[Tensor, Tensor | None]:
    stored, unit = recipe.scale_dtype, torch.maximum(-low, high)  # in which squares stay in range
    factor = 1 if global_scale is None else global_scale
    steps, zeros = _candidates(recipe, low, high, is_long)
    if stored not in FLOATS:  # so few scales exist that each candidate must be one
        scales = round_scale_up(steps / factor, stored)
        steps = decode_scale(scales, low.dtype) * factor
    products, squares = _sums(x, recipe, unit, (unit / steps).nan_to_num_(0, 0, 0), zeros, importance)
    is_unmoved: Tensor | int = 0
    if stored in FLOATS:
        fitted = products / squares * unit
        is_unmoved = (fitted / steps - 1).abs_() < _UNMOVED  # values on a grid keep it, whatever the sums have lost
        scales = (torch.where(is_unmoved, steps, fitted) / factor).to(stored)
        steps = scales.to(low.dtype) * factor
    ratios = steps / unit
    gains = (2 * products - ratios * squares) * ratios * (1 + 1e-6 * is_unmoved)  # by which the squared error falls
    best = gains.nan_to_num_(-1, -1, -1).max(0, keepdim=True).indices
    scale = scales.view(torch.uint8 if stored.itemsize == 1 else stored).gather(0, best)[0].view(stored)
    return scale, None if zeros is None else zeros.gather(0, best)[0]


def _sums(
    x: Tensor, recipe: Recipe, unit: Tensor, inverses: Tensor, zeros: Tensor | None, importance: Tensor | None
) -> tuple[Tensor, Tensor]:
    """For each candidate and block, the weighted sums of value times code, and of the code's square."""
    products, squares = torch.zeros_like(inverses), torch.zeros_like(inverses)
    round = recipe.scheme.format.rounder(unit, recipe.symmetric_range)
    blocks = recipe.scheme.blocks(x.dim())
    for window in windows(x.shape, _slab(x), blocks):
        runs = Runs(window, blocks)
        values = (runs.split(x[window]) / runs.select(unit)).contiguous().nan_to_num_(0, 0, 0)
        if importance is None:
            weights = values.square()
            weights.add_(reduce_to(runs.select(unit).shape, weights, torch.mean), alpha=_EVEN_SHARE)
        else:
            weights = runs.split(importance[window[-1]].to(wide(x.dtype)).expand(x[window].shape))
        weighted = values * weights
        count = max(_slab(x) // values.numel(), 1)  # candidates at once, as a small slab's time is that of the calls
        for start in range(0, len(inverses), count):
            own = Runs((slice(start, min(start + count, len(inverses))), *window), (1, *blocks))
            product, square = own.select(products), own.select(squares)
            codes = round(values * own.select(inverses), None if zeros is None else own.select(zeros))
            product += reduce_to(product.shape, weighted * codes, torch.sum)
            square += reduce_to(square.shape, codes.square_().mul_(weights), torch.sum)
    return products, squares
