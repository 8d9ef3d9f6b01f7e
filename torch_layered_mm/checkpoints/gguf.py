"""GGUF's tensor types."""

import torch
from torch import Tensor

from ..errors import InvalidInputError
from ..quant.packing import pack
from ..tensor.subclass import QuantizedTensor
from .conversions import build, expect

_GGUF_BLOCK_BYTES = {"Q4_0": 18, "Q8_0": 34}


def from_gguf(data: Tensor, kind: str, *, dtype: torch.dtype = torch.float32) -> QuantizedTensor:
    """A `Q4_0` or `Q8_0` tensor from its bytes.

    Args:
        data: uint8 of shape (..., N, the bytes of a row), as GGUF readers give it.
        kind: the name of its type.
        dtype: of the values that the result stands for.
    """
    if not isinstance(kind, str) or kind not in _GGUF_BLOCK_BYTES:
        raise InvalidInputError(f"kind is {kind!r}; expected one of {', '.join(_GGUF_BLOCK_BYTES)}")
    size = _GGUF_BLOCK_BYTES[kind]
    row = expect("data", data, (torch.uint8,), (None,) * max(getattr(data, "ndim", 0), 1))[-1]
    if row % size:
        raise InvalidInputError(f"data has rows of {row} bytes; expected whole {kind} blocks of {size}")
    blocks = data.unflatten(-1, (row // size, size))
    scale, body = pack(blocks[..., :2], 8, store=torch.float16).squeeze(-1), blocks[..., 2:]
    if kind == "Q8_0":
        return build(body.flatten(-2), scale, "int8-g32", dtype)
    codes = torch.cat([body & 15, body >> 4], -1).flatten(-2) - 8
    return build(pack(codes, 4), scale, "int4-g32", dtype)
