"""Reads one parameter from its place in a GGUF file. It stays packed unless its values have to be computed."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ....checkpoints.gguf.blocks import KINDS, from_gguf
from ....checkpoints.gguf.files import GgufFiles
from ....quant.joining import joinable
from ....tensor.subclass import QuantizedTensor, parts_of, wrap
from ...experts import joined
from .layouts import Order
from .places import Piece, Place


def read_place(files: GgufFiles, place: Place, config: Any, dtype: torch.dtype) -> Tensor:
    layout = place.layout
    if not place.pieces:
        return torch.full(place.shape, place.fill, dtype=dtype)
    if layout.otherwise:
        return layout.otherwise.assemble(*(_values(files, piece) for piece in place.pieces)).to(dtype)
    rows = _order(layout.rows, config, place.shape[layout.axis])
    weight = _joined_rows(files, place, rows, torch.float32 if layout.values else dtype)
    if (factor := _factor(files, place, rows)) is not None:
        weight = _times(weight, factor)
    if layout.values:
        weight = layout.values(_dense(weight).float())
    columns = _order(layout.columns, config, place.shape[-1])
    if not isinstance(weight, QuantizedTensor):
        weight = weight if columns is None else weight.index_select(-1, columns)
        return (weight.mT if layout.is_transposed else weight).contiguous().to(dtype)
    parts = parts_of(weight) if columns is None else parts_of(weight).with_tensors(order=columns.argsort().int())
    return wrap(parts.transposed() if layout.is_transposed else parts, dtype)


def packed_bytes(files: GgufFiles, place: Place, config: Any, dtype: torch.dtype) -> int | None:
    """Of what `read_place` gives, or None if that is dense."""
    kinds, layout = _kinds(files, place), place.layout
    if not kinds or not KINDS.keys() >= {*kinds} or layout.values or layout.otherwise:
        return None
    with torch.device("cpu"):  # transformers builds the model with meta as the default
        if (size := bytes_a_value(kinds, dtype)) is None:
            return None
        factor = _factor(files, place, None)
        has_order = _order(layout.columns, config, place.shape[-1]) is not None
    extra = (0 if factor is None else factor.nbytes) + has_order * place.shape[-1] * torch.int32.itemsize
    return math.ceil(size * math.prod(place.shape)) + extra


@functools.cache
def bytes_a_value(kinds: tuple[str, ...], dtype: torch.dtype) -> float | None:
    """Rows of different types are widened to one scheme, if there is one."""
    values = math.lcm(*(KINDS[kind].values for kind in kinds))
    rows = (torch.zeros(1, values // KINDS[kind].values * KINDS[kind].size, dtype=torch.uint8) for kind in kinds)
    alike = joinable([parts_of(from_gguf(row, kind, dtype=dtype)) for row, kind in zip(rows, kinds, strict=True)])
    return None if alike is None else wrap(alike[0], dtype).nbytes / values


def _kinds(files: GgufFiles, place: Place) -> tuple[str, ...]:
    return tuple(files.entries[piece.name].dtype for piece in place.pieces)


def _order(order: Order | None, config: Any, size: int) -> Tensor | None:
    """None if nothing moves."""
    index = None if order is None else order(config, size)
    return None if index is None or torch.equal(index, torch.arange(size)) else index


def _joined_rows(files: GgufFiles, place: Place, rows: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Rows of one type are moved as bytes, before they are converted."""
    kinds, axis, names = _kinds(files, place), place.layout.axis, [piece.name for piece in place.pieces]
    if len({*kinds}) == 1:
        data = torch.cat([_data(files, x) for x in place.pieces], axis) if kinds[1:] else _data(files, place.pieces[0])
        return _converted(data if rows is None else data.index_select(axis, rows), kinds[0], dtype)
    pieces = [_converted(_data(files, x), kind, dtype) for x, kind in zip(place.pieces, kinds, strict=True)]
    if len(place.shape) < 3:  # biases
        whole = torch.cat([_dense(piece) for piece in pieces], axis)
    else:
        whole = joined(f"{files.where(names)}: {' with '.join(names)}", pieces)
    if rows is None or not isinstance(whole, QuantizedTensor):
        return whole if rows is None else whole.index_select(axis, rows)
    return wrap(parts_of(whole).gathered(axis, rows).in_fast_layout(), dtype)


def _data(files: GgufFiles, piece: Piece) -> Tensor:
    """Floats, or the bytes of each row. A part is copied, so that the rest is freed."""
    data = files.read(piece.name).view(*piece.shape[:-1], -1)
    return data if piece.cut == slice(None) else data[piece.cut].clone()


def _converted(data: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    return from_gguf(data, kind, dtype=dtype) if kind in KINDS else data


def _dense(x: Tensor) -> Tensor:
    return x.dequantize() if isinstance(x, QuantizedTensor) else x


def _floats(files: GgufFiles, name: str) -> Tensor:
    return _dense(_converted(files.read(name), files.entries[name].dtype, torch.float32)).float()


def _values(files: GgufFiles, piece: Piece) -> Tensor:
    values = _floats(files, piece.name).view(piece.shape)
    return values if piece.scale is None else values * _scale(files, piece)


def _scale(files: GgufFiles, piece: Piece) -> Tensor:
    """One number, or one for each expert."""
    scale = torch.ones(()) if piece.scale is None else _floats(files, piece.scale)
    return scale.view(()) if scale.numel() == 1 else scale.view(-1, 1, 1)


def _factor(files: GgufFiles, place: Place, rows: Tensor | None) -> Tensor | None:
    """What the `.scale` tensors multiply the parameter by. Gate and up may differ, so that each row needs its own."""
    if not any(piece.scale for piece in place.pieces):
        return None
    scales = torch.broadcast_tensors(*(_scale(files, piece) for piece in place.pieces))
    if all(torch.equal(scales[0], scale) for scale in scales):
        return scales[0].contiguous()
    factor = torch.cat([x.view(-1, 1, 1).expand(-1, place.shape[1] // len(scales), 1) for x in scales], 1)
    return factor if rows is None else factor.index_select(1, rows)


def _times(weight: Tensor, factor: Tensor) -> Tensor:
    if not isinstance(weight, QuantizedTensor):
        return weight.float() * factor
    parts = parts_of(weight)
    factor = factor if parts.global_scale is None else factor * parts.global_scale
    return wrap(parts.with_tensors(global_scale=factor), weight.dtype)
