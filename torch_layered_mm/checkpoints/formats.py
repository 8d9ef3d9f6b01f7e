"""Other libraries' layouts. Each is one pure function from a layer's tensors to a `QuantizedTensor` of (N, K).

Codes and block scales keep their exact values. They are only rearranged, once, into the layout that the kernels like.
"""

import json
import math
from typing import Any

import torch
from torch import Tensor

from ..errors import InvalidInputError
from ..quant.formats import E8M0, FLOAT8S, FLOATS, FORMATS
from ..quant.packing import as_bytes, pack, unpack
from ..quant.scheme import Scheme
from ..tensor.subclass import QuantizedTensor, parts_of, wrap

_WORDS = (torch.int32,)
_INDICES = (torch.int32, torch.int64)
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's eight columns
_GGUF_BLOCK_BYTES = {"Q4_0": 18, "Q8_0": 34}


def from_gptq(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None = None,
    *,
    bits: int,
    group_size: int,
    v2: bool = False,
    dtype: torch.dtype,
) -> QuantizedTensor:
    """`group_size` is 0 for one group. 3-bit codes are widened to 4 bits."""
    words, n = _expect("qweight", qweight, _WORDS, (None, None))
    k = words * 32 // bits
    groups = _count(k, group_size)
    _expect("scales", scales, FLOATS, (groups, n))
    _expect("qzeros", qzeros, _WORDS, (groups, _count(n * bits, 32)))
    # Version 1 stores zero - 1. AutoGPTQ adds the 1 back without wrapping, so a zero can be 2 ** bits.
    zero = _fields(qzeros, bits, n).T.to(torch.int16) + (not v2)
    zero = zero if (zero > 255).any() else zero.to(torch.uint8)
    order = _order("g_idx", g_idx, k, group_size)
    return _from_fields(_fields(qweight.T, bits, k), bits, scales.T, zero, (1, group_size), order, dtype)


def from_awq(
    qweight: Tensor, qzeros: Tensor, scales: Tensor, *, group_size: int, dtype: torch.dtype
) -> QuantizedTensor:
    """The 4-bit `gemm` layout."""
    k, words = _expect("qweight", qweight, _WORDS, (None, None))
    _expect("scales", scales, FLOATS, (_count(k, group_size), words * 8))
    _expect("qzeros", qzeros, _WORDS, (_count(k, group_size), words))
    codes, zero = (
        unpack(part, 4).unflatten(1, (words, 8))[..., _AWQ_NIBBLES].flatten(1).T for part in (qweight, qzeros)
    )
    return _from_fields(codes, 4, scales.T, zero, (1, group_size), None, dtype)


def from_pack_quantized(
    weight_packed: Tensor,
    weight_scale: Tensor,
    weight_shape: Tensor,
    weight_zero_point: Tensor | None = None,
    weight_g_idx: Tensor | None = None,
    *,
    bits: int,
    block: tuple[int, int],
    dtype: torch.dtype,
) -> QuantizedTensor:
    """compressed-tensors' packed integers, which are stored plus 2 ** (bits - 1)."""
    _expect("weight_shape", weight_shape, _INDICES, (2,))
    n, k = weight_shape.tolist()
    _expect("weight_packed", weight_packed, _WORDS, (n, _count(k * bits, 32)))
    scale = _block_part("weight_scale", weight_scale, FLOATS, (n, k), block)
    codes, offset = _fields(weight_packed, bits, k), 1 << bits - 1
    if weight_zero_point is None:
        codes, zero = codes - offset, None
    elif block[0] == 1:  # only the zeros of rows and of groups are packed
        _expect("weight_zero_point", weight_zero_point, _WORDS, (_count(n * bits, 32), scale.shape[1]))
        zero = _fields(weight_zero_point.T, bits, n).T
    else:
        zero = (
            _block_part("weight_zero_point", weight_zero_point, (torch.int8,), (n, k), block).view(torch.uint8) + offset
        )
    return _from_fields(codes, bits, scale, zero, block, _order("weight_g_idx", weight_g_idx, k, block[1]), dtype)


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
    shape = _expect("weight", weight, FLOAT8S if floating else (torch.int8,), (None, None))
    scale = _block_part("weight_scale", weight_scale, FLOATS + E8M0, shape, block)
    codes, order = weight.view(torch.uint8), _order("weight_g_idx", weight_g_idx, shape[1], block[1])
    if floating:
        value = "e4m3" if weight.dtype == torch.float8_e4m3fn else "e5m2"
        return _build(codes if order is None else codes[:, order], scale, Scheme(value, block), dtype, order=order)
    if weight_zero_point is None:
        return _from_fields(codes, 8, scale, None, block, order, dtype)
    zero = _block_part("weight_zero_point", weight_zero_point, (torch.int8,), shape, block).view(torch.uint8)
    return _from_fields(codes + 128, 8, scale, zero + 128, block, order, dtype)


