"""Encoding in PyTorch operations, a slab at a time. Every tensor here is laid out as (*batch, free, K)."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..torch_private import is_tracing
from .dtypes import FLOATS, wide
from .levels import in_two_levels, steps_and_offsets
from .part_table import PARTS
from .parts import Parts
from .recipe import Recipe
from .scales import SCALE_KINDS, decode_scale, largest_scale, round_scale_up
from .scheme import Scheme
from .search import search
from .windows import Runs, Window, reduce_to, slab_size, traced_windows, windows


def allocate(x: Tensor, recipe: Recipe) -> Parts:
    """Uninitialized parts with the shapes, dtypes and strides that `encode` gives."""
    scheme = recipe.scheme
    zero = recipe.scale_dtype if scheme.format.has_offset else torch.uint8
    dtypes = {"scale": recipe.scale_dtype, "zero": zero, "sub_scale": scheme.format.sub_dtype}

    def empty(shape: list[int] | tuple[int, ...], dtype: torch.dtype, along_free: bool) -> Tensor:
        if along_free and recipe.merges_rows and not scheme.mn:
            return x.new_empty((shape[-1], *shape[:-1]), dtype=dtype).movedim(0, -1)
        if along_free:
            return x.new_empty((*shape[:-2], shape[-1], shape[-2]), dtype=dtype).mT
        return x.new_empty(shape, dtype=dtype)

    def blank(name: str) -> Tensor:
        dtype, shape = dtypes.get(name, recipe.store), list(x.shape)
        if PARTS[name].covers == "row":
            return x.new_empty((*shape[:-1], 1) if recipe.global_for_each_row else (), dtype=torch.float32)
        if PARTS[name].covers == "block":
            return empty(scheme.scale_shape(shape), dtype, True)
        shape[scheme.packed_dim] //= scheme.format.per_word(dtype, name)
        return empty(shape, dtype, scheme.mn)

    names = (*scheme.format.parts, *SCALE_KINDS[recipe.scale_dtype].needs)
    return Parts({name: blank(name) for name in names}, scheme, k_dim=-1)


def encode(x: Tensor, recipe: Recipe, importance: Tensor | None = None) -> Parts:
    """Quantizes without synchronizing. A block that holds NaN or inf gets a scale that is not finite."""
    return encode_under(x, recipe, choose_scales(x, recipe, importance))


def encode_under(x: Tensor, recipe: Recipe, factors: dict[str, Tensor]) -> Parts:
    scheme = recipe.scheme
    found = factors | scheme.format.pack(round_codes(x, recipe, factors), scheme.packed_dim, recipe.store)
    result = allocate(x, recipe)
    for name, target in result.tensors.items():
        target.copy_(found[name])
    return result


def choose_scales(x: Tensor, recipe: Recipe, importance: Tensor | None = None) -> dict[str, Tensor]:
    """The parts besides the codes, by their names."""
    has_levels = recipe.scheme.format.sub
    finest = recipe._replace(scheme=recipe.scheme.by_sub_blocks(), scale_dtype=wide(x.dtype)) if has_levels else recipe
    chooser = _Chooser(x, finest)
    best = chooser.searched(importance) if recipe.search and x.numel() else chooser.plain()
    if has_levels:
        return in_two_levels(*best, recipe)
    found = zip(("scale", "zero", "global_scale"), (*best, chooser.global_scale), strict=True)
    return {name: part for name, part in found if part is not None}


def choose_global_scale(x: Tensor, recipe: Recipe) -> Tensor | None:
    return _Chooser(x, recipe).global_scale if SCALE_KINDS[recipe.scale_dtype].needs else None


def round_codes(x: Tensor, recipe: Recipe, factors: Mapping[str, Tensor]) -> Tensor:
    """The nearest codes under those factors, one a byte."""
    format, dtype = recipe.scheme.format, wide(x.dtype)
    scheme, step, zero, offset = grid_of(factors, recipe.scheme, dtype)
    reach = step.new_full((), torch.finfo(x.dtype).max) / step.abs()  # no code may decode to inf
    shift = 0 if offset is None else offset / step
    lowest, highest = format.within(shift - reach, shift + reach)
    codes = x.new_empty(x.shape, dtype=torch.uint8)
    for window, runs, values in _slabs(x, scheme):
        zeros = None if zero is None else runs.select(zero).to(dtype)
        scaled = values / runs.select(step)
        scaled = scaled if isinstance(shift, int) else scaled.add_(runs.select(shift))
        scaled.clamp_(runs.select(lowest), runs.select(highest))
        runs.split(codes[window]).copy_(format.encode(scaled, zeros, recipe.symmetric_range))
    return codes


class Grid(NamedTuple):
    """value = (code - zero) * step - offset, with one of each for a block of `scheme`."""

    scheme: Scheme
    step: Tensor
    zero: Tensor | None
    offset: Tensor | None


def grid_of(factors: Mapping[str, Tensor], scheme: Scheme, dtype: torch.dtype) -> Grid:
    if not scheme.format.sub:
        return Grid(scheme, _step_of(factors["scale"], factors.get("global_scale"), dtype), factors.get("zero"), None)
    step, offset = steps_and_offsets(factors, scheme, dtype)
    return Grid(scheme.by_sub_blocks(), step, None if offset is None else torch.zeros_like(step), offset)


def _slabs(x: Tensor, scheme: Scheme) -> Iterator[tuple[Window, Runs, Tensor]]:
    blocks = scheme.blocks(x.dim())
    for window in traced_windows(x.shape, blocks) if is_tracing() else windows(x.shape, slab_size(x.device), blocks):
        runs = Runs(window, blocks)
        yield window, runs, runs.split(x[window].to(wide(x.dtype)))


def _step_of(scale: Tensor, global_scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    step = decode_scale(scale, dtype)
    return step if global_scale is None else step * global_scale


class _Fit(NamedTuple):
    scale: Tensor
    zero: Tensor | None

    def where(self, better: Tensor, new: "_Fit") -> "_Fit":
        zero = None if self.zero is None or new.zero is None else torch.where(better, new.zero, self.zero)
        if self.scale.itemsize > 1:
            return _Fit(torch.where(better, new.scale, self.scale), zero)
        as_bytes = torch.where(better, new.scale.view(torch.uint8), self.scale.view(torch.uint8))
        return _Fit(as_bytes.view(self.scale.dtype), zero)  # Inductor can't select among 8-bit floats


class _Chooser:
    def __init__(self, x: Tensor, recipe: Recipe) -> None:
        self.x, self.recipe, self.format = x, recipe, recipe.scheme.format
        self.dtype, self.kind = wide(x.dtype), SCALE_KINDS[recipe.scale_dtype]
        self.bottom, self.top = self.format.range(recipe.symmetric_range)
        self.low, self.high = self._ranges()
        self.global_scale = None if recipe.global_scale is None else recipe.global_scale.to(x.device)
        if self.global_scale is None and "global_scale" in self.kind.needs:
            wanted = self._wanted()
            if recipe.global_for_each_row:
                largest = wanted.amax(-1, keepdim=True) if wanted.numel() else wanted.new_ones((*x.shape[:-1], 1))
            else:
                largest = wanted.amax() if wanted.numel() else wanted.new_ones(())
            self.global_scale = round_scale_up(largest / torch.finfo(recipe.scale_dtype).max, torch.float32)

    def _ranges(self) -> tuple[Tensor, Tensor]:
        shape = self.recipe.scheme.scale_shape(self.x.shape)
        start = torch.inf if self.x.numel() else 0.0
        low, high = (self.x.new_full(shape, value, dtype=self.dtype) for value in (start, -start))
        for _, runs, values in _slabs(self.x, self.recipe.scheme):
            lows, highs = runs.select(low), runs.select(high)
            lows.copy_(torch.minimum(lows, reduce_to(lows.shape, values, torch.amin)))
            highs.copy_(torch.maximum(highs, reduce_to(highs.shape, values, torch.amax)))
        return low, high

    def _wanted(self, overhang: float = 0.0) -> Tensor:
        """The step at which a block's range reaches so many codes past the last ones."""

        def divide(tensor: Tensor, by: float) -> Tensor:  # a GPU would multiply by a plain number's reciprocal
            return tensor / tensor.new_full((), by)

        if self.format.has_zero:  # zero stays in the range, since the zero point is a code; halves can't overflow
            below, above = -self.low.clamp(max=0), self.high.clamp(min=0)
            wanted = divide(above / 2 + below / 2, self.top / 2)
            if not overhang:
                return wanted
            zero = (below / wanted).nan_to_num_().round_()
            return torch.maximum(below / (zero + overhang), above / (self.top - zero + overhang))
        return torch.maximum(divide(self.high, self.top + overhang), divide(self.low, self.bottom - overhang))

    def _scales(self, overhang: float = 0.0) -> _Fit:
        wanted, dtype, constant = self._wanted(overhang), self.recipe.scale_dtype, self.format.constant
        is_constant = (self.low == self.high) & (self.high.abs() <= torch.finfo(dtype).max) if dtype in FLOATS else None
        if self.global_scale is not None:
            wanted = wanted / self.global_scale
        elif is_constant is not None:
            if not self.format.has_zero:  # rounding it up must not carry the top of x's dtype past that dtype
                largest = largest_scale(self.top, self.x.dtype, dtype)
                wanted = torch.where(wanted.isfinite(), wanted.clamp(max=largest), wanted)
            wanted = torch.where(is_constant, self.high.abs(), wanted)  # which then comes back exactly
        scale = round_scale_up(wanted, dtype)
        if not self.format.has_zero:
            if constant is not None and is_constant is not None:
                scale = torch.where(is_constant, (self.high / constant).to(dtype), scale)
            return _Fit(scale, None)
        return _Fit(scale, (-self.low / self._step(scale)).round_().clamp_(0, self.top).to(torch.uint8))

    def _step(self, scale: Tensor) -> Tensor:
        return _step_of(scale, self.global_scale, self.dtype)

    def plain(self) -> _Fit:
        """The scale that fits each block's range, or one with the format's overhang if that has a smaller error."""
        fit = self._scales()
        if (overhang := self.format.overhang(self.recipe.symmetric_range, self.kind.is_power_of_two)) is None:
            return fit
        other, unit = self._scales(overhang), self._step(fit.scale)
        return fit.where(self._errors(other, unit) < self._errors(fit, unit), other)

    def searched(self, importance: Tensor | None) -> _Fit:
        """Constant blocks, those that aren't finite and those at an end of their dtype keep the plain scale."""
        fit = self._scales()
        found = _Fit(*search(self.x, self.recipe, self.low, self.high, self.global_scale, importance))
        step = self._step(found.scale).abs()
        ratio = step / self._step(fit.scale)
        is_in_range = step * max(self.top, -self.bottom) < torch.finfo(self.x.dtype).max
        return fit.where((self.low < self.high) & is_in_range & (ratio > 1 / 8) & (ratio < 8), found)

    def _errors(self, fit: _Fit, unit: Tensor) -> Tensor:
        """Each block's sum of squared errors. `unit` keeps them in range."""
        step = self._step(fit.scale)
        errors = torch.zeros_like(step)
        for _, runs, values in _slabs(self.x, self.recipe.scheme):
            scaled, target = values / runs.select(step), runs.select(errors)
            zeros = None if fit.zero is None else runs.select(fit.zero).to(self.dtype)
            offsets = self.format.round(scaled.clone(), zeros, self.recipe.symmetric_range).sub_(scaled)
            target += reduce_to(target.shape, offsets.square_(), torch.sum)
        return errors * (step / unit).square_()
