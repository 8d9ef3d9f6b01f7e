"""The launch that quantizes activations on the fly."""

import math

import torch
from torch import Tensor

from ...integers import cdiv, ceil_power_of_two
from ...problem.describe import dense_layout
from ...problem.problem import ALIGNMENT, Axis, Layout
from ...quant.formats import Float
from ...quant.scales import largest_scale
from ...quant.scheme import Scheme
from ..select.hypercube import checked_count
from .config import BatchConfig, QuantizeConfig, Sizes
from .launch import AnyRows, Binder, Launch, offset_dtype

_TILE = 2048


def quantize_launch(
    x: Tensor, alignment: int, scheme: Scheme, scale_dtype: torch.dtype, symmetric_range: bool
) -> Launch:
    """For a 2-D `x`, contiguous codes, and scales that are contiguous along the rows."""
    rows, k = shape = (x.shape[0], x.shape[1])
    group = min(scheme.block[1] or k, k)
    groups, chunk = cdiv(k, group), min(ceil_power_of_two(group), _TILE)
    layout = dense_layout(x, shape)._replace(alignment=alignment)
    binder = Binder((), offset_dtype(layout.span(shape)))
    views = (
        binder.view("x", layout, shape, "mn"),
        binder.view("codes", Layout.contiguous(torch.uint8, shape), shape, "mn"),
        binder.view("scale", Layout(scale_dtype, (Axis(1, 1), Axis(1, rows))), (rows, groups), "mk"),
    )
    binder.size_divisors["k"] = math.gcd(group, ALIGNMENT)
    format = scheme.format
    bottom, top = map(float, format.range(symmetric_range))
    config = QuantizeConfig(
        f"layered_quantize_{scheme.value}", BatchConfig(_TILE // chunk, chunk, 0), *views,
        top=top,
        bottom=-bottom,
        mantissa=round(-math.log2(torch.finfo(format.dtype).eps)) if isinstance(format, Float) else None,
        smallest_scale=2.0**-24 if scale_dtype == torch.float16 else torch.finfo(scale_dtype).tiny,
        largest_scale=largest_scale(top, x.dtype, scale_dtype),
        largest_value=torch.finfo(x.dtype).max,
    )  # fmt: skip
    grid = (checked_count(cdiv(rows, config.batch.block_m) * groups), 1, 1)
    launch = binder.launch("quantize", config, ("x", "codes", "scale"), Sizes(rows, k, group, 1), grid, 4)
    return launch._replace(any_rows=AnyRows(groups))