def from_nvfp4(
    codes: Tensor, scale: Tensor, global_scale: Tensor, *, divides: bool, dtype: torch.dtype
) -> QuantizedTensor:
    """ModelOpt's global scale multiplies, and that of compressed-tensors `divides`."""
    n, pairs = _expect("the packed weight", codes, (torch.uint8,), (None, None))
    _expect("weight_scale", scale, (torch.float8_e4m3fn,), (n, _count(2 * pairs, 16)))
    name = "weight_global_scale" if divides else "weight_scale_2"
    factor = _block_part(name, global_scale, FLOATS, (1, 1), (0, 0)).float()
    return _build(codes, scale, "nvfp4", dtype, global_scale=factor.reciprocal() if divides else factor)


def from_mxfp4(blocks: Tensor, scales: Tensor, *, dtype: torch.dtype = torch.bfloat16) -> QuantizedTensor:
    """`blocks` is (..., N, K / 32, 16) and `scales` is (..., N, K / 32), as in gpt-oss."""
    shape = _expect("blocks", blocks, (torch.uint8,), (*[None] * max(getattr(blocks, "ndim", 0) - 1, 2), 16))
    _expect("scales", scales, E8M0, shape[:-1])
    return _build(blocks.flatten(-2), scales, "mxfp4", dtype)


