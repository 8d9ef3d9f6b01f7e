"""Views hide strides, broadcasting, blocks and bounds: the layers ask for a tile by its logical position."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..lower import config

UNIT = tl.constexpr(config.UNIT)


class View(NamedTuple):
    """One matrix of a batched tensor."""

    base: tl.tensor  # a pointer, a descriptor or a virtual function's arguments
    row_stride: tl.tensor
    col_stride: tl.tensor
    batch: tl.tensor


@triton.constexpr_function
def gcd(first: int, second: int) -> int:
    return math.gcd(first, second)


@triton.jit
def stride(strides: tl.tuple, AXIS: tl.constexpr, OFFSETS: tl.constexpr) -> tl.tensor:
    if AXIS.slot == UNIT:
        return tl.full((), 1, OFFSETS)
    else:
        return tl.cast(strides[AXIS.slot], OFFSETS)


@triton.jit
def unaddressed(base: tl.tensor, batch: tl.tensor) -> View:
    """For what finds its own addresses, and for a tensor that is absent: Triton 3.6 can't return None in a tuple."""
    unused = tl.full((), 0, tl.int32)
    if base is None:
        return View(unused, unused, unused, batch)
    else:
        return View(base, unused, unused, batch)


@triton.jit
def matrix(base: tl.tensor, strides: tl.tuple, batch: tl.tensor, VIEW: tl.constexpr) -> View:
    """The matrix at a flat batch index."""
    if VIEW is None:
        return unaddressed(None, batch)
    else:
        rest = batch
        for axis in tl.static_range(len(VIEW.batch) - 1, -1, -1):
            position = rest
            if axis > 0:
                position = rest % strides[axis]
                rest = rest // strides[axis]
            if VIEW.batch[axis].covers != 0:
                base += position // VIEW.batch[axis].covers * stride(strides, VIEW.batch[axis], VIEW.offsets)
        return View(base, stride(strides, VIEW.row, VIEW.offsets), stride(strides, VIEW.col, VIEW.offsets), batch)


@triton.jit
def entries(
    start: tl.tensor, end: tl.tensor, SIZE: tl.constexpr, AXIS: tl.constexpr, PACKED: tl.constexpr, COPIES: tl.constexpr
) -> tl.tuple:
    """The stored entries under positions [start, start + SIZE) of one axis, and which of them exist.

    `start` is a multiple of SIZE, so every run of gcd(COVERS, SIZE) positions lies in one block and gets one entry:

        positions  |0      32     64     96     |128    160    192    224    |    SIZE = 128
        entries     0      0      0      1       1      1      2      2           COVERS = 96

    Along a gathered axis, `start` is all the positions, and each gets an entry.
    """
    COVERS: tl.constexpr = AXIS.covers
    if COVERS == 0:
        index = tl.zeros((1,), tl.int32)
        return index, index == 0
    elif AXIS.gathered:
        return start // COVERS, start < end
    else:
        RUN: tl.constexpr = gcd(COVERS, SIZE)
        runs = tl.arange(0, SIZE // RUN * COPIES)
        if COPIES > 1:  # Triton doesn't see that a single run's quotients are all 0, and keeps registers for them
            runs = tl.zeros_like(runs) if SIZE == RUN else runs // COPIES
        index = start // COVERS + runs if RUN == COVERS else (start + runs * RUN) // COVERS
        if AXIS.whole_tiles:
            return index, tl.full(index.shape, True, tl.int1)
        elif PACKED or COVERS == 1:
            return index, index < end // COVERS  # exact, so the compiler knows that a line is all in or all out
        else:
            return index, index < end // COVERS + (end % COVERS != 0)


@triton.jit
def locate(
    view: View, start: tl.tuple, end: tl.tuple, ROWS: tl.constexpr, COLS: tl.constexpr, VIEW: tl.constexpr
) -> tl.tuple:
    """The pointers and the mask of the entries under the ROWS x COLS tile at `start`."""
    rows, row_exists = entries(start[0], end[0], ROWS, VIEW.row, VIEW.packed, 1)
    cols, col_exists = entries(start[1], end[1], COLS, VIEW.col, VIEW.packed, VIEW.copies)
    pointers = view.base + rows[:, None] * view.row_stride + cols[None, :] * view.col_stride
    return pointers, row_exists[:, None] & col_exists[None, :]


@triton.jit
def load(
    view: View, start: tl.tuple, end: tl.tuple, ROWS: tl.constexpr, COLS: tl.constexpr, VIEW: tl.constexpr
) -> tl.tensor:
    """The entries under a tile, with 0 for those that don't exist. `spread` gives each position its own."""
    pointers, mask = locate(view, start, end, ROWS, COLS, VIEW)
    tile = tl.load(pointers, mask=mask, other=0)
    # Triton copies asynchronously only what gives each thread four bytes or more, so the copies are dropped here.
    for halving in tl.static_range(2):
        if VIEW.copies > 1 << halving:
            tile = tl.split(tl.reshape(tile, tile.shape[0], tile.shape[1] // 2, 2))[0]
    return tile


@triton.jit
def store(view: View, start: tl.tuple, end: tl.tuple, tile: tl.tensor, VIEW: tl.constexpr) -> None:
    pointers, mask = locate(view, start, end, tile.shape[0], tile.shape[1], VIEW)
    tl.store(pointers, tile.to(view.base.dtype.element_ty), mask=mask)


@triton.jit
def spread(tile: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tensor:
    """Repeats each entry over its run of positions."""
    if tile.shape[0] != 1 and tile.shape[0] != ROWS:
        tile = tl.trans(_repeat_columns(tl.trans(tile), ROWS))
    return tl.broadcast_to(_repeat_columns(tile, COLS), ROWS, COLS)


@triton.jit
def _repeat_columns(tile: tl.tensor, COLS: tl.constexpr) -> tl.tensor:
    if tile.shape[1] == 1 or tile.shape[1] == COLS:
        return tl.broadcast_to(tile, tile.shape[0], COLS)
    else:
        runs = tl.broadcast_to(tile[:, :, None], tile.shape[0], tile.shape[1], COLS // tile.shape[1])
        return tl.reshape(runs, tile.shape[0], COLS)
