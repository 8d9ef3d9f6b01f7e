"""Infers what a strategy leaves out: it makes the guessed block legal, and then fills the card with it."""

import math
from dataclasses import replace
from typing import TypeVar

import torch

from ...call.algorithms import Algorithm, Tile
from ...call.strategy import MAX_BLOCK, Strategy
from ...integers import cdiv, ceil_power_of_two
from ..problem.lines import smallest_tile
from ..problem.problem import Problem
from ..target.device import Device
from .blocks import clamp, first_guess
from .dtypes import MAX_INT8_DEPTH, MIN_BYTE_DEPTH, Dtypes, adjust_dtypes
from .options import ManualOptions
from .resources import blocks_per_sm, shared_bytes
from .selection import THIN, Selection
from .split_k import split_count
from .validate import smallest_depth, uneven_operand

T = TypeVar("T")

INVARIANT_M = 64


def planning_m(problem: Problem, forced: Strategy) -> int:
    """The M to plan for. Small sizes fall into seven classes, so that a growing batch compiles few kernels."""
    if forced.batch_invariant:
        return INVARIANT_M
    if problem.m <= 1 or problem.m > 320:
        return max(problem.m, 1)
    return min(max(ceil_power_of_two(problem.m), 8), 256)


def tile_dtypes(problem: Problem, device: Device, tile: Tile, precision: str | None, forced: Strategy) -> Dtypes:
    """Codes can go to the tensor cores if every K step lies in one group and no integer sum can overflow."""
    depth = forced.block[2] if forced.block else MIN_BYTE_DEPTH
    in_one_group = depth >= MIN_BYTE_DEPTH and problem.lhs.group % depth == problem.rhs.group % depth == 0
    dtypes = adjust_dtypes(problem, device, tile, precision, in_one_group and forced.x_scaling != "operand")
    if dtypes.lhs == torch.int8 and problem.k > MAX_INT8_DEPTH:
        return adjust_dtypes(problem, device, tile, precision, allow_codes=False)
    return dtypes


def infer(
    problem: Problem, device: Device, algorithm: Algorithm, precision: str | None, forced: Strategy
) -> tuple[Selection, str]:
    """The selection, with the reason for its block. What is forced is kept as it is, for the layers to judge."""
    m = planning_m(problem, forced)
    dtypes = tile_dtypes(problem, device, algorithm.tile, precision, forced)
    guess = first_guess(m, problem, device, algorithm, dtypes, precision, forced)
    stages = device.capabilities.stages or guess.stages
    selection = Selection(
        problem, device, algorithm, dtypes, precision, guess.block,
        warps=forced.warps or (4 if algorithm.reader.is_specialized else guess.warps),
        stages=forced.stages or min(stages, algorithm.stages[-1]),
        swap=False,
        options=ManualOptions.of(forced),
        precompute=(forced.loading_precompute or _precompute(problem, algorithm, guess.block)) == "always",
        cube_count=forced.cube_count or ("sm" if algorithm.reader.has_descriptors else "flattened"),
    )  # fmt: skip
    selection = replace(selection, swap=_given(forced.x_swap, _should_swap(selection)))
    if not forced.block:
        selection = _legal_block(selection, forced)
    selection = _fit_shared_memory(replace(selection, split_k=forced.split_k or 1), forced)

    is_tall = cdiv(m, selection.block[0]) > 1 and not algorithm.is_baseline
    order = forced.order or ("swizzle_row" if is_tall or forced.swizzle else "row")
    return replace(
        selection,
        split_k=forced.split_k or (1 if forced.batch_invariant else split_count(m, selection)),
        scaling=forced.x_scaling or _scaling(selection),
        order=order,
        swizzle=forced.swizzle or (8 if order.startswith("swizzle") else 1),
    ), guess.reason


def _given(forced: T | None, inferred: T) -> T:
    return inferred if forced is None else forced


def _precompute(problem: Problem, algorithm: Algorithm, block: tuple[int, int, int]) -> str:
    """A thin block has few pointers for each thread, and its loop comes out shorter when it recomputes them."""
    has_pointers = not algorithm.reader.has_descriptors and problem.writer is None
    return "always" if has_pointers and min(block[:2]) > THIN else "never"


