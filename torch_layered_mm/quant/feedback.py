"""Rounding with error feedback: each column of a weight moves to cancel the errors of those before it.

That is GPTQ (Frantar et al., 2022) in the form of LDLQ (Chee et al., 2023), which needs no inverse. Groups go by
falling energy, and so do the columns of each. So a group's scales are searched for its values once they have moved,
and K is stored in its own order.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .encode import Grid, choose_scales, encode_under, grid_of
from .parts import Parts
from .recipe import Recipe
from .windows import slab_size, spans

_RUN = 32  # columns that take the earlier errors in one product


class Factor(NamedTuple):
    """Of a Hessian H, such that an error e costs e H eᵀ. Rounding errors r then cost only the sum of `costs` r²."""

    order: Tensor
    groups: list[tuple[int, slice]]  # each by its number, with its part of the order
    mix: Tensor  # lower triangular with a unit diagonal: what a column takes of each earlier one's error
    costs: Tensor

    def solve(self, rows: Tensor) -> Tensor:
        """rows H⁻¹"""
        options = {"left": False, "unitriangular": True}
        halfway = torch.linalg.solve_triangular(self.mix, rows[:, self.order], upper=False, **options)
        solved = torch.linalg.solve_triangular(self.mix.T, halfway / self.costs, upper=True, **options)
        return solved[:, self.order.argsort()]


def factor_of(hessian: Tensor, group: int) -> Factor:
    """H is positive definite. `group` is a scale's extent along K."""
    energies = hessian.diagonal().cpu().split(group or len(hessian))
    numbers = sorted(range(len(energies)), key=lambda number: -energies[number].mean())
    orders = [energies[number].argsort(descending=True, stable=True) + number * group for number in numbers]
    order, groups, start = torch.cat(orders).to(hessian.device), [], 0
    for number in numbers:
        groups.append((number, slice(start, start := start + len(energies[number]))))
    backward = order.flip(0)
    mix = torch.linalg.cholesky(hessian[backward[:, None], backward], upper=True).flip(0, 1).contiguous()
    roots = mix.diagonal().clone()
    return Factor(order, groups, mix.div_(roots[:, None]), roots.square())


def encode_with_feedback(x: Tensor, recipe: Recipe, factor: Factor, dtype: torch.dtype) -> Parts:
    """x is (N, K) in the factor's dtype, and is overwritten. The result stands for values of `dtype`."""
    rows = recipe.scheme.block[0] or len(x)
    step = max(16 * slab_size(x.device) // x.shape[1], rows)
    slabs = [_move(x[span], recipe, factor, dtype) for span in spans(len(x), step, rows)]
    return encode_under(x, recipe, _joined(slabs, 0))


def _move(x: Tensor, recipe: Recipe, factor: Factor, dtype: torch.dtype) -> dict[str, Tensor]:
    """Puts the values on a grid, and returns its factors."""
    columns, mix, limit = x.T[factor.order].contiguous(), factor.mix, torch.finfo(dtype).max
    errors, found = torch.empty_like(columns), {}
    round = recipe.scheme.format.rounder(x, recipe.symmetric_range)
    for number, group in factor.groups:
        owed = mix[group, : group.start] @ errors[: group.start]
        # The values that would leave the rest of the group nothing to correct.
        shift = torch.linalg.solve_triangular(mix[group, group], owed, upper=False, unitriangular=True)
        moved = shift.add_(columns[group]).T.clamp(-limit, limit).to(dtype, memory_format=torch.contiguous_format)
        costs, places = factor.costs[group] / factor.costs[group].max(), factor.order[group] - factor.order[group].min()
        if recipe.scheme.format.sub:  # a sub-scale's run is made of neighbours
            moved, costs = moved[:, places.argsort()], costs[places.argsort()]
        found[number] = choose_scales(moved, recipe, costs)
        steps, zeros, offsets = _for_each_column(grid_of(found[number], recipe.scheme, x.dtype), places, len(x))
        shifted = columns[group] if offsets is None else columns[group] + offsets  # which changes no error
        divisors, targets = torch.where(steps == 0, 1, steps), owed.add_(shifted)
        for start in range(0, len(places), _RUN):
            own = slice(start, start + _RUN)
            run, earlier = (
                slice(group.start + start, min(group.start + own.stop, group.stop)),
                slice(group.start, group.start + start),
            )
            made = errors[run].zero_().T
            targets[own].addmm_(mix[run, earlier], errors[earlier])
            each = zip(
                targets[own],
                mix[run, run],
                shifted[own],
                errors[run],
                steps[own],
                divisors[own],
                zeros[own],
                strict=True,
            )
            for target, shares, column, error, step, divisor, zero in each:
                torch.addcmul(column, round(target.addmv_(made, shares).div_(divisor), zero), step, value=-1, out=error)
    x[:, factor.order] = columns.sub_(errors).T
    return _joined([found[number] for number in sorted(found)], 1)


def _for_each_column(grid: Grid, places: Tensor, rows: int) -> tuple[Tensor, Any, Tensor | None]:
    """A group's steps, zeros and offsets as (columns, rows), for the columns at these places in it."""
    height, width = grid.scheme.block

    def spread(part: Tensor) -> Tensor:
        part = part.T.to(grid.step.dtype).repeat_interleave(height or rows, 1)[:, :rows]
        return part[places // width] if len(part) > 1 else part.expand(len(places), -1)

    zeros = [None] * len(places) if grid.zero is None else spread(grid.zero)
    return spread(grid.step), zeros, None if grid.offset is None else spread(grid.offset)


def _joined(pieces: list[dict[str, Tensor]], dim: int) -> dict[str, Tensor]:
    """They have one global scale."""
    return {name: torch.cat([x[name] for x in pieces], dim) if part.dim() else part for name, part in pieces[0].items()}
