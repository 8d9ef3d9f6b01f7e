"""Readers fetch one K step of one operand from global memory, as a (rows, K) tile with its other parts."""

from typing import NamedTuple

import triton
import triton.language as tl

from . import views
from .views import View


class Source(NamedTuple):
    """The rows of an operand that one block of the output needs."""

    data: View
    high_codes: View
    sub_scale: View
    scale: View
    zero: View
    first_row: tl.tensor
    rows: tl.tensor
    k: tl.tensor


class Fetched(NamedTuple):
    data: tl.tensor
    high_codes: tl.tensor
    sub_scale: tl.tensor
    scale: tl.tensor
    zero: tl.tensor


@triton.jit
def describe(data: tl.tensor, strides: tl.tuple, rows: tl.tensor, sizes: tl.tuple, READER: tl.constexpr) -> tl.tensor:
    """Builds a descriptor on the device, once for the program, where the reader wants one.

    Warp specialization does: with host descriptors, Triton 3.6 to 3.8 crash on Hopper.
    """
    if READER.kind == "device_tma":
        VIEW: tl.constexpr = READER.data
        OUTER: tl.constexpr = (READER.depth if READER.transposed else READER.rows) // VIEW.row.covers
        INNER: tl.constexpr = (READER.rows if READER.transposed else READER.depth) // VIEW.col.covers
        shape, pitch = _in_words(rows, sizes.k, READER), strides[VIEW.row.slot]
        if READER.batched:
            step = strides[VIEW.batch[0].slot]
            return tl.make_tensor_descriptor(
                data, [sizes.batches, shape[0], shape[1]], [step, pitch, 1], [1, OUTER, INNER]
            )
        else:
            return tl.make_tensor_descriptor(data, [shape[0], shape[1]], [pitch, 1], [OUTER, INNER])
    else:
        return data


@triton.jit
def source(
    data: tl.tensor,
    parts: tl.tuple,
    strides: tl.tuple,
    batch: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    READER: tl.constexpr,
) -> Source:
    if READER.kind == "pointers":
        view = views.matrix(data, strides, batch, READER.data)
    else:
        view = views.unaddressed(data, batch)
    return Source(
        view,
        views.matrix(parts[0], strides, batch, READER.high_codes),
        views.matrix(parts[1], strides, batch, READER.sub_scale),
        views.matrix(parts[2], strides, batch, READER.scale),
        views.matrix(parts[3], strides, batch, READER.zero),
        first_row, rows, k,
    )  # fmt: skip


@triton.jit
def begin(source: Source, k: tl.tensor, READER: tl.constexpr) -> tl.tensor:
    """The cursor that the K loop carries: precomputed pointers, or nothing of use."""
    if READER.precompute:
        return _locate(source, k, READER)[0]
    else:
        return tl.full((), 0, tl.int32)


@triton.jit
def advance(source: Source, cursor: tl.tensor, READER: tl.constexpr) -> tl.tensor:
    if READER.precompute:
        if READER.transposed:
            cursor += READER.depth // READER.data.row.covers * source.data.row_stride
        else:
            cursor += READER.depth // READER.data.col.covers * source.data.col_stride
    return cursor


@triton.jit
def fetch(source: Source, cursor: tl.tensor, k: tl.tensor, STAGE: tl.constexpr, READER: tl.constexpr) -> Fetched:
    """Everything past the operand's edges reads as 0."""
    if READER.kind == "pointers":
        pointers, mask = _locate(source, k, READER)
        data = tl.load(cursor if READER.precompute else pointers, mask=mask, other=0.0)
    elif READER.kind == "virtual":
        rows = source.first_row + tl.arange(0, READER.rows)[:, None]
        ks = k + tl.arange(0, READER.depth)[None, :]
        data = READER.function(source.data.base, source.data.batch, rows, ks, (rows < source.rows) & (ks < source.k))
    else:
        data = _load_by_descriptor(source, k, READER)
    if READER.transposed:
        data = tl.trans(data)

    scale = tl.full((), 0, tl.int32)
    high_codes, sub_scale, zero = scale, scale, scale
    if READER.high_codes is not None:
        high_codes = load_part(source, source.high_codes, k, READER, READER.high_codes)
    if READER.sub_scale is not None:
        sub_scale = load_part(source, source.sub_scale, k, READER, READER.sub_scale)
    if STAGE.scaling is not None and STAGE.scaling != "total":
        scale = load_part(source, source.scale, k, READER, READER.scale)
    if READER.zero is not None:
        zero = load_part(source, source.zero, k, READER, READER.zero)
    return Fetched(data, high_codes, sub_scale, scale, zero)


@triton.jit
def prefetch(source: Source, k: tl.tensor, READER: tl.constexpr) -> None:
    """Asks the L2 cache for the first line of each row. Unlike a load, that can't go stale."""
    if READER.kind == "pointers" and not READER.transposed:
        start, end = (source.first_row, k), (source.rows, source.k)
        pointers, mask = views.locate(source.data, start, end, READER.rows, READER.data.col.covers, READER.data)
        lines = tl.where(mask, pointers, source.data.base)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [lines], tl.int32, False, 1)


@triton.jit
def load_part(source: Source, view: View, k: tl.tensor, READER: tl.constexpr, VIEW: tl.constexpr) -> tl.tensor:
    """What the step at `k` has of a part besides the data."""
    return views.load(view, (source.first_row, k), (source.rows, source.k), READER.rows, READER.depth, VIEW)


@triton.jit
def _locate(source: Source, k: tl.tensor, READER: tl.constexpr) -> tl.tuple:
    view, row, rows = source.data, source.first_row, source.rows
    if READER.transposed:
        return views.locate(view, (k, row), (source.k, rows), READER.depth, READER.rows, READER.data)
    else:
        return views.locate(view, (row, k), (rows, source.k), READER.rows, READER.depth, READER.data)


@triton.jit
def _load_by_descriptor(source: Source, k: tl.tensor, READER: tl.constexpr) -> tl.tensor:
    row = source.first_row
    if READER.kind == "device_tma":
        # Hopper's specializer shifts this value for the second consumer wherever it is used, so the epilogue, which
        # shifts its rows by itself, must not share it.
        row = tl.maximum(row, 0)
    outer, inner = _in_words(row, k, READER)
    if READER.batched:
        tile = source.data.base.load([source.data.batch, outer, inner])
        return tl.reshape(tile, tile.shape[1], tile.shape[2])
    else:
        return source.data.base.load([outer, inner])


@triton.jit
def _in_words(row: tl.tensor, k: tl.tensor, READER: tl.constexpr) -> tl.tuple:
    """A logical position as a descriptor counts it."""
    if READER.transposed:
        row, k = k, row
    return row // READER.data.row.covers, k // READER.data.col.covers
