"""Encoding in PyTorch operations, a slab at a time. Every tensor here is laid out as (*batch, free, K)."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .dequantize import decode_scale
from .formats import E8M0
from .packing import pack
from .rounding import code_range, round_codes, round_scale_up, round_values
from .scheme import Scheme
from .windows import Runs, Window, reduce_to, slab_size, windows

# What the search multiplies each block's range by. Integers gain from clipping outliers, the more the fewer their
# bits; unevenly spaced formats may also gain from a wider range, which moves their values under the data.
_SEARCH_RANGES = {8: (0.96, 1.0), 4: (0.75, 1.0), 2: (0.35, 1.0)}
_SEARCH_RANGE_UNEVEN = (0.8, 1.5)
_SEARCH_STEPS = 16


class Recipe(NamedTuple):
    """How to quantize."""

    scheme: Scheme
    store: torch.dtype
    scale_dtype: torch.dtype
    symmetric_range: bool = False
    search: bool = False

    @property
    def has_global_scale(self) -> bool:
        """e4m3 spans too few powers of two to be a scale by itself."""
        return self.scale_dtype == torch.float8_e4m3fn


class Encoded(NamedTuple):
    codes: Tensor
    scale: Tensor
    zero: Tensor | None = None
    global_scale: Tensor | None = None


def allocate(x: Tensor, recipe: Recipe) -> Encoded:
    """Uninitialized parts with the shapes, dtypes and strides that `encode` gives."""
    scheme = recipe.scheme
    shape = list(x.shape)
    shape[-2 if scheme.mn else -1] //= scheme.num_quants(recipe.store)

    def empty(shape: list[int] | tuple[int, ...], dtype: torch.dtype, along_free: bool) -> Tensor:
        if along_free:
            return x.new_empty((*shape[:-2], shape[-1], shape[-2]), dtype=dtype).mT
        return x.new_empty(shape, dtype=dtype)

    blocks = scheme.scale_shape(x.shape)
    return Encoded(
        empty(shape, recipe.store, scheme.mn),
        empty(blocks, recipe.scale_dtype, True),
        empty(blocks, torch.uint8, True) if scheme.format.has_zero else None,
        x.new_empty((), dtype=torch.float32) if recipe.has_global_scale else None,
    )


def encode(x: Tensor, recipe: Recipe) -> Encoded:
    """Quantizes without synchronizing. A block that holds NaN or inf gets a scale that is not finite."""
    encoder = _Encoder(x, recipe)
    scale, zero = encoder.best_scales()
    codes = pack(encoder.codes(scale, zero), recipe.scheme.format.bits, -2 if recipe.scheme.mn else -1, recipe.store)
    result = allocate(x, recipe)
    for target, part in zip(result, (codes, scale, zero, encoder.global_scale), strict=True):
        if target is not None and part is not None:
            target.copy_(part)
    return result


class _Encoder:
    def __init__(self, x: Tensor, recipe: Recipe) -> None:
        self.x, self.recipe, self.format = x, recipe, recipe.scheme.format
        self.dtype = torch.promote_types(x.dtype, torch.float32)
        self.bottom, self.top = code_range(self.format, recipe.symmetric_range)
        self.low, self.high = self._ranges()
        self.global_scale: Tensor | None = None
        if recipe.has_global_scale:
            wanted = self._wanted(1.0, 0.0)
            largest = wanted.amax() if wanted.numel() else wanted.new_ones(())
            self.global_scale = round_scale_up(largest / torch.finfo(recipe.scale_dtype).max, torch.float32)

    def _slabs(self) -> Iterator[tuple[Window, Runs, Tensor]]:
        blocks = self.recipe.scheme.blocks(self.x.dim())
        for window in windows(self.x.shape, slab_size(self.x.device), blocks):
            runs = Runs(window, blocks)
            yield window, runs, runs.split(self.x[window].to(self.dtype))

    def _ranges(self) -> tuple[Tensor, Tensor]:
        shape = self.recipe.scheme.scale_shape(self.x.shape)
        start = torch.inf if self.x.numel() else 0.0
        low, high = (self.x.new_full(shape, value, dtype=self.dtype) for value in (start, -start))
        for _, runs, values in self._slabs():
            lows, highs = runs.select(low), runs.select(high)
            lows.copy_(torch.minimum(lows, reduce_to(lows.shape, values, torch.amin)))
            highs.copy_(torch.maximum(highs, reduce_to(highs.shape, values, torch.amax)))
        return low, high

    def _wanted(self, factor: float, overhang: float) -> Tensor:
        """The scale at which `factor` times each block's range ends `overhang` code units past the last codes."""

        def divide(tensor: Tensor, by: float) -> Tensor:  # a GPU would multiply by a plain number's reciprocal
            return tensor / tensor.new_full((), by / factor)

        if self.format.has_zero:  # zero stays in the range, since the zero point is a code; halves can't overflow
            return divide(self.high.clamp(min=0) / 2 - self.low.clamp(max=0) / 2, self.top / 2)
        return torch.maximum(divide(self.high, self.top + overhang), divide(self.low, self.bottom - overhang))

    def _candidates(self) -> Iterator[tuple[float, float]]:
        yield 1.0, 0.0
        format, recipe = self.format, self.recipe
        if format.kind == "signed" and format.bits < 8 and not recipe.symmetric_range:
            yield 1.0, 0.5  # the finest step that leaves every error within half a step
        if format.name == "e2m1":  # the next scale down; for E8M0, the one that the MX specification picks
            yield 1.0, 1.999 if recipe.scale_dtype in E8M0 else 0.75
        if recipe.search:
            even = format.kind in ("signed", "unsigned")
            first, last = _SEARCH_RANGES[format.bits] if even else _SEARCH_RANGE_UNEVEN
            yield from ((first + (last - first) * step / _SEARCH_STEPS, 0.0) for step in range(_SEARCH_STEPS))

    def _scales(self, factor: float, overhang: float) -> tuple[Tensor, Tensor | None]:
        wanted = self._wanted(factor, overhang)
        if self.global_scale is not None:
            wanted = wanted / self.global_scale
        elif self.recipe.scale_dtype not in E8M0:  # every format has the codes 1 and -1, so a constant is exact
            fits = self.high.abs() <= torch.finfo(self.recipe.scale_dtype).max
            wanted = torch.where((self.low == self.high) & fits, self.high.abs(), wanted)
        scale = round_scale_up(wanted, self.recipe.scale_dtype)
        if not self.format.has_zero:
            return scale, None
        return scale, (self.low * -factor / self._step(scale)).round_().clamp_(0, self.top).to(torch.uint8)

    def _step(self, scale: Tensor) -> Tensor:
        step = decode_scale(scale, self.dtype)
        return step if self.global_scale is None else step * self.global_scale

    def best_scales(self) -> tuple[Tensor, Tensor | None]:
        """For each block, the candidate with the least squared error, and the first of equals."""
        first, *others = self._candidates()
        scale, zero = self._scales(*first)
        if not others:
            return scale, zero
        unit = self._step(scale)
        least = self._error(scale, zero, unit)
        for candidate in others:
            new_scale, new_zero = self._scales(*candidate)
            error = self._error(new_scale, new_zero, unit)
            better = error < least
            least, scale = torch.where(better, error, least), torch.where(better, new_scale, scale)
            zero = None if zero is None or new_zero is None else torch.where(better, new_zero, zero)
        return scale, zero

    def _error(self, scale: Tensor, zero: Tensor | None, unit: Tensor) -> Tensor:
        """Each block's squared error, in a unit of the block's own size so that the squares stay in range."""
        step = self._step(scale)
        error = torch.zeros_like(step)
        for _, runs, values in self._slabs():
            scaled = values / runs.select(step)
            zeros = None if zero is None else runs.select(zero).to(self.dtype)
            squares = (
                round_values(scaled.clone(), zeros, self.format, self.recipe.symmetric_range).sub_(scaled).square_()
            )
            target = runs.select(error)
            target += reduce_to(target.shape, squares, torch.sum)
        return error * (step / unit).square()

    def codes(self, scale: Tensor, zero: Tensor | None) -> Tensor:
        step = self._step(scale)
        codes = self.x.new_empty(self.x.shape, dtype=torch.uint8)
        for window, runs, values in self._slabs():
            zeros = None if zero is None else runs.select(zero).to(self.dtype)
            rounded = round_codes(values / runs.select(step), zeros, self.format, self.recipe.symmetric_range)
            runs.split(codes[window]).copy_(rounded)
        return codes
