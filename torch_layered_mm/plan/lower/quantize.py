"""The launch that quantizes activations on the fly."""

import math

import torch
from torch import Tensor

from ...integers import cdiv, ceil_power_of_two
from ...quant.scheme import Scheme
from ..problem.problem import ALIGNMENT, MAX_EXTENT, Axis, Layout, dense_layout
from ..select.hypercube import checked_count
from .config import BatchConfig, QuantizeConfig, Sizes
from .launch import Binder, Launch, offset_dtype

_MANTISSAS = {"int8": None, "e4m3": 3, "e5m2": 2}
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_TILE = 2048


def has_quantize_kernel(x: Tensor, scheme: Scheme, scale_dtype: torch.dtype) -> bool:
    is_by_rows = len(scheme.block) == 2 and scheme.block[0] == 1 and not scheme.mn
    has_dtypes = x.dtype in _DTYPES and scale_dtype in _DTYPES
    return scheme.value in _MANTISSAS and is_by_rows and has_dtypes and 0 < x.numel() <= MAX_EXTENT // 2


def quantize_launch(x: Tensor, scheme: Scheme, scale_dtype: torch.dtype, symmetric_range: bool) -> Launch:
    """For a 2-D `x`, contiguous codes, and scales that are contiguous along the rows."""
    rows, k = shape = (x.shape[0], x.shape[1])
    group = min(scheme.block[1] or k, k)
    groups, chunk = cdiv(k, group), min(ceil_power_of_two(group), _TILE)
    layout = dense_layout(x, shape)
    binder = Binder((), offset_dtype(layout.span(shape)))
    views = (
        binder.view("x", layout, shape, "mn"),
        binder.view("codes", Layout.contiguous(torch.uint8, shape), shape, "mn"),
        binder.view("scale", Layout(scale_dtype, (Axis(1, 1), Axis(1, rows))), (rows, groups), "mk"),
    )
    binder.size_divisors["k"] = math.gcd(group, ALIGNMENT)
    top = float(scheme.format.largest)
    config = QuantizeConfig(
        f"layered_quantize_{scheme.value}", BatchConfig(_TILE // chunk, chunk, 0), *views,
        top=top,
        bottom=top + (scheme.value == "int8" and not symmetric_range),
        mantissa=_MANTISSAS[scheme.value],
        smallest_scale=2.0**-24 if scale_dtype == torch.float16 else torch.finfo(scale_dtype).tiny,
    )  # fmt: skip
    grid = (checked_count(cdiv(rows, config.batch.block_m) * groups), 1, 1)
    return binder.launch("quantize", config, ("x", "codes", "scale"), Sizes(rows, k, group, 1), grid, 4)