def from_bitsandbytes(
    weight: Tensor,
    absmax: Tensor,
    quant_map: Tensor,
    quant_state: Tensor,
    nested_absmax: Tensor | None = None,
    nested_quant_map: Tensor | None = None,
    *,
    dtype: torch.dtype,
) -> QuantizedTensor:
    """NF4. `quant_state` holds JSON as bytes. Doubly quantized scales are decoded to float32."""
    state = _bitsandbytes_state(quant_state)
    (n, k), size = state["shape"], state["blocksize"]
    _expect("quant_map", quant_map, FLOATS, (16,))
    if not torch.equal(quant_map, quant_map.new_tensor(FORMATS["nf4"].table)):
        raise InvalidInputError(f"quant_map is {quant_map.tolist()}; expected the values of NF4")
    packed = weight.reshape(-1).view(torch.uint8)  # its dtype is only a container
    if k % 2 or len(packed) != n * k // 2:
        raise InvalidInputError(
            f"weight has {len(packed)} bytes for shape ({n}, {k}); expected N * K / 2 and an even K"
        )
    blocks = _count(n * k, size)
    _expect("absmax", absmax, (torch.uint8,) if "nested_blocksize" in state else FLOATS, (blocks,))
    if "nested_blocksize" in state:
        _expect("nested_absmax", nested_absmax, FLOATS, (_count(blocks, state["nested_blocksize"]),))
        _expect("nested_quant_map", nested_quant_map, FLOATS, (256,))
        assert nested_absmax is not None and nested_quant_map is not None
        outer = nested_absmax[torch.arange(blocks, device=absmax.device) // state["nested_blocksize"]]
        absmax = nested_quant_map[absmax.int()] * outer + state["nested_offset"]
    group = math.gcd(k, size)  # the blocks run on across the ends of rows
    scale = absmax[torch.arange(0, n * k, group, device=absmax.device) // size].view(n, k // group)
    return _build((packed << 4 | packed >> 4).view(n, k // 2), scale, Scheme("nf4", (1, group)), dtype)


def from_gguf(data: Tensor, kind: str, *, dtype: torch.dtype = torch.float32) -> QuantizedTensor:
    """A `Q4_0` or `Q8_0` tensor from its bytes, shaped (..., N, the bytes of a row) as GGUF readers give them."""
    if not isinstance(kind, str) or kind not in _GGUF_BLOCK_BYTES:
        raise InvalidInputError(f"kind is {kind!r}; expected one of {', '.join(_GGUF_BLOCK_BYTES)}")
    size = _GGUF_BLOCK_BYTES[kind]
    row = _expect("data", data, (torch.uint8,), (None,) * max(getattr(data, "ndim", 0), 1))[-1]
    if row % size:
        raise InvalidInputError(f"data has rows of {row} bytes; expected whole {kind} blocks of {size}")
    blocks = data.unflatten(-1, (row // size, size))
    scale, body = pack(blocks[..., :2], 8, store=torch.float16).squeeze(-1), blocks[..., 2:]
    if kind == "Q8_0":
        return _build(body.flatten(-2), scale, "int8-g32", dtype)
    codes = torch.cat([body & 15, body >> 4], -1).flatten(-2) - 8
    return _build(pack(codes, 4), scale, "int4-g32", dtype)


def _build(codes: Tensor, scale: Tensor, scheme: Scheme | str, dtype: torch.dtype, **parts: Any) -> QuantizedTensor:
    weight = QuantizedTensor.from_parts(codes, scale, scheme, dtype=dtype, **parts)
    return wrap(parts_of(weight).in_fast_layout(), dtype)


def _from_fields(
    codes: Tensor,
    bits: int,
    scale: Tensor,
    zero: Tensor | None,
    block: tuple[int, int],
    order: Tensor | None,
    dtype: torch.dtype,
) -> QuantizedTensor:
    """Packs integers, one a byte, into the narrowest format that holds them and fills whole bytes."""
    width = next(width for width in (2, 4, 8) if width >= bits and codes.shape[1] * width % 8 == 0)
    scheme = Scheme(f"int{width}" if zero is None else f"uint{width}", block)
    packed = pack(codes if order is None else codes.index_select(1, order), width)
    return _build(packed, scale, scheme, dtype, zero=zero, order=order)


def _fields(words: Tensor, bits: int, count: int) -> Tensor:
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


def _order(name: str, g_idx: Tensor | None, k: int, group_size: int) -> Tensor | None:
    """The order of K that makes each group contiguous, or None if they are."""
    if g_idx is None:
        return None
    _expect(name, g_idx, _INDICES, (k,))
    plain = torch.arange(k, dtype=g_idx.dtype, device=g_idx.device) // (group_size or k)
    groups, order = g_idx.sort(stable=True)
    if not torch.equal(groups, plain):
        raise InvalidInputError(f"{name} does not put {group_size or k} positions in each group; expected even groups")
    return None if torch.equal(g_idx, plain) else order.int()


def _bitsandbytes_state(quant_state: Tensor) -> dict[str, Any]:
    _expect("quant_state", quant_state, (torch.uint8,), (None,))
    text = bytes(quant_state[:4096].tolist())
    try:
        state = json.loads(text)
        n, k = state["shape"]
        sizes = [n, k, state["blocksize"], state.get("nested_blocksize", 1)]
        valid = state["quant_type"] == "nf4" and all(type(size) is int and 0 < size < 2**31 for size in sizes)
        valid = valid and ("nested_blocksize" not in state or type(state["nested_offset"]) in (int, float))
    except (ValueError, TypeError, KeyError, RecursionError):
        valid = False
    if not valid:
        raise InvalidInputError(f"quant_state is {text[:200]!r}; expected JSON with nf4, a 2-D shape and a blocksize")
    return state


def _count(size: int, block: int) -> int:
    return -(-size // block) if block else 1


def _block_part(
    name: str, part: Tensor, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...], block: tuple[int, int]
) -> Tensor:
    """A scale or a zero as (rows, groups). Producers leave out dimensions of 1."""
    rows, groups = map(_count, shape, block)
    if groups == 1 and part.dim() < 2:
        part = part.reshape(-1, 1)
    _expect(name, part, dtypes, (rows, groups))
    return part


def _expect(name: str, tensor: Any, dtypes: tuple[torch.dtype, ...], shape: tuple[int | None, ...]) -> tuple[int, ...]:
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
