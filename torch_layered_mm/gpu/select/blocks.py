"""A first guess at the block, for each kind of work, from bytes, arithmetic and waves. Nothing here was timed."""

import math
from typing import NamedTuple

import torch

from ...call.activations import is_exact
from ...call.algorithms import Algorithm
from ...call.strategy import Strategy
from ...integers import cdiv, ceil_power_of_two
from ...problem.lines import problem_line, smallest_tile
from ...problem.problem import Problem
from ...quant.dtypes import FLOAT8S, HALVES
from ..target.compiler_faults import overlaps_decoding
from ..target.device import KIB, Device
from .dtypes import MIN_BYTE_DEPTH, Dtypes, decodes_fused, stored_as
from .options import ManualOptions
from .selection import THIN
from .split_k import general_split

# In multiply-adds of a tensor core: bringing one value to it (three times that with unpacking), and writing one
# partial sum and reading it back.
LOAD_COST = 32
PARTIAL_COST = 768

WARP_SPLIT_TOKENS, WARP_SPLIT_ROWS = 4, 32  # each block reads the tokens again, so they must be few


class Guess(NamedTuple):
    block: tuple[int, int, int]
    warps: int
    stages: int
    reason: str
    warp_split: int = 1


def first_guess(
    m: int,
    problem: Problem,
    device: Device,
    algorithm: Algorithm,
    dtypes: Dtypes,
    precision: str | None,
    forced: Strategy,
) -> Guess:
    if forced.block:
        return Guess(forced.block, _warps_for(forced.block, algorithm), 3, "the block is forced")
    if rows := ManualOptions.of(forced).tile_rows(m, warps := forced.warps or 4):
        depth = _group_depth(problem, dtypes, 64 if dtypes.lhs.itemsize <= 2 else 16)
        block = (16 * rows * warps, clamp(64, problem.n, 16), depth)
        return Guess(block, warps, 3, f"{rows} rows of tiles for each warp")
    if algorithm.tile.is_vector:
        return _vecmat(m, problem)
    if not algorithm.tile.is_matrix:
        return _unit(m, problem, algorithm)
    if dtypes.is_scaled:
        return Guess((128, 128, 128), 8, 3, "block-scaled instructions take whole tiles of scales")
    if (warps := forced.x_warp_split or _warp_split(m, problem, device, algorithm, dtypes, forced)) > 1:
        block = (8, _warp_split_rows(problem, device, dtypes), warps * _group_depth(problem, dtypes, 128))
        return Guess(block, warps, 4, "bound by memory: K is split among a block's warps, so one launch does it", warps)
    if min(m, problem.n) <= THIN and not algorithm.reader.is_specialized:
        return _thin(m, problem, device, dtypes)
    batches = 1 if forced.batch_invariant else problem.busy_batches
    return _general(m, batches, problem, device, algorithm, dtypes, precision)


def clamp(size: int, extent: int, least: int = 1) -> int:
    return max(least, min(size, ceil_power_of_two(extent)))


def _oriented(m: int, n: int, short: int, long: int, depth: int) -> tuple[int, int, int]:
    return (short, long, depth) if m <= n else (long, short, depth)


