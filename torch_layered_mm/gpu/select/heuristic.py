"""Infers what a strategy leaves out: it makes the guessed block legal, and then fills the card with it."""

import math
from dataclasses import replace
from typing import TypeVar

import torch

from ...call.algorithms import Algorithm, Tile
from ...call.strategy import MAX_BLOCK, Strategy
from ...integers import cdiv
from ...problem.lines import smallest_tile
from ...problem.problem import Problem
from ...problem.rows import class_of, planning_m
from ..target import compiler_faults
from ..target.device import KIB, Device
from .blocks import clamp, first_guess
from .dtypes import MAX_INT8_DEPTH, MIN_BYTE_DEPTH, SCALED, Dtypes, adjust_dtypes, is_microscaled
from .options import ManualOptions
from .resources import BYTES_IN_FLIGHT, block_count_of, blocks_per_sm, shared_bytes, step_bytes
from .selection import THIN, Selection
from .split_k import split_count
from .validate import smallest_depth, uneven_operand

T = TypeVar("T")


def tile_dtypes(problem: Problem, device: Device, tile: Tile, precision: str | None, forced: Strategy) -> Dtypes:
    """Codes can go to the tensor cores if every K step lies in one group and no integer sum can overflow."""
    if tile.is_matrix and problem.sum_dtype == torch.float32 and is_microscaled(problem):
        is_default = device.capabilities.prefers_scaled_dot and not compiler_faults.SCALED_DOT.applies(device)
        is_large = min(planning_m(problem, forced), problem.n) > THIN and not forced.block
        if forced.x_scaling == "native" or (forced.x_scaling is None and is_default and is_large):
            return SCALED
    depth = max(forced.block[2] // (forced.x_warp_split or 1), 1) if forced.block else MIN_BYTE_DEPTH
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
        warp_split=forced.x_warp_split or guess.warp_split,
        dependent_launch=bool(forced.x_dependent_launch),
        tma_store=bool(forced.x_tma_store),
    )  # fmt: skip
    selection = replace(selection, swap=_given(forced.x_swap, _should_swap(selection)))
    if selection.feeds_wgmma_from_registers and not forced.cube_count and not algorithm.reader.is_specialized:
        selection = replace(selection, cube_count="flattened")  # its transposed write can then reuse the stages' memory
    if not forced.block:
        selection = _legal_block(selection, forced)
    selection = replace(selection, split_k=forced.split_k or 1, scaling=forced.x_scaling or _scaling(selection))
    selection = _fit_shared_memory(selection, forced)
    if not (forced.split_k or forced.batch_invariant or forced.x_tma_store or problem.grouping):
        selection = replace(selection, split_k=split_count(m, selection))
    if not (forced.stages or forced.batch_invariant or device.capabilities.stages):
        selection = _spend_idle_memory(m, selection)
    if selection.split_k > 1 and not forced.split_k and m < class_of(problem.m):  # it shares the kernel of that M
        selection = replace(selection, split_k=max(split_count(class_of(problem.m), selection), 2))

    # One row of large blocks is walked alike in either order, and so shares the kernel of several.
    is_tall = (cdiv(m, selection.block[0]) > 1 or m >= 128) and not algorithm.is_baseline
    order = forced.order or ("swizzle_row" if is_tall or forced.swizzle else "row")
    swizzle = forced.swizzle or (8 if order.startswith("swizzle") else 1)
    return replace(selection, order=order, swizzle=swizzle), guess.reason


def _given(forced: T | None, inferred: T) -> T:
    return inferred if forced is None else forced


def _precompute(problem: Problem, algorithm: Algorithm, block: tuple[int, int, int]) -> str:
    """The loop of a thin block, or of dense experts, comes out shorter when it recomputes its pointers."""
    has_pointers = not algorithm.reader.has_descriptors and problem.writer is None
    has_dense_experts = problem.grouping is not None and problem.rhs.format is None
    return "always" if has_pointers and min(block[:2]) > THIN and not has_dense_experts else "never"


def _should_swap(selection: Selection) -> bool:
    rows, cols, _ = selection.block
    if not selection.algorithm.tile.is_matrix:
        return selection.algorithm.tile.is_vector and rows == 1
    lhs, rhs = selection.operands
    if min(rows, cols) <= THIN and rows != cols:
        swap = rows < cols  # a matrix instruction's right side can be 8 wide, its left only 16
    elif compiler_faults.overlaps_decoding(selection.device):
        swap = lhs.as_stored and not rhs.as_stored  # only the left operand can stay in registers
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
    if forced.x_scaling == "product":  # a shorter step, rather than another tile that has one
        span = math.gcd(block[2] // selection.warp_split, problem.lhs.group, problem.rhs.group)
        block[2] = max(span * selection.warp_split, least[2])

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


def _spend_idle_memory(m: int, selection: Selection) -> Selection:
    """More stages: all that fit for a block that is alone on its multiprocessor, and enough to hide latency if thin."""
    if not selection.on_tensor_cores or selection.algorithm.reader.is_specialized:
        return selection
    device, is_thin = selection.device, min(selection.block[:2]) <= THIN
    blocks = block_count_of(m, selection) * selection.split_k / device.multiprocessors
    if blocks > 1 and not is_thin:
        return selection
    neighbours = min(math.ceil(blocks), blocks_per_sm(selection))
    most = min(selection.algorithm.stages[-1], cdiv(selection.problem.k, selection.depth * selection.split_k) + is_thin)
    if is_thin:
        weight = max(selection.operands, key=lambda operand: operand.rows)
        most = min(most, 1 + math.ceil(BYTES_IN_FLIGHT / (min(blocks, neighbours) * step_bytes(selection, weight))))
    while selection.stages < most:
        deeper = replace(selection, stages=selection.stages + 1)
        if (shared_bytes(deeper) + KIB) * neighbours > device.shared_bytes + KIB:
            break
        selection = deeper
    return selection


def _scaling(selection: Selection) -> str:
    """Scaling each step's product is exact and cheap, but needs a second accumulator."""
    is_inexact = any(operand.side.format and operand.side.format.is_inexact for operand in selection.operands)
    outputs_per_thread = selection.block[0] * selection.block[1] * selection.warp_split // selection.threads
    is_roomy = outputs_per_thread <= 32 and not selection.is_async
    return "product" if selection.dtypes.on_codes or is_inexact or is_roomy else "operand"
