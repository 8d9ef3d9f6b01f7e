"""What the producers' conversions share. Each goes from a layer's tensors to a `QuantizedTensor` of (N, K).

Codes and block scales keep their exact values. They are only rearranged, once, into the layout that the kernels like.
"""

from typing import Any

import torch
from torch import Tensor

from ..errors import InvalidInputError
from ..integers import block_count
from ..quant.dtypes import E8M0, FLOAT8S, FLOATS, INDICES
from ..quant.formats import FORMATS
from ..quant.packing import as_bytes, pack, unpack
from ..quant.scheme import Scheme
from ..tensor.subclass import QuantizedTensor, from_tensors, parts_of, wrap


def from_scaled(
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero_point: Tensor | None = None,
    weight_g_idx: Tensor | None = None,
    *,
    block: tuple[int, int],
    floating: bool,
    dtype: torch.dtype,
) -> QuantizedTensor:
    """One int8 or fp8 code a byte: compressed-tensors' int- and float-quantized, and block FP8."""
    shape = expect("weight", weight, FLOAT8S if floating else (torch.int8,), (None, None))
    scale = block_part("weight_scale", weight_scale, FLOATS + E8M0, shape, block)
    codes, order = weight.view(torch.uint8), order_of("weight_g_idx", weight_g_idx, shape[1], block[1])
    if floating:
        value = "e4m3" if weight.dtype == torch.float8_e4m3fn else "e5m2"
        codes = codes if order is None else codes[:, order]
        return build(Scheme(value, block), dtype, codes=codes, scale=scale, order=order)
    if weight_zero_point is None:
        return from_fields(codes, 8, scale, None, block, order, dtype)
    zero = block_part("weight_zero_point", weight_zero_point, (torch.int8,), shape, block).view(torch.uint8)
    return from_fields(codes + 128, 8, scale, zero + 128, block, order, dtype)


def from_nvfp4(
    codes: Tensor, scale: Tensor, global_scale: Tensor, *, divides: bool, dtype: torch.dtype
) -> QuantizedTensor:
    """ModelOpt's global scale multiplies, and that of compressed-tensors `divides`."""
    n, pairs = expect("the packed weight", codes, (torch.uint8,), (None, None))
    expect("weight_scale", scale, (torch.float8_e4m3fn,), (n, block_count(2 * pairs, 16)))
    name = "weight_global_scale" if divides else "weight_scale_2"
    factor = block_part(name, global_scale, FLOATS, (1, 1), (0, 0)).float()
    return build("nvfp4", dtype, codes=codes, scale=scale, global_scale=factor.reciprocal() if divides else factor)


def build(scheme: Scheme | str, dtype: torch.dtype, dim: int = -1, **tensors: Tensor | None) -> QuantizedTensor:
    return wrap(parts_of(from_tensors(tensors, scheme, dim, dtype)).in_fast_layout(), dtype)


def from_fields(
    codes: Tensor,
    bits: int,
    scale: Tensor,
    zero: Tensor | None,
    block: tuple[int, int],
    order: Tensor | None,
    dtype: torch.dtype,
) -> QuantizedTensor:
    """Packs integers, one a byte, into the narrowest format that holds them and fills whole bytes."""
    fitting = (x.bits for x in FORMATS.values() if x.is_integer and not codes.shape[1] % x.per_unit(torch.uint8))
    width = min(width for width in fitting if width >= bits)
    scheme = Scheme(f"int{width}" if zero is None else f"uint{width}", block)
    planes = scheme.format.pack(codes if order is None else codes.index_select(1, order))
    return build(scheme, dtype, -1, **planes, scale=scale, zero=zero, order=order)


def bit_fields(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields of each row, read as one stream of bits, in which a field may straddle two words."""
    if 8 % bits == 0:
        return unpack(words, bits)[:, :count]
    stream = as_bytes(words)
    stream = torch.nn.functional.pad(stream, (0, -stream.shape[1] % bits)).unflatten(1, (-1, bits))  # 8 fields each
    fields = []
    for first, shift in (divmod(index * bits, 8) for index in range(8)):
        field = stream[..., first] >> shift
        fields.append(field | stream[..., first + 1] << 8 - shift if shift + bits > 8 else field)
    return torch.stack(fields, -1).flatten(1)[:, :count] & (1 << bits) - 1


def bit_stream(fields: Tensor, bits: int) -> Tensor:
    """The inverse of `bit_fields`: the low bits of bytes, in whole 32-bit words."""
    count = block_count(fields.shape[1] * bits, 32)
    eights = torch.nn.functional.pad(fields & (1 << bits) - 1, (0, -fields.shape[1] % 32)).unflatten(1, (-1, 8))
    stream = eights.new_zeros((*eights.shape[:2], bits))
    for index, (first, shift) in enumerate(divmod(index * bits, 8) for index in range(8)):
        stream[..., first] |= eights[..., index] << shift
        if shift + bits > 8:
            stream[..., first + 1] |= eights[..., index] >> 8 - shift
    return pack(stream.flatten(1), 8, store=torch.int32)[:, :count]


def order_of(name: str, g_idx: Tensor | None, k: int, group_size: int) -> Tensor | None:
    """The order of K that makes each group contiguous, or None if they are."""
    if g_idx is None:
        return None
    expect(name, g_idx, INDICES, (k,))
    plain = torch.arange(k, dtype=g_idx.dtype, device=g_idx.device) // (group_size or k)
    groups, order = g_idx.sort(stable=True)
    if not torch.equal(groups, plain):
        raise InvalidInputError(f"{name} does not put {group_size or k} positions in each group; expected even groups")
    return None if torch.equal(g_idx, plain) else order.int()


def block_part(
    name: str, part: Tensor, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...], block: tuple[int, int]
) -> Tensor:
    """A scale or a zero as (rows, groups). Producers leave out dimensions of 1."""
    rows, groups = map(block_count, shape, block)
    if groups == 1 and part.dim() < 2:
        part = part.reshape(-1, 1)
    expect(name, part, dtypes, (rows, groups))
    return part


def expect(name: str, tensor: Any, dtypes: tuple[torch.dtype, ...], shape: tuple[int | None, ...]) -> tuple[int, ...]:
    """Checks a tensor and returns its shape. None stands for any size but 0."""
    if isinstance(tensor, Tensor) and tensor.dtype in dtypes and tensor.dim() == len(shape):
        pairs = zip(tensor.shape, shape, strict=True)
        if all(size > 0 if wanted is None else size == wanted for size, wanted in pairs):
            return tuple(tensor.shape)
    given = f"{tensor.dtype} of shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else type(tensor).__name__
    raise InvalidInputError(
        f"{name} is {'missing' if tensor is None else given}; expected {' or '.join(map(str, dtypes))} of shape "
        f"{str(shape).replace('None', 'any')}"
    )
