"""Encoding in PyTorch operations, a slab at a time. Every tensor here is laid out as (*batch, free, K)."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .dtypes import E8M0, FLOATS, wide
from .packing import pack
from .parts import Parts
from .scales import decode_scale, largest_scale, round_scale_up
from .scheme import Scheme
from .windows import Runs, Window, reduce_to, slab_size, windows

# What the search multiplies each block's range by. Integers gain from clipping outliers, the more the fewer their
# bits; unevenly spaced formats may also gain from a wider range, which moves their values under the data.
_SEARCH_RANGES = {8: (0.98, 1.01), 4: (0.85, 1.05), 2: (0.4, 1.0)}
_SEARCH_RANGE_UNEVEN = (0.85, 1.5)
_SEARCH_STEPS = 16


class Recipe(NamedTuple):
    """How to quantize."""

    scheme: Scheme
    store: torch.dtype
    scale_dtype: torch.dtype
    symmetric_range: bool = False
    search: bool = False
    merges_rows: bool = False  # the scales of all batches lie as those of one matrix would, so a product merges them
    global_by_rows: bool = False  # so that no row bears on another

    @property
    def has_global_scale(self) -> bool:
        """e4m3 spans too few powers of two to be a scale by itself."""
        return self.scale_dtype == torch.float8_e4m3fn


def allocate(x: Tensor, recipe: Recipe) -> Parts:
    """Uninitialized parts with the shapes, dtypes and strides that `encode` gives."""
    scheme = recipe.scheme
    shape = list(x.shape)
    shape[scheme.packed_dim] //= scheme.num_quants(recipe.store)

    def empty(shape: list[int] | tuple[int, ...], dtype: torch.dtype, along_free: bool) -> Tensor:
        if along_free and recipe.merges_rows and not scheme.mn:
            return x.new_empty((shape[-1], *shape[:-1]), dtype=dtype).movedim(0, -1)
        if along_free:
            return x.new_empty((*shape[:-2], shape[-1], shape[-2]), dtype=dtype).mT
        return x.new_empty(shape, dtype=dtype)

    blocks = scheme.scale_shape(x.shape)
    return Parts(
        empty(shape, recipe.store, scheme.mn),
        empty(blocks, recipe.scale_dtype, True),
        empty(blocks, torch.uint8, True) if scheme.format.has_zero else None,
        x.new_empty((*x.shape[:-1], 1) if recipe.global_by_rows else (), dtype=torch.float32)
        if recipe.has_global_scale
        else None,
        order=None,
        scheme=scheme,
        k_dim=-1,
    )


def encode(x: Tensor, recipe: Recipe) -> Parts:
    """Quantizes without synchronizing. A block that holds NaN or inf gets a scale that is not finite."""
    encoder = _Encoder(x, recipe)
    scale, zero = encoder.best_scales()
    codes = pack(encoder.codes(scale, zero), recipe.scheme.format.bits, recipe.scheme.packed_dim, recipe.store)
    result = allocate(x, recipe)
    found: dict[str, Any] = {"codes": codes, "scale": scale, "zero": zero, "global_scale": encoder.global_scale}
    for name, target in result.tensors().items():
        target.copy_(found[name])
    return result


class _Candidate(NamedTuple):
    """A way to fit a block's range to the codes."""

    factor: float = 1.0  # multiplies the range
    overhang: float = 0.0  # how far it may reach past the last codes, in code units
    mirrored: bool = False  # a negative scale, which turns the format's longer side to the positive values


class _Fit(NamedTuple):
    scale: Tensor
    zero: Tensor | None
    errors: Tensor

    def where(self, better: Tensor, new: "_Fit") -> "_Fit":
        zero = None if self.zero is None or new.zero is None else torch.where(better, new.zero, self.zero)
        return _Fit(torch.where(better, new.scale, self.scale), zero, torch.where(better, new.errors, self.errors))


