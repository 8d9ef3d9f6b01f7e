"""Between two levels of scales and one. Every tensor here is laid out as (*batch, free, K)."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .dtypes import wide
from .parts import Parts
from .recipe import Recipe
from .scales import as_sub_scale, round_scale_up, sub_bits, sub_factors
from .scheme import Scheme
from .windows import Runs, reduce_to, whole, windows


def _sub_blocks_in_a_block(scheme: Scheme, rank: int) -> list[int]:
    return [block // sub for block, sub in zip(scheme.blocks(rank), scheme.by_sub_blocks().blocks(rank), strict=True)]


def in_two_levels(step: Tensor, zero: Tensor | None, recipe: Recipe) -> dict[str, Tensor]:
    """The parts that stand for a step and a zero point in each sub-block."""
    dtype = recipe.scheme.format.sub_dtype
    blocks, top = _sub_blocks_in_a_block(recipe.scheme, step.dim()), 2 ** (sub_bits(dtype) or 7) - 1
    shape = [-(-size // block) if block else 1 for size, block in zip(step.shape, blocks, strict=True)]

    def split(values: Tensor) -> tuple[Tensor, Tensor]:
        peaks = values.new_zeros(shape)
        for window in windows(values.shape, max(values.numel(), 1), blocks):  # a short last block has its own
            runs = Runs(window, blocks)
            own = runs.select(peaks)
            own.copy_(reduce_to(own.shape, runs.split(values[window]).abs(), torch.amax))
        outer, runs = round_scale_up(peaks / top, recipe.scale_dtype), Runs(whole(values.shape), blocks)
        inner = runs.split(values) / runs.select(outer) if values.numel() else values
        return outer, inner.reshape(values.shape).nan_to_num_()

    scale, factor = split(step)
    sizes = (factor.abs().round_() if recipe.search else factor.abs().ceil_()).clamp_(1, top)  # rounding up clips none
    if zero is None:
        return {"sub_scale": as_sub_scale(sizes.copysign_(factor), None, dtype), "scale": scale}
    zero, of_zero = split(zero * step)
    return {"sub_scale": as_sub_scale(sizes, of_zero.round_().clamp_(0, top), dtype), "scale": scale, "zero": zero}


def steps_and_offsets(parts: Mapping[str, Tensor], scheme: Scheme, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """For each sub-block, where value = code * step - offset. A block is whole sub-blocks."""
    step, offset = sub_factors(parts["sub_scale"], dtype)
    runs = Runs(whole(step.shape), _sub_blocks_in_a_block(scheme, step.dim()))
    for factor, name in ((step, "scale"), (offset, "zero")):
        if factor is not None and factor.numel():
            runs.split(factor).mul_(runs.select(parts[name]))
    return step, offset


def zero_points(codes: Tensor, step: Tensor, offset: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, scales and zeros for `code * step - offset`, with equal groups along the last axis."""
    zero = (offset.float() / step.float()).to(dtype)
    is_flat = ~zero.isfinite()  # the step is 0, or nothing beside the offset, which then takes its place
    codes = codes.unflatten(-1, (zero.shape[-1], -1)).masked_fill(is_flat[..., None], 0).flatten(-2)
    return codes, torch.where(is_flat, offset.to(step.dtype), step), zero.masked_fill(is_flat, 1)


def in_one_level(parts: Parts) -> Parts:
    """The values as integers, with a float32 scale and zero for each sub-block. A 16-bit scale's products are exact."""
    scheme, format, store = parts.scheme, parts.scheme.format, parts.codes.dtype
    if not format.sub:
        return parts
    if parts.rank == 1:
        return in_one_level(parts.map_axes(lambda _, part: part[None])).selected(0, 0)
    if parts.k_dim == -2:
        return in_one_level(parts.transposed()).transposed()
    lifted, dim = parts.map_axes(lambda _, part: part).tensors, scheme.packed_dim
    step, offset = steps_and_offsets(lifted, scheme, wide(parts.scale.dtype))
    codes, zero = format.unpack(lifted, dim), None
    if format.table:
        assert format.unit is not None
        codes, step = format.decode(codes, dim, torch.float16).div_(format.unit).to(torch.int8), step * format.unit
    elif offset is not None:
        along_last = zero_points(codes.movedim(dim, -1), step.movedim(dim, -1), offset.movedim(dim, -1), step.dtype)
        codes, step, zero = (x.movedim(-1, dim) for x in along_last)
    value = "int8" if format.table else f"{'u' * format.has_zero}int{format.bits}"
    plain = Scheme(value, scheme.by_sub_blocks().block, scheme.mn)
    planes = plain.format.pack(codes, dim, store)
    return parts.with_tensors(**planes, sub_scale=None, scale=step, zero=zero)._replace(scheme=plain)
