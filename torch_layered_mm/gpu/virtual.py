"""A product whose operands and output are the caller's own Triton functions."""

import math
from typing import Any, NamedTuple

import torch

from ..call.call import Call
from ..call.checks import check
from ..call.strategy import Strategy
from ..errors import InvalidInputError, LineSizeError
from ..problem.problem import ALIGNMENT, Axis, Layout, OperandLayout, Problem, Virtual
from ..quant.dtypes import FLOAT8S

MAX_LINE_SIZE = 64


class VirtualInput(NamedTuple):
    """An operand that a Triton function produces, one (rows, K) tile at a time.

    Args:
        read: `read(args, batch, rows, ks, mask)` gives the tile, with 0 outside `mask`. `rows` is a column of indices
            along M or N, and `ks` a row of indices along K.
        args: tensors, numbers and `tl.constexpr`s for it.
        dtype: of its tiles.
        line_size: how many values along K it reads together.
    """

    read: Any
    args: tuple[Any, ...]
    dtype: torch.dtype
    line_size: int = 1


class VirtualOutput(NamedTuple):
    """A Triton function that stores the result, one tile at a time.

    Args:
        write: `write(args, batch, rows, cols, mask, values)`, with the values in the sum's dtype.
        args: tensors, numbers and `tl.constexpr`s for it.
        line_size: how many values along N it writes together.
    """

    write: Any
    args: tuple[Any, ...]
    line_size: int = 1


def virtual_problem(
    parts: tuple[Any, ...], sizes: tuple[int, ...], activation: str | None, strategy: Strategy
) -> Problem:
    (lhs, rhs, out), (batches, m, n, k) = parts, sizes
    for name, part in (("lhs", lhs), ("rhs", rhs)):
        if not isinstance(part.dtype, torch.dtype) or part.dtype in FLOAT8S:
            raise InvalidInputError(
                f"{name}.dtype is {part.dtype!r}; expected a float of 16 bits or more, or an integer"
            )
    shapes = torch.empty(m, k, dtype=lhs.dtype, device="meta"), torch.empty(k, n, dtype=rhs.dtype, device="meta")
    checked = check(Call.of(*shapes, activation=activation, strategy=str(strategy)))
    for name, size, axis, extent in (
        ("lhs", lhs.line_size, "K", k),
        ("rhs", rhs.line_size, "K", k),
        ("out", out.line_size, "the output's N", checked.out_shape[-1]),
    ):
        if type(size) is not int or size < 1 or math.gcd(extent, MAX_LINE_SIZE) % size:
            raise LineSizeError(
                f"{name}.line_size is {size!r}; expected a power of two up to {MAX_LINE_SIZE} that divides {axis} = "
                f"{extent}, such as {math.gcd(extent, ALIGNMENT)}"
            )

    batch = (batches,) if batches != 1 else ()
    axes = (Axis(1, 0),) * (len(batch) + 2)  # the functions find their own addresses
    return Problem(
        batch, m, n, k,
        lhs=OperandLayout(Layout(lhs.dtype, axes), virtual=Virtual(lhs.read, lhs.line_size)),
        rhs=OperandLayout(Layout(rhs.dtype, axes), virtual=Virtual(rhs.read, rhs.line_size)),
        out=Layout(checked.epilogue_dtype, axes),
        sum_dtype=checked.sum_dtype,
        epilogue_dtype=checked.epilogue_dtype,
        activation=activation,
        writer=Virtual(out.write, out.line_size),
    )  # fmt: skip
