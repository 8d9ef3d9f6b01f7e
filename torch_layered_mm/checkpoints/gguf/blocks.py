"""GGUF's tensor types. In each, value = scale * code - offset, with a scale for every 16 or 32 values of a block."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...errors import InvalidInputError
from ...quant.dtypes import HALVES
from ...quant.packing import pack
from ...quant.scheme import Scheme
from ...quant.windows import SLAB, spans
from ...tensor.subclass import QuantizedTensor
from ..conversions import build, expect


class Blocks:
    """Reads the same bytes of every block."""

    def __init__(self, data: Tensor) -> None:
        self.data = data

    def half(self, at: int) -> Tensor:
        return pack(self.data[:, at : at + 2], 8, store=torch.float16)

    def fields(self, start: int, stop: int, bits: int, run: int) -> Tensor:
        """In each run of bytes, the lowest field of them all comes first, and then the next."""
        runs = self.data[:, start:stop].unflatten(1, (-1, run))
        return torch.stack([runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)], 2).flatten(1)

    def times(self, at: int, factors: Tensor) -> Tensor:
        """A float16 times small integers, which is exact in float32."""
        return self.half(at).float() * factors.view(torch.int8)


Read = tuple[Tensor, Tensor, Tensor | None]  # a byte for each code, the scales and the offsets


def _q2_k(b: Blocks) -> Read:
    return b.fields(16, 80, 2, 32), b.times(80, b.data[:, :16] & 15), b.times(82, b.data[:, :16] >> 4)


def _q3_k(b: Blocks) -> Read:
    codes = b.fields(32, 96, 2, 32) + 4 * b.fields(0, 32, 1, 32) - 4
    return codes, b.times(108, b.fields(96, 104, 4, 8) + 16 * b.fields(104, 108, 2, 4) - 32), None


def _with_six_bit_factors(b: Blocks, codes: Tensor) -> Read:
    def factors(first: Tensor, nibbles: Tensor) -> Tensor:
        return torch.cat([first & 63, first >> 6 << 4 | nibbles], 1)

    scales, offsets, rest = b.data[:, 4:16].split(4, 1)
    return codes, b.times(0, factors(scales, rest & 15)), b.times(2, factors(offsets, rest >> 4))


def _q5_k(b: Blocks) -> Read:
    return _with_six_bit_factors(b, b.fields(48, 176, 4, 32) + 16 * b.fields(16, 48, 1, 32))


def _q6_k(b: Blocks) -> Read:
    return b.fields(0, 128, 4, 64) + 16 * b.fields(128, 192, 2, 32) - 32, b.times(208, b.data[:, 192:208]), None


def _iq4_xs(b: Blocks) -> Read:
    return b.fields(8, 136, 4, 16), b.times(0, b.fields(4, 8, 4, 1) + 16 * b.fields(2, 4, 2, 1) - 32), None


class Kind(NamedTuple):
    values: int  # in a block
    size: int  # its bytes
    scheme: str
    read: Callable[[Blocks], Read]


KINDS = {
    "Q4_0": Kind(32, 18, "int4-g32", lambda b: (b.fields(2, 18, 4, 16) - 8, b.half(0), None)),
    "Q4_1": Kind(32, 20, "uint4-g32", lambda b: (b.fields(4, 20, 4, 16), b.half(0), -b.half(2))),
    "Q5_0": Kind(
        32, 22, "int8-g32", lambda b: (b.fields(6, 22, 4, 16) + 16 * b.fields(2, 6, 1, 1) - 16, b.half(0), None)
    ),
    "Q5_1": Kind(
        32, 24, "uint8-g32", lambda b: (b.fields(8, 24, 4, 16) + 16 * b.fields(4, 8, 1, 1), b.half(0), -b.half(2))
    ),
    "Q8_0": Kind(32, 34, "int8-g32", lambda b: (b.data[:, 2:], b.half(0), None)),
    "Q2_K": Kind(256, 84, "uint2-g16", _q2_k),
    "Q3_K": Kind(256, 110, "int4-g16", _q3_k),
    "Q4_K": Kind(256, 144, "uint4-g32", lambda b: _with_six_bit_factors(b, b.fields(16, 144, 4, 32))),
    "Q5_K": Kind(256, 176, "uint8-g32", _q5_k),
    "Q6_K": Kind(256, 210, "int8-g16", _q6_k),
    "IQ4_NL": Kind(32, 18, "iq4-g32", lambda b: (b.fields(2, 18, 4, 16), b.half(0), None)),
    "IQ4_XS": Kind(256, 136, "iq4-g32", _iq4_xs),
    "MXFP4": Kind(32, 17, "mxfp4", lambda b: (b.fields(1, 17, 4, 16), b.data[:, :1], None)),
}


def from_gguf(data: Tensor, kind: str, *, dtype: torch.dtype = torch.float32) -> QuantizedTensor:
    """A quantized GGUF tensor from its bytes.

    Args:
        data: uint8 of shape (..., N, the bytes of a row), as GGUF readers give it.
        kind: the name of its type, such as `Q4_K`.
        dtype: of the values that the result stands for. With 16 bits, scales and zeros are rounded to float16.
    """
    if not isinstance(kind, str) or kind not in KINDS:
        raise InvalidInputError(f"kind is {kind!r}; expected one of {', '.join(KINDS)}")
    size = KINDS[kind].size
    *leading, row = expect("data", data, (torch.uint8,), (None,) * max(getattr(data, "ndim", 0), 1))
    if row % size:
        raise InvalidInputError(f"data has rows of {row} bytes; expected whole {kind} blocks of {size}")
    parts = _converted(data.reshape(-1, size), KINDS[kind], torch.float16 if dtype in HALVES else torch.float32)
    if dtype in HALVES and parts["scale"].is_floating_point() and parts["scale"].isinf().any():
        parts = _converted(data.reshape(-1, size), KINDS[kind], torch.float32)
    return build(KINDS[kind].scheme, dtype, -1, **{name: part.view(*leading, -1) for name, part in parts.items()})


def _converted(data: Tensor, kind: Kind, widest: torch.dtype) -> dict[str, Tensor]:
    """The parts, with a row for each block. A slab at a time keeps the rest small."""
    whole: dict[str, Tensor] = {}
    for rows in spans(len(data), SLAB // kind.values):
        codes, scale, offset = kind.read(Blocks(data[rows]))
        scale, zeros = scale.to(widest) if scale.dtype == torch.float32 else scale, {}
        if offset is not None:
            zero = (offset.float() / scale.float()).to(widest)
            is_flat = ~zero.isfinite()  # the scale is 0, or nothing beside the offset, which then takes its place
            codes = codes.unflatten(1, (zero.shape[1], -1)).masked_fill(is_flat[..., None], 0).flatten(1)
            scale, zeros = torch.where(is_flat, offset.to(scale.dtype), scale), {"zero": zero.masked_fill(is_flat, 1)}
        parts = {**Scheme.parse(kind.scheme).format.pack(codes), "scale": scale, **zeros}
        whole = whole or {name: part.new_empty(len(data), part.shape[1]) for name, part in parts.items()}
        for name, part in parts.items():
            whole[name][rows] = part
    return whole