def _should_swap(selection: Selection) -> bool:
    rows, cols, _ = selection.block
    if not selection.algorithm.tile.is_matrix:
        return selection.algorithm.tile.is_vector and rows == 1
    lhs, rhs = selection.operands
    if min(rows, cols) <= THIN and rows != cols:
        swap = rows < cols  # a matrix instruction's right side can be 8 wide, its left only 16
    else:
        swap = rhs.as_stored and not lhs.as_stored
    if replace(selection, swap=swap).risks_wgmma_fault and not replace(selection, swap=not swap).risks_wgmma_fault:
        return not swap
    return swap


def _legal_block(selection: Selection, forced: Strategy) -> Selection:
    """Grows an inferred block to whole lines, and shrinks what then can't stay."""
    problem, tile = selection.problem, selection.algorithm.tile
    (lhs_rows, lhs_depth), (rhs_rows, rhs_depth) = (smallest_tile(problem, name) for name in ("lhs", "rhs"))
    least = [lhs_rows, rhs_rows, max(lhs_depth, rhs_depth, smallest_depth(selection))]
    block = [max(size, smallest) for size, smallest in zip(selection.block, least, strict=True)]
    if tile.is_matrix:
        block[2] = clamp(block[2], problem.k, least[2])

    def resized() -> Selection:
        return replace(selection, block=(block[0], block[1], block[2]))

    def shrink(*axes: int) -> bool:
        axis = max(axes, key=lambda axis: block[axis] // least[axis])
        can_shrink = block[axis] > least[axis]
        block[axis] //= 2 if can_shrink else 1
        return can_shrink

    # Codes on the tensor cores are scaled after each step, which must therefore stay inside a group.
    deepest = math.gcd(MAX_BLOCK, problem.lhs.group, problem.rhs.group) if selection.dtypes.on_codes else MAX_BLOCK
    while selection.options.is_strict and uneven_operand(resized()) and block[2] < deepest:
        block[2] *= 2
    while tile.products_per_thread and math.prod(block) > tile.products_per_thread * selection.threads:
        if selection.options.is_strict or not shrink(0, 1):
            break
    while (
        block[0] * block[1] > 128 * selection.threads and not selection.algorithm.reader.is_specialized and shrink(0, 1)
    ):
        pass
    while resized().risks_wgmma_fault and not forced.multi_row and shrink(int(selection.swap)):
        pass
    if resized().risks_wgmma_fault and not forced.warps and not forced.multi_row:
        return replace(resized(), warps=2)
    return resized()


def _fit_shared_memory(selection: Selection, forced: Strategy) -> Selection:
    """Gives up stages, then K depth, then width. An inferred block leaves room for its neighbours."""
    problem = selection.problem
    limit = selection.device.shared_bytes // (1 if forced.block else blocks_per_sm(selection))
    least_depth = max(smallest_depth(selection), *(smallest_tile(problem, name)[1] for name in ("lhs", "rhs")))
    while shared_bytes(selection) > limit:
        rows, cols, depth = selection.block
        can_drop_stage = not forced.stages and selection.stages > max(selection.algorithm.stages[0], 2)
        can_halve = not forced.block and not selection.options.is_strict and depth > least_depth
        if can_drop_stage and (selection.stages > 3 or not can_halve):
            selection = replace(selection, stages=selection.stages - 1)
        elif can_halve:
            selection = replace(selection, block=(rows, cols, depth // 2))
        elif not forced.block and cols > 64:
            selection = replace(selection, block=(rows, cols // 2, depth))
        else:
            break
    return selection


def _scaling(selection: Selection) -> str:
    """Scaling each step's product is exact and cheap, but needs a second accumulator."""
    is_inexact = any(operand.side.format and operand.side.format.is_inexact for operand in selection.operands)
    outputs_per_thread = selection.block[0] * selection.block[1] // selection.threads
    is_roomy = outputs_per_thread <= 32 and not selection.is_async
    return "product" if selection.dtypes.on_codes or is_inexact or is_roomy else "operand"