class _Encoder:
    def __init__(self, x: Tensor, recipe: Recipe) -> None:
        self.x, self.recipe, self.format = x, recipe, recipe.scheme.format
        self.dtype = wide(x.dtype)
        self.bottom, self.top = self.format.range(recipe.symmetric_range)
        self.low, self.high = self._ranges()
        self.global_scale: Tensor | None = None
        if recipe.has_global_scale:
            wanted = self._wanted(_Candidate())
            if recipe.global_by_rows:
                largest = wanted.amax(-1, keepdim=True) if wanted.numel() else wanted.new_ones((*x.shape[:-1], 1))
            else:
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

    def _wanted(self, candidate: _Candidate) -> Tensor:
        def divide(tensor: Tensor, by: float) -> Tensor:  # a GPU would multiply by a plain number's reciprocal
            return tensor / tensor.new_full((), by / candidate.factor)

        if self.format.has_zero:  # zero stays in the range, since the zero point is a code; halves can't overflow
            below, above = -self.low.clamp(max=0), self.high.clamp(min=0)
            wanted = divide(above / 2 + below / 2, self.top / 2)
            if not candidate.overhang:
                return wanted
            zero = (below / wanted).nan_to_num_().round_()
            return torch.maximum(below / (zero + candidate.overhang), above / (self.top - zero + candidate.overhang))
        low, high = (-self.high, -self.low) if candidate.mirrored else (self.low, self.high)
        return torch.maximum(divide(high, self.top + candidate.overhang), divide(low, self.bottom - candidate.overhang))

    def _plain_candidates(self) -> list[_Candidate]:
        overhangs = self.format.overhangs(self.recipe.symmetric_range, self.recipe.scale_dtype in E8M0)
        return [_Candidate(overhang=overhang) for overhang in (0.0, *overhangs)]

    def _searched_candidates(self) -> Iterator[_Candidate]:
        first, last = _SEARCH_RANGES[self.format.bits] if self.format.is_integer else _SEARCH_RANGE_UNEVEN
        lopsided = self.format.is_lopsided(self.recipe.symmetric_range)
        for step in range(_SEARCH_STEPS):
            factor = first + (last - first) * step / (_SEARCH_STEPS - 1)
            yield _Candidate(factor)
            if lopsided and self.recipe.scale_dtype in FLOATS:
                yield _Candidate(factor, mirrored=True)

    def _scales(self, candidate: _Candidate) -> tuple[Tensor, Tensor | None]:
        wanted, dtype, unit = self._wanted(candidate), self.recipe.scale_dtype, self.format.unit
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
            scale = -scale if candidate.mirrored else scale
            if unit is not None and is_constant is not None:
                scale = torch.where(is_constant, (self.high / unit).to(dtype), scale)
            return scale, None
        return scale, (self.low * -candidate.factor / self._step(scale)).round_().clamp_(0, self.top).to(torch.uint8)

    def _step(self, scale: Tensor) -> Tensor:
        step = decode_scale(scale, self.dtype)
        return step if self.global_scale is None else step * self.global_scale

    def best_scales(self) -> tuple[Tensor, Tensor | None]:
        """Each block's best candidate, and the first of equals."""
        first, *others = self._plain_candidates()
        scale, zero = self._scales(first)
        if not others and not self.recipe.search:
            return scale, zero
        unit = self._step(scale)
        best = _Fit(scale, zero, self._errors(scale, zero, unit))

        def fit(candidate: _Candidate) -> _Fit:
            scale, zero = self._scales(candidate)
            return _Fit(scale, zero, self._errors(scale, zero, unit))

        for new in map(fit, others):
            best = best.where(new.errors[0] < best.errors[0], new)
        # The least squared error clips the largest weights, on which a model depends the most. So the search lowers
        # the fourth powers, and only keeps the squares from rising.
        limit = best.errors[0]
        for new in map(fit, self._searched_candidates() if self.recipe.search else ()):
            best = best.where((new.errors[1] < best.errors[1]) & (new.errors[0] <= limit), new)
        return best.scale, best.zero

    def _errors(self, scale: Tensor, zero: Tensor | None, unit: Tensor) -> Tensor:
        """Each block's sum of squared errors and, for the search, of their squares. `unit` keeps them in range."""
        step = self._step(scale)
        errors = step.new_zeros((1 + self.recipe.search, *step.shape))
        for _, runs, values in self._slabs():
            scaled = values / runs.select(step)
            zeros = None if zero is None else runs.select(zero).to(self.dtype)
            powers = self.format.round(scaled.clone(), zeros, self.recipe.symmetric_range).sub_(scaled)
            for target in map(runs.select, errors):
                target += reduce_to(target.shape, powers.square_(), torch.sum)
        ratio = step / unit
        for target in errors:
            target *= ratio.square_()
        return errors

    def codes(self, scale: Tensor, zero: Tensor | None) -> Tensor:
        step = self._step(scale)
        reach = step.new_full((), torch.finfo(self.x.dtype).max) / step.abs()  # no code may decode to inf
        lowest, highest = self.format.within(-reach, reach)
        codes = self.x.new_empty(self.x.shape, dtype=torch.uint8)
        for window, runs, values in self._slabs():
            zeros = None if zero is None else runs.select(zero).to(self.dtype)
            scaled = (values / runs.select(step)).clamp_(runs.select(lowest), runs.select(highest))
            rounded = self.format.encode(scaled, zeros, self.recipe.symmetric_range)
            runs.split(codes[window]).copy_(rounded)
        return codes
