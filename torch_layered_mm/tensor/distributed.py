"""What DTensor, FSDP2 and DDP ask of a `QuantizedTensor`. It travels packed, its scales and zeros with its codes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .. import torch_private
from ..integers import cdiv
from ..op.late import after_import
from ..quant.dtypes import FLOATS
from ..quant.parts import Parts, refusal
from ..quant.scales import SCALE_KINDS
from . import operations  # noqa: F401  (it registers the view that is extended here)
from .subclass import OPERATORS, QuantizedTensor, handles, parts_of, wrap
from .transport import fill, from_bytes, padded, paste, room_for_rows, to_bytes, zeros

aten, c10d = torch.ops.aten, torch.ops.c10d

# Uneven shards are padded to one size.


@handles(OPERATORS, aten.new_zeros.default)
def _new_zeros(x: QuantizedTensor, shape: Sequence[int], dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    if len(shape) != x.dim() or dtype not in (None, *FLOATS):
        return torch.zeros(shape, dtype=dtype or x.dtype, device=device or x.device)
    return wrap(room_for_rows(parts_of(x), shape), x.dtype).to(device, dtype)


@handles(OPERATORS, aten.new_empty.default)
def _new_empty(x: QuantizedTensor, shape: Sequence[int], dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    """A plain tensor. FSDP takes one for the shard of a rank that has no rows."""
    return torch.empty(shape, dtype=dtype or x.dtype, device=device or x.device)


@handles(OPERATORS, aten.constant_pad_nd.default)
def _pad(x: QuantizedTensor, pad: Sequence[int], value: float = 0) -> Tensor:
    parts = parts_of(x)
    added = [0] * (parts.rank - len(pad) // 2) + list(pad[::-2])
    if value != 0 or any(pad[::2]) or min(added) < 0:
        raise refusal("it can only be padded with zeros, at the ends of its axes")
    shares_scale = any(n and (not b or size % b) for n, size, b in zip(added, x.shape, parts.blocks, strict=True))
    if any(added) and not _blank_is_zero(parts, shares_scale):
        raise refusal(f"padding shape {tuple(x.shape)} by {tuple(added)} would not add zeros to {parts.scheme}")
    return wrap(padded(parts, [size + n for size, n in zip(x.shape, added, strict=True)]), x.dtype)


def _blank_is_zero(parts: Parts, shares_scale: bool) -> bool:
    """Whether zero bits decode to 0, beside a scale of the tensor's or a blank one."""
    format, kind = parts.scheme.format, SCALE_KINDS[parts.scale.dtype]
    return format.zero_bits_are_zero or (not shares_scale and (format.has_zero or not kind.is_power_of_two))


def _sendable(x: QuantizedTensor) -> Parts:
    """Whether a part is broadcast can differ between a padded shard and its neighbours, so none travels that way."""
    return padded(parts_of(x), x.shape)


# DTensor's collectives. Each is finished before it returns, since the bytes have to be put back into parts.


@handles(OPERATORS, c10d.broadcast_.default)
def _broadcast(tensors: list[Any], *args: Any) -> tuple[list[Any], Any]:
    (x,) = tensors
    if not isinstance(x, QuantizedTensor):
        (_, work) = c10d.broadcast_.default([x], *args)
        return tensors, _finished(work)
    parts = parts_of(x)
    data = to_bytes(parts)
    work = _finished(c10d.broadcast_.default([data], *args)[1])
    fill(parts, from_bytes(data, parts))
    return tensors, work


@handles(OPERATORS, c10d.scatter_.default)
def _scatter(outputs: list[Any], inputs: list[list[Any]], *args: Any) -> tuple[list[Any], Any]:
    (x,) = outputs
    like = _sendable(x)
    data = to_bytes(like)
    pieces = [[to_bytes(_sendable(piece)) for piece in pieces] for pieces in inputs]
    work = _finished(c10d.scatter_.default([data], pieces, *args)[1])
    received = from_bytes(data, like).map(torch.clone).in_fast_layout()
    vars(x).update(received.tensors, _view=None)
    return outputs, work


def _finished(work: Any) -> Any:
    if (handle := dist.Work.unbox(work)) is not None:
        handle.wait()
    return work


def _gathered(x: QuantizedTensor, ranks: int, group: Any) -> list[Tensor]:
    like = _sendable(x)
    data = torch_private.wait_tensor(torch_private.all_gather(to_bytes(like), ranks, group))
    return [wrap(from_bytes(run, like), x.dtype) for run in data.view(ranks, -1)]


@handles(OPERATORS, torch_private.all_gather)
def _all_gather(x: QuantizedTensor, ranks: int, group: Any) -> Tensor:
    return torch.cat(_gathered(x, ranks, group))


