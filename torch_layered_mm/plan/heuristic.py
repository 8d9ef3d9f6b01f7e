"""Infers what a strategy leaves out, from bytes, arithmetic, occupancy and waves. Nothing here was timed."""

import math
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch

from .algorithms import Algorithm
from .device import KIB, Device
from .dtypes import HALVES, MAX_INT8_DEPTH, MIN_BYTE_DEPTH, Dtypes, adjust_dtypes, stored_as
from .lines import problem_line, smallest_tile
from .problem import Problem
from .selection import THIN, Selection, cdiv, ceil_power_of_two
from .strategy import MAX_BLOCK, Strategy
from .validate import smallest_depth, uneven_operand

T = TypeVar("T")

INVARIANT_M = 64
# In multiply-adds of a tensor core: bringing one value to it (three times that with unpacking), and writing one
# partial sum and reading it back.
LOAD_COST = 32
PARTIAL_COST = 768


class Guess(NamedTuple):
    block: tuple[int, int, int]
    warps: int
    stages: int
    reason: str


def planning_m(problem: Problem, forced: Strategy) -> int:
    """The M to plan for. Small sizes fall into seven classes, so that a growing batch compiles few kernels."""
    if forced.batch_invariant:
        return INVARIANT_M
    if problem.m <= 1 or problem.m > 320:
        return max(problem.m, 1)
    return min(max(ceil_power_of_two(problem.m), 8), 256)


def tile_dtypes(problem: Problem, device: Device, tile: str, precision: str | None, forced: Strategy) -> Dtypes:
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
    batches = 1 if forced.batch_invariant else problem.batches
    dtypes = tile_dtypes(problem, device, algorithm.tile, precision, forced)
    if forced.block:
        guess = Guess(forced.block, _warps_for(forced.block, algorithm), 3, "the block is forced")
    elif forced.multi_row:
        guess = _multi_row(m, problem, dtypes, forced)
    elif algorithm.tile == "vecmat":
        guess = _vecmat(m, problem)
    elif algorithm.tile == "unit":
        guess = _unit(m, problem, algorithm)
    elif min(m, problem.n) <= THIN and not algorithm.specialized:
        guess = _thin(m, problem, device, dtypes)
    else:
        guess = _general(m, batches, problem, device, algorithm, dtypes, precision)

    stages = 2 if device.backend == "hip" else guess.stages
    selection = Selection(
        problem, device, algorithm, dtypes, precision, guess.block,
        warps=forced.warps or (4 if algorithm.specialized else guess.warps),
        stages=forced.stages or min(stages, algorithm.stages[-1]),
        swap=False,
        prefetch=forced.partition_buffering == "double",
        precompute=(forced.loading_precompute or _precompute(problem, algorithm, guess.block)) == "always",
        strict=forced.reader_mode == "strict",
        cube_count=forced.cube_count or ("flattened" if algorithm.reader == "pointers" else "sm"),
        partition=forced.partition or 1,
    )  # fmt: skip
    selection = replace(selection, swap=_given(forced.x_swap, _should_swap(selection)))
    if not forced.block:
        selection = _legal_block(selection, forced)
    selection = _fit_shared_memory(replace(selection, split_k=forced.split_k or 1), forced)

    is_tall = cdiv(m, selection.block[0]) > 1 and algorithm.name != "naive"
    order = forced.order or ("swizzle_row" if is_tall or forced.swizzle else "row")
    return replace(
        selection,
        split_k=forced.split_k or (1 if forced.batch_invariant else _split_k(m, selection)),
        scaling=forced.x_scaling or _scaling(selection),
        order=order,
        swizzle=forced.swizzle or (8 if order.startswith("swizzle") else 1),
    ), guess.reason


def _given(forced: T | None, inferred: T) -> T:
    return inferred if forced is None else forced


def _precompute(problem: Problem, algorithm: Algorithm, block: tuple[int, int, int]) -> str:
    """A thin block has few pointers for each thread, and its loop comes out shorter when it recomputes them."""
    return "always" if algorithm.reader == "pointers" and problem.writer is None and min(block[:2]) > THIN else "never"


def _clamp(size: int, extent: int, least: int = 1) -> int:
    return max(least, min(size, ceil_power_of_two(extent)))


def _oriented(m: int, n: int, short: int, long: int, depth: int) -> tuple[int, int, int]:
    return (short, long, depth) if m <= n else (long, short, depth)


def _warps_for(block: tuple[int, int, int], algorithm: Algorithm) -> int:
    outputs = block[0] * block[1]
    if algorithm.tile != "dot":
        return 8 if outputs * block[2] > 32768 else 4
    return 8 if outputs >= 128 * 128 else 4 if outputs >= 64 * 64 else 2


