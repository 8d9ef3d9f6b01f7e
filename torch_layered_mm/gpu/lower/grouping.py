"""What a grouped product adds to a matmul's launch: its ids, and the two launches that sort many of them."""

import torch

from ...integers import cdiv, ceil_power_of_two
from ...problem.problem import ALIGNMENT, Problem
from ..select.hypercube import UNSORTED_IDS
from ..select.selection import Selection
from .config import BatchConfig, Sizes, SortConfig
from .launch import AnyRows, Binder, Buffer, Launch, Pointer

SORTED_AT_ONCE = 512
MAX_SORTERS = 128  # each reads the counts of all


def bins(problem: Problem) -> int:
    """One for each expert, one for ids out of range and one for the padding; or 0 where nothing is sorted."""
    return max(ceil_power_of_two(problem.batches + 2), 32) if problem.gathers_rows and problem.m > UNSORTED_IDS else 0


def buffers(problem: Problem) -> dict[str, Buffer]:
    if not bins(problem):
        return {}
    return {
        "counts": Buffer(_sorters(problem) * bins(problem), torch.int32, "the counts of the ids"),
        "starts": Buffer(2 * bins(problem), torch.int32, "each expert's first row and first block"),
        "order": Buffer(problem.m, torch.int32, "the rows in the order of their experts"),
    }


def bind(problem: Problem, binder: Binder, names: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
    """The entry, and its arguments in place of the matmul's `names`."""
    assert problem.grouping is not None
    pointers = _pointers(problem, problem.grouping.ids)
    if not problem.gathers_rows:
        binder.pointers["ids"] = pointers["ids"]
        return "outer_sums", ("ids", "lhs", "rhs", "out")
    binder.pointers |= {name: pointers[name] for name in (("starts", "order") if bins(problem) else ("ids",))}
    return "gather_matmul", ("ids", "starts", "order", *names)


def launches(selection: Selection, matmul: Launch) -> tuple[Launch, ...]:
    problem, (rows, cols, _) = selection.problem, selection.block
    if not problem.gathers_rows:
        return (matmul,)
    any_rows = AnyRows(cdiv(problem.n, cols), most=matmul.grid[0])
    if not bins(problem):
        return (matmul._replace(any_rows=any_rows._replace(rows=1)),)
    return (
        _sort_launch("count_ids", ("ids", "counts"), problem, 0),
        _sort_launch("place_ids", ("ids", "counts", "starts", "order"), problem, rows),
        matmul._replace(any_rows=any_rows._replace(spare=problem.batches + 1)),
    )


def _sorters(problem: Problem) -> int:
    return min(cdiv(problem.m, SORTED_AT_ONCE), MAX_SORTERS)


def _pointers(problem: Problem, ids: torch.dtype) -> dict[str, Pointer]:
    own = {name: Pointer(name, torch.int32, ALIGNMENT) for name in buffers(problem)}
    return own | {"ids": Pointer("ids", ids, ids.itemsize)}


def _sort_launch(entry: str, names: tuple[str, ...], problem: Problem, rows: int) -> Launch:
    assert problem.grouping is not None
    binder = Binder((), torch.int32)
    binder.pointers = _pointers(problem, problem.grouping.ids)
    config = SortConfig(f"layered_{entry}", BatchConfig(SORTED_AT_ONCE, 1, 0, bins=bins(problem)), rows)
    launch = binder.launch(entry, config, names, Sizes(problem.m, 0, 0, problem.batches), (_sorters(problem), 1, 1), 4)
    return launch._replace(any_rows=AnyRows(1, most=MAX_SORTERS))
