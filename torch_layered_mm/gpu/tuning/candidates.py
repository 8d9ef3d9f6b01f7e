"""The strategies that the tuner sets against a plan."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from ...call.algorithms import ALGORITHMS
from ...call.strategy import Strategy
from ...integers import cdiv, ceil_power_of_two
from ...problem.problem import Problem
from ...problem.rows import planning_m
from ..select.blocks import WARP_SPLIT_TOKENS
from ..select.selection import THIN, Selection

# Blocks, warps and stages from Inductor's, vLLM's and Machete's lists.
PUBLISHED = (
    ((64, 128, 128), 8, None), ((128, 128, 64), 4, None), ((256, 128, 64), 8, None),
    ((64, 64, 128), 4, 6), ((64, 128, 128), 4, 4), ((128, 128, 32), 4, 4),
)  # fmt: skip


def other_shapes(problem: Problem, selection: Selection) -> Iterator[Strategy]:
    """Other algorithms and blocks, the likeliest first. Some won't be legal; the planner judges."""
    m = planning_m(problem, Strategy())
    short = min(m, problem.n)

    pipelined = [algorithm for algorithm in ALGORITHMS.values() if algorithm.stages[-1] > 1]
    on_matrices = [algorithm for algorithm in pipelined if algorithm.tile.is_matrix]

    def block(narrow: int, wide: int, depth: int) -> tuple[int, int, int]:
        return (narrow, wide, depth) if m <= problem.n else (wide, narrow, depth)

    if short == 1:
        for rows, run in ((4, 1024), (16, 256), (32, 128), (64, 64)):
            yield from (Strategy(each.name, block=block(1, rows, run)) for each in pipelined if each.tile.is_vector)
    if m <= WARP_SPLIT_TOKENS and problem.rhs.format:
        yield from (Strategy(x_warp_split=warps) for warps in (1, 4, 8, 2))
    if short <= 4 * THIN:
        tokens = min(max(ceil_power_of_two(short), 8), 2 * THIN)
        for rows, warps in ((128, 2), (32, 2), (64, 2), (32, 1), (32, 4), (64, 4), (128, 4)):
            for steps in (128, 256, 64):
                yield Strategy("double_buffering", block=block(tokens, rows, steps), warps=warps, x_swap=m <= problem.n)
    if short > THIN:
        yield from (Strategy(x_scaling=scaling, x_unpack=False) for scaling in ("native", "operand"))
        for size, warps, stages in PUBLISHED:
            for algorithm, swap in itertools.product(on_matrices, (None, True, False)):
                if size[0] <= ceil_power_of_two(m) and not algorithm.reader.is_specialized:
                    yield Strategy(algorithm.name, block=size, warps=warps, stages=stages, x_swap=swap)
        for unpack in (False, True) if problem.lhs.format or problem.rhs.format else (None,):
            yield from (Strategy(algorithm.name, x_unpack=unpack) for algorithm in on_matrices)
            for rows, cols in ((128, 256), (256, 128), (128, 128), (64, 256), (64, 128), (128, 64), (64, 64)):
                for algorithm in on_matrices:
                    if rows <= ceil_power_of_two(m) and not algorithm.reader.is_specialized:
                        yield Strategy(algorithm.name, block=(rows, cols, selection.depth), x_unpack=unpack)


def other_knobs(problem: Problem, selection: Selection) -> Iterator[Strategy]:
    """The same block with one knob turned."""
    best = selection.strategy(None)
    yield replace(best, x_dependent_launch=not selection.dependent_launch)
    yield from (
        replace(best, x_tma_store=True, stages=stages) for stages in (selection.stages, min(selection.stages + 1, 8))
    )
    for split_k in (cdiv(selection.split_k, 2), selection.split_k * 2, cdiv(selection.split_k, 4), 1):
        yield replace(best, split_k=min(split_k, max(cdiv(problem.k, selection.depth), 1), 1024))
    for stages in (2, 3, 4, 5, 6):
        yield replace(best, stages=stages)
    for warps in (max(selection.warps // 2, 1), min(selection.warps * 2, 16)):
        yield replace(best, warps=warps)
    yield replace(best, loading_precompute="never" if selection.precompute else "always")
    yield replace(best, x_scaling="operand" if selection.scaling == "product" else "product")
    yield replace(best, cube_count="flattened" if selection.cube_count == "sm" else "sm")
    if selection.swizzle > 1:
        yield from (replace(best, swizzle=4), replace(best, swizzle=16), replace(best, order="swizzle_col"))