def _group_depth(problem: Problem, dtypes: Dtypes, depth: int) -> int:
    """Shortens the K step to one group where scaling the values themselves would be slow or would round twice."""
    for side in (problem.lhs, problem.rhs):
        if side.scale and side.format and (inside := math.gcd(depth, side.group)) >= MIN_BYTE_DEPTH:
            is_wide = side.scale.dtype.itemsize > 1 and side.scale.dtype != dtypes.lhs
            if dtypes.on_codes or side.format.is_inexact or (is_wide and inside >= 64):
                depth = inside
    return depth


def _vecmat(m: int, problem: Problem) -> Guess:
    # A vector can't be packed along its free axis, and swiglu needs two columns.
    lhs_can, rhs_can = (smallest_tile(problem, name)[0] == 1 for name in ("lhs", "rhs"))
    lhs_is_vector = lhs_can and (m <= problem.n or not rhs_can or problem.activation == "swiglu")
    name, extent = ("rhs", problem.n) if lhs_is_vector else ("lhs", m)
    along_k = problem_line(problem, name).axis != -2
    elements = 2048 if problem.sum_dtype.itemsize == 8 else 4096  # 32 registers of sums for each thread
    depth = _clamp(512 if along_k else 64, problem.k)
    rows = _clamp(min(elements // depth, 256), extent)
    block = (1, rows, depth) if lhs_is_vector else (rows, 1, depth)
    return Guess(block, 4, 3, "a vector needs no tensor cores: long runs of the matrix's contiguous axis per step")


def _unit(m: int, problem: Problem, algorithm: Algorithm) -> Guess:
    depth = _clamp(8, problem.k)
    if algorithm.name == "naive":
        return Guess((8, 16, depth), 4, 1, "one output for each thread")
    side = 32 if problem.sum_dtype.itemsize == 8 or depth > 4 else 64
    block = (_clamp(side, m), _clamp(side, problem.n), depth)
    return Guess(block, 4, 2, "no tensor cores: a small block keeps every product in registers")


def _thin(m: int, problem: Problem, device: Device, dtypes: Dtypes) -> Guess:
    weight = problem.rhs if m <= problem.n else problem.lhs
    if dtypes.lhs.itemsize > 2:
        depth, warps = 32, 4
    else:
        depth, warps = _group_depth(problem, dtypes, 64 if weight.bits == 16 else 128), 2
    tokens = _clamp(THIN, min(m, problem.n), 8 if device.sm else 16)
    rows = 64
    if device.sm and device.shared_bytes < 128 * KIB and tokens == 16 and weight.bits <= 4 and warps == 2:
        rows, warps = 128, 4  # or the tokens would take the shared memory that the weights in flight need
    block = _oriented(m, problem.n, tokens, _clamp(rows, max(m, problem.n), 16), depth)
    return Guess(block, warps, 4, "bound by memory: many small blocks, the long operand on the left, K split to fill")


def _general(
    m: int, batches: int, problem: Problem, device: Device, algorithm: Algorithm, dtypes: Dtypes, precision: str | None
) -> Guess:
    as_stored = stored_as(problem.lhs, dtypes.lhs) and stored_as(problem.rhs, dtypes.rhs)
    depth = _group_depth(problem, dtypes, 128 // dtypes.lhs.itemsize)
    shapes = [(128, 128), (64, 128), (128, 64), (64, 64)]
    if dtypes.lhs == torch.float64 or (dtypes.lhs == torch.float32 and precision != "tf32"):
        depth, shapes = 16, [(64, 64)] if dtypes.lhs == torch.float64 or not as_stored else shapes
    # fp8 and scaled products keep a second accumulator, which leaves no room for the widest block.
    has_one_total = dtypes.lhs in (*HALVES, torch.int8) and not (problem.lhs.group or problem.rhs.group)
    # Specialized warps have fewer registers, and write a block in one piece.
    is_light = problem.out.dtype.itemsize == 2 and problem.activation in (None, "relu") and not problem.residual
    if (
        algorithm.reader != "pointers"
        and device.has_async_dot
        and as_stored
        and has_one_total
        and (is_light or not algorithm.specialized)
    ):
        shapes.insert(0, (128, 256))
    if algorithm.specialized:
        shapes = [shape for shape in shapes if shape[0] == 128] or [(128, 64)]  # two consumers of 64 rows each

    sides = (problem.lhs, problem.rhs)

    def cost(shape: tuple[int, int]) -> float:
        """Waves of blocks, times a block's arithmetic and loads. Where blocks are few, K is split among the idle."""
        blocks = max(batches, 1) * cdiv(m, shape[0]) * cdiv(problem.n, shape[1])
        splits = _general_split(m, problem, blocks, device.multiprocessors)
        partials = 0 if splits == 1 else PARTIAL_COST * shape[0] * shape[1]
        loads = sum(LOAD_COST * rows * (3 if side.format else 1) for rows, side in zip(shape, sides, strict=True))
        work = (shape[0] * shape[1] + loads) * problem.k / splits + partials
        return cdiv(blocks * splits, device.multiprocessors) * work

    block = (*min(shapes, key=cost), depth)
    stages = 3 if block[1] == 256 or not device.has_async_dot else 4
    return Guess(block, _warps_for(block, algorithm), stages, "bound by arithmetic: the block with the cheapest waves")


def _multi_row(m: int, problem: Problem, dtypes: Dtypes, forced: Strategy) -> Guess:
    """Each warp takes one or more rows of 16-row tiles. `adaptive<n>` takes two if M then still has n blocks."""
    warps, setting = forced.warps or 4, forced.multi_row or ""
    rows = 1
    if setting.startswith("always"):
        rows = int(setting.removeprefix("always"))
    elif setting.startswith("adaptive") and m >= int(setting.removeprefix("adaptive")) * 32 * warps:
        rows = 2
    depth = _group_depth(problem, dtypes, 64 if dtypes.lhs.itemsize <= 2 else 16)
    return Guess((16 * rows * warps, _clamp(64, problem.n, 16), depth), warps, 3, f"{rows} rows of tiles for each warp")


def _should_swap(selection: Selection) -> bool:
    rows, cols, _ = selection.block
    if selection.algorithm.tile != "dot":
        return selection.algorithm.tile == "vecmat" and rows == 1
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
    if tile == "dot":
        block[2] = _clamp(block[2], problem.k, least[2])

    def resized() -> Selection:
        return replace(selection, block=(block[0], block[1], block[2]))

    def shrink(*axes: int) -> bool:
        axis = max(axes, key=lambda axis: block[axis] // least[axis])
        can_shrink = block[axis] > least[axis]
        block[axis] //= 2 if can_shrink else 1
        return can_shrink

    while selection.strict and uneven_operand(resized()) and block[2] < MAX_BLOCK:
        block[2] *= 2
    products_per_thread = {"unit": 128, "vecmat": 64}.get(tile)
    while products_per_thread and math.prod(block) > products_per_thread * selection.threads:
        if selection.strict or not shrink(0, 1):
            break
    while block[0] * block[1] > 128 * selection.threads and not selection.algorithm.specialized and shrink(0, 1):
        pass
    while resized().risks_wgmma_fault and not forced.multi_row and shrink(int(selection.swap)):
        pass
    if resized().risks_wgmma_fault and not forced.warps and not forced.multi_row:
        return replace(resized(), warps=2)
    return resized()


def _fit_shared_memory(selection: Selection, forced: Strategy) -> Selection:
    """Gives up stages, then K depth, then width. An inferred block leaves room for its neighbours."""
    problem = selection.problem
    limit = selection.device.shared_bytes // (1 if forced.block else selection.neighbours)
    least_depth = max(smallest_depth(selection), *(smallest_tile(problem, name)[1] for name in ("lhs", "rhs")))
    while selection.shared_bytes > limit:
        rows, cols, depth = selection.block
        can_drop_stage = not forced.stages and selection.stages > max(selection.algorithm.stages[0], 2)
        can_halve = not forced.block and not selection.strict and depth > least_depth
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


def _split_k(m: int, selection: Selection) -> int:
    problem, device = selection.problem, selection.device
    blocks = max(problem.batches * cdiv(m, selection.block[0]) * cdiv(problem.n, selection.block[1]), 1)
    steps = cdiv(problem.k, selection.depth)
    if selection.algorithm.name == "naive" or selection.algorithm.specialized or steps < 4:
        return 1
    slots = selection.neighbours * device.multiprocessors
    if min(selection.block[:2]) > THIN:
        return _general_split(m, problem, blocks, slots)
    return cdiv(steps, max(steps // min(cdiv(slots, blocks), 128), 2))


def _general_split(m: int, problem: Problem, blocks: int, slots: int) -> int:
    """As many slices as fit in one wave, while the partial sums stay small beside the operands."""
    return max(1, min(slots // max(blocks, 1), problem.k // (8 * max(min(m, problem.n), 64))))
