"""Tells values that were quantized once and then changed a little, as by merging an adapter.

Quantizing those again rounds them back to where they were, and so undoes the change.
"""

import torch
from torch import Tensor

from .dtypes import wide
from .encode import grid_of
from .parts import Parts
from .windows import Runs, windows

SAMPLE, RUN = 2**14, 16  # values that are looked at, and that are judged together


def lies_just_off(x: Tensor, parts: Parts) -> bool:
    """Whether x lies far closer to the grid of its quantized parts than chance has it, and yet not on it."""
    if x.is_meta or x.numel() < RUN:
        return False
    window, dtype = next(windows(x.shape, SAMPLE, parts.blocks)), wide(x.dtype)
    grid = grid_of(parts.tensors, parts.scheme, dtype)
    values, runs = x[window].to(dtype), Runs(window, grid.scheme.blocks(x.dim()))
    step, offset = runs.select(grid.step), 0 if grid.offset is None else runs.select(grid.offset)
    zero = None if grid.zero is None else runs.select(grid.zero).to(dtype)
    # Shrunk at random, values have their usual error: they leave any grid, and keep their sizes.
    shrunk = values * (1 - 0.4 * torch.rand(values.shape, generator=torch.Generator().manual_seed(0), device="cpu")).to(
        values
    )
    rounded = parts.scheme.format.round((runs.split(shrunk) + offset) / step, zero, False) * step - offset

    def in_runs(tensor: Tensor) -> Tensor:
        return tensor.flatten()[: tensor.numel() // RUN * RUN].view(-1, RUN).abs()

    sizes, errors = in_runs(values), in_runs(parts.values(dtype, window).to(x.dtype) - values)
    usual, is_used = in_runs(rounded.reshape(values.shape) - shrunk), sizes.any(1)
    is_on = (errors <= 4 * torch.finfo(dtype).eps * sizes).all(1) & is_used
    is_lesser = sizes < sizes.amax(1, keepdim=True)  # a block's largest value lies on the grid by design
    is_near = (errors * is_lesser).norm(dim=1) < 0.5 * (usual * is_lesser).norm(dim=1)
    # Scales that a search once found are not all found again, so a share of the runs decides.
    return bool(is_near.sum() > 1 + 0.2 * is_used.sum()) and bool(is_on.sum() <= 0.02 * is_used.sum())