@handles(OPERATORS, torch_private.all_to_all)
def _all_to_all(x: QuantizedTensor, gather_dim: int, shard_dim: int, group: Any) -> Tensor:
    members = torch_private.resolve_group(group) if isinstance(group, str) else group
    whole = torch.cat(_gathered(x, members.size(), group), gather_dim)
    return whole.chunk(members.size(), shard_dim)[members.rank()].clone()


def _never_pending() -> None:
    handles(OPERATORS, torch_private.wait_tensor, torch_private.wrap_pending)(lambda x: x)


after_import(torch_private.COLLECTIVES, _never_pending)

# FSDP2 finds these two methods on a parameter's shard.


def fsdp_pre_all_gather(
    self: QuantizedTensor, mesh: Any, shape: torch.Size, strides: Any, module: Any, policy: Any
) -> tuple[tuple[Tensor, ...], Any]:
    if self.shape[1:] != shape[1:]:
        raise refusal(f"FSDP gave it a shard of {tuple(self.shape)} from {tuple(shape)}, and only Shard(0) is gathered")
    shard_shape = (cdiv(shape[0], mesh.size()), *shape[1:])
    shard = padded(parts_of(self), shard_shape)
    data = to_bytes(shard)
    metadata = shard.map(lambda part: part.to("meta")), shape, mesh.size()
    if shape[0] % mesh.size() == 0:
        return (data,), metadata
    # From uneven shards FSDP takes only tensors of the padded shard's own shape.
    return F.pad(data, (0, -len(data) % math.prod(shard_shape))).view(-1, *shard_shape).unbind(), metadata


def fsdp_post_all_gather(
    self: QuantizedTensor, outputs: Sequence[Tensor], metadata: Any, dtype: torch.dtype, *, out: Tensor | None = None
) -> tuple[Tensor, list[Tensor]] | None:
    like, shape, ranks = metadata
    runs = [output.view(ranks, -1) for output in outputs]
    if shape[0] % ranks == 0:
        shards = [from_bytes(run, like) for run in runs[0]]
    else:
        shards = [from_bytes(torch.cat(pieces), like) for pieces in zip(*runs, strict=True)]
    whole = zeros(shards[0], shape, broadcast=False) if out is None else parts_of(torch_private.local_tensor(out))
    for shard, start in zip(shards, range(0, shape[0], like.shape[0]), strict=False):
        rows = min(like.shape[0], shape[0] - start)
        paste(whole, shard.narrowed(0, 0, rows), (start, *(0,) * (len(shape) - 1)))
    # FSDP frees the tensors in the list after use, and gives them memory again before it passes `out`.
    return (wrap(whole, dtype), list(whole.tensors.values())) if out is None else None


QuantizedTensor.fsdp_pre_all_gather = fsdp_pre_all_gather  # type: ignore[attr-defined]
QuantizedTensor.fsdp_post_all_gather = fsdp_post_all_gather  # type: ignore[attr-defined]


@handles(OPERATORS, aten.as_strided.default)
def _as_strided(x: QuantizedTensor, shape: Sequence[int], strides: Sequence[int], offset: int | None = None) -> Tensor:
    if (tuple(shape), tuple(strides), offset or 0) != (x.shape, x.stride(), 0):
        raise refusal("its values have no strides to change")
    return OPERATORS[aten.alias.default](x)


# DDP flattens all parameters, joins them, broadcasts the result and copies its pieces back. FSDP2 flattens a shard too.


class _Flattened(Tensor):
    """Stands for tensors, some of them quantized, laid end to end. It only holds them until they are taken apart."""

    pieces: list[Tensor]

    @staticmethod
    def __new__(cls: Any, pieces: list[Tensor]) -> "_Flattened":
        size = sum(piece.numel() for piece in pieces)
        self = torch_private.make_wrapper_subclass(cls, (size,), dtype=pieces[0].dtype, device=pieces[0].device)
        self.pieces = pieces
        return self  # type: ignore[return-value]

    def __init__(self, pieces: list[Tensor]) -> None:
        pass

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Flattened({self.pieces})"

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operator is aten.cat.default:
            return cls([piece for x in args[0] for piece in (x.pieces if isinstance(x, cls) else [x])])
        if operator is c10d.broadcast_.default:
            return args[0], [_broadcast([piece], *args[1:])[1] for piece in args[0][0].pieces][-1]
        if operator is aten.slice.Tensor:
            x, _, start, end = args
            for piece in x.pieces:
                if (start, end) == (0, piece.numel()):
                    return cls([piece])
                start, end = start - piece.numel(), end - piece.numel()
        if operator is aten.view.default and len(args[0].pieces) == 1:
            return args[0].pieces[0].view(args[1])
        raise refusal(f"{operator} would have to unpack a flattened one")


_view = OPERATORS[aten.view.default]


@handles(OPERATORS, aten.view.default)
def _view_or_flatten(x: QuantizedTensor, shape: Sequence[int]) -> Tensor:
    if list(shape) == [-1] and x.dim() > 1 and dist.is_initialized():
        return _Flattened([x])
    return _view(x, shape)
