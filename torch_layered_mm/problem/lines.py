"""Line sizes: the widest legal access along each tensor's contiguous axis."""

import math
from typing import NamedTuple

from ..integers import cdiv
from .problem import ALIGNMENT, Layout, Problem


class Line(NamedTuple):
    axis: int | None  # -1 or -2; None where neither is contiguous
    size: int  # in stored elements


class LineSizes(NamedTuple):
    lhs: int
    rhs: int
    out: int


def line(layout: Layout, shape: tuple[int, ...]) -> Line:
    """A line must divide the address, every other stride and the extent, so that no access straddles an edge."""
    for axis in (-1, -2):
        block, stride = layout.axes[axis]
        if stride == 1:
            others = (other.stride for index, other in enumerate(layout.axes, -len(shape)) if index != axis)
            widest = max(1, min(ALIGNMENT, layout.alignment) // layout.dtype.itemsize)
            return Line(axis, math.gcd(widest, cdiv(shape[axis], block), *others))
    return Line(None, 1)


def problem_line(problem: Problem, name: str) -> Line:
    virtual = problem.writer if name == "out" else problem.side(name).virtual if name in ("lhs", "rhs") else None
    return Line(-1, virtual.line_size) if virtual else line(problem.layouts()[name], problem.shape(name))


def line_sizes(problem: Problem) -> LineSizes:
    """In stored elements. Loads use these."""
    return LineSizes(*(problem_line(problem, name).size for name in LineSizes._fields))


def view_line_sizes(problem: Problem) -> LineSizes:
    """In values: a packed operand's line holds `num_quants` times as many. Selection and setup use these."""
    lhs, rhs, out = line_sizes(problem)
    return LineSizes(lhs * problem.lhs.num_quants, rhs * problem.rhs.num_quants, out)


def smallest_tile(problem: Problem, name: str) -> tuple[int, int]:
    """The (rows, K) that one view line of a packed operand covers. A block must hold whole lines."""
    side, tile = problem.side(name), [1, 1]
    if side.num_quants > 1 or side.virtual:
        axis, size = problem_line(problem, name)
        tile[side.packed_axis] *= side.num_quants
        tile[axis or -1] *= size
        tile[side.packed_axis] = max(tile[side.packed_axis], side.per_unit)
    return tile[0], tile[1]
