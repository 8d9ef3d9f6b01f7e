"""Split-K: the matmul writes each slice's sums to a buffer, and a second launch adds them and applies the epilogue."""

import math

import torch

from ...call.call import TERMS
from ...integers import cdiv, ceil_power_of_two
from ...problem.problem import ALIGNMENT, Problem
from ..select import hypercube
from ..select.selection import Selection
from .config import BatchConfig, ReduceConfig, Sizes
from .epilogue import epilogue_config
from .launch import AnyRows, Binder, Buffer, Launch, Pointer


def buffers(selection: Selection) -> dict[str, Buffer]:
    problem = selection.problem
    elements = problem.batches * selection.split_k * problem.m * problem.n
    return {} if selection.has_epilogue else {"partials": Buffer(elements, problem.sum_dtype, "split-K partial sums")}


def sizes_of(selection: Selection) -> Sizes:
    problem, splits = selection.problem, selection.split_k
    return Sizes(
        problem.m, problem.n, problem.k, problem.batches, splits, cdiv(cdiv(problem.k, selection.depth), splits)
    )


def bind_partials(problem: Problem, binder: Binder) -> Pointer:
    binder.divides("n", math.gcd(problem.n, ALIGNMENT // problem.sum_dtype.itemsize))
    return Pointer("partials", problem.sum_dtype, ALIGNMENT)


def reduce_launch(problem: Problem, sizes: Sizes, offsets: torch.dtype, dependent: bool) -> Launch:
    binder = Binder(problem.batch, offsets)
    binder.pointers["partials"] = bind_partials(problem, binder)
    cols = min(max(ceil_power_of_two(problem.n), 2), 256)
    batch = BatchConfig(256 // cols, cols, len(problem.batch), dependent=dependent)
    config = ReduceConfig("layered_reduce_split_k", batch, epilogue_config(problem, binder), offsets)
    blocks = hypercube.checked_count(problem.batches * cdiv(problem.m, batch.block_m) * cdiv(problem.n, cols))
    launch = binder.launch("reduce", config, ("partials", *TERMS, "out"), sizes, (blocks, 1, 1), 2)
    return launch._replace(any_rows=AnyRows(cdiv(problem.n, cols)))