def _warps_for(block: tuple[int, int, int], algorithm: Algorithm) -> int:
    outputs = block[0] * block[1]
    if not algorithm.tile.is_matrix:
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
    lhs_is_vector = lhs_can and (m <= problem.n or not rhs_can or problem.sums_per_output > 1)
    name, extent = ("rhs", problem.n) if lhs_is_vector else ("lhs", m)
    along_k = problem_line(problem, name).axis != -2
    elements = 2048 if problem.sum_dtype.itemsize == 8 else 4096  # 32 registers of sums for each thread
    depth = clamp(512 if along_k else 64, problem.k)
    rows = clamp(min(elements // depth, 256), extent)
    block = (1, rows, depth) if lhs_is_vector else (rows, 1, depth)
    return Guess(block, 4, 3, "a vector needs no tensor cores: long runs of the matrix's contiguous axis per step")


def _unit(m: int, problem: Problem, algorithm: Algorithm) -> Guess:
    depth = clamp(8, problem.k)
    if algorithm.is_baseline:
        return Guess((8, 16, depth), 4, 1, "one output for each thread")
    side = 32 if problem.sum_dtype.itemsize == 8 or depth > 4 else 64
    block = (clamp(side, m), clamp(side, problem.n), depth)
    return Guess(block, 4, 2, "no tensor cores: a small block keeps every product in registers")


def _warp_split(
    m: int, problem: Problem, device: Device, algorithm: Algorithm, dtypes: Dtypes, forced: Strategy
) -> int:
    """Among how many warps to split K, where the weight's rows alone give about a block to each multiprocessor."""
    is_decode = m <= WARP_SPLIT_TOKENS and problem.rhs.format is not None and problem.rhs.packed_axis == -1
    is_free = not (
        forced.warps or forced.x_swap is False or (forced.split_k or 1) > 1 or algorithm.reader.has_descriptors
    )
    blocks = problem.busy_batches * cdiv(problem.n, WARP_SPLIT_ROWS) / device.multiprocessors
    if not (is_decode and is_free and device.capabilities.has_batched_dot and dtypes.lhs.itemsize <= 2):
        return 1
    if blocks < 0.7 and not problem.grouping:  # K is better split among blocks
        return 1
    wide_blocks = 2 if problem.rhs.bits <= 4 and device.shared_bytes > 128 * KIB else 1  # that fit, with 8 warps each
    return 1 if problem.k < 512 else 8 if blocks <= wide_blocks and problem.k >= 2048 else 4


def _warp_split_rows(problem: Problem, device: Device, dtypes: Dtypes) -> int:
    """The costliest decoder spreads a step's addresses over twice the rows, if that still fills the card twice."""
    weight, blocks = problem.rhs, problem.busy_batches * cdiv(problem.n, 2 * WARP_SPLIT_ROWS)
    is_costly = (
        weight.bits == 5
        and decodes_fused(weight, "operand")
        and (dtypes.lhs != torch.float16 or "sub_scale" in weight.others)
    )
    has_room = blocks >= 2 * device.multiprocessors and device.shared_bytes > 200 * KIB and not problem.grouping
    return WARP_SPLIT_ROWS * (2 if is_costly and has_room else 1)


def _thin(m: int, problem: Problem, device: Device, dtypes: Dtypes) -> Guess:
    weight = problem.rhs if m <= problem.n else problem.lhs
    if dtypes.lhs.itemsize > 2:
        depth, warps = 32, 4
    else:
        narrowest = min(weight.format.planes.values()) if weight.format else weight.bits
        depth, warps = _group_depth(problem, dtypes, {16: 64, 1: 256}.get(narrowest, 128)), 2  # in whole sectors
    tokens = clamp(THIN, min(m, problem.n), device.capabilities.narrowest_dot)
    rows = 64
    is_cramped = device.capabilities.has_async_loads and device.shared_bytes < 128 * KIB
    if is_cramped and tokens == 16 and weight.bits <= 4 and warps == 2:
        rows, warps = 128, 4  # or the tokens would take the shared memory that the weights in flight need
        rows *= 2 if weight.bits == 2 and "sub_scale" in weight.others else 1
    block = _oriented(m, problem.n, tokens, clamp(rows, max(m, problem.n), 16), depth)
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
    is_light = problem.out.dtype.itemsize == 2 and is_exact(problem.activation) and not problem.residual
    if (
        algorithm.reader.has_descriptors
        and device.capabilities.has_async_dot
        and as_stored
        and has_one_total
        and (is_light or not algorithm.reader.is_specialized)
    ):
        shapes.insert(0, (128, 256))
    if device.capabilities.has_async_register_dot and dtypes.lhs in FLOAT8S and not algorithm.reader.is_specialized:
        shapes = [(64, 128)]  # as in vLLM's and SGLang's tables: two such blocks share a multiprocessor
    overlaps = (
        overlaps_decoding(device) and dtypes.lhs in HALVES and stored_as(problem.lhs, dtypes.lhs) and not as_stored
    )
    if overlaps:  # 128 rows of the weight, as in Machete
        shapes = [(64 if m <= 64 else 128, 128), *[(256, 128)] * (m > 512 and algorithm.reader.has_descriptors)]
    if algorithm.reader.is_specialized:
        shapes = [shape for shape in shapes if shape[0] == 128] or [(128, 64)]  # two consumers of 64 rows each

    sides = (problem.lhs, problem.rhs)

    def cost(shape: tuple[int, int]) -> float:
        """Waves of blocks, times a block's arithmetic and loads. Where blocks are few, K is split among the idle."""
        blocks = max(batches, 1) * cdiv(m, shape[0]) * cdiv(problem.n, shape[1])
        splits = 1 if problem.grouping else general_split(m, problem, blocks, device.multiprocessors)
        partials = 0 if splits == 1 else PARTIAL_COST * shape[0] * shape[1]
        loads = sum(LOAD_COST * rows * (3 if side.format else 1) for rows, side in zip(shape, sides, strict=True))
        work = (shape[0] * shape[1] + loads) * problem.k / splits + partials
        return cdiv(blocks * splits, device.multiprocessors) * work

    block = (*min(shapes, key=cost), depth)
    is_short = block[0] == 64 and m <= 512 and not problem.grouping  # gathered rows would each need more pointers
    if device.capabilities.has_async_dot and dtypes.lhs in HALVES and is_short and depth == 64:
        block = (*block[:2], _group_depth(problem, dtypes, 128))  # as in Inductor's and GemLite's tables
    stages = 3 if 256 in block[:2] or not device.capabilities.has_async_dot else 4
    return Guess(
        block,
        8 if overlaps else _warps_for(block, algorithm),
        stages,
        "bound by arithmetic: the block with the cheapest waves",
    )
