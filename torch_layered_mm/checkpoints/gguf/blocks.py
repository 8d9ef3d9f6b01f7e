"""GGUF's tensor types. In each, value = scale * code - offset, and the K types have two levels of both."""

import torch
from torch import Tensor

from ...errors import InvalidInputError
from ...quant.dtypes import HALVES
from ...quant.levels import zero_points
from ...quant.scales import as_sub_scale
from ...quant.scheme import Scheme
from ...quant.windows import SLAB, spans
from ...tensor.subclass import QuantizedTensor
from ..conversions import build, expect
from .fields import Blocks, Kind, Read
from .lattices import LATTICES


def _five_bits(b: Blocks, at: int) -> Tensor:
    return b.fields(at + 4, at + 20, 4, 16) + 16 * b.fields(at, at + 4, 1, 1)


def _q2_k(b: Blocks) -> Read:
    return Read(b.fields(16, 80, 2, 32), b.half(80), b.half(82), b.data[:, :16] & 15, b.data[:, :16] >> 4)


def _q3_k(b: Blocks) -> Read:
    codes = b.fields(32, 96, 2, 32) + 4 * b.fields(0, 32, 1, 32) - 4
    return Read(codes, b.half(108), factor=b.fields(96, 104, 4, 8) + 16 * b.fields(104, 108, 2, 4) - 32)


def _with_six_bit_factors(b: Blocks, codes: Tensor) -> Read:
    def factors(first: Tensor, nibbles: Tensor) -> Tensor:
        return torch.cat([first & 63, first >> 6 << 4 | nibbles], 1)

    scales, offsets, rest = b.data[:, 4:16].split(4, 1)
    return Read(codes, b.half(0), b.half(2), factors(scales, rest & 15), factors(offsets, rest >> 4))


def _q5_k(b: Blocks) -> Read:
    return _with_six_bit_factors(b, b.fields(48, 176, 4, 32) + 16 * b.fields(16, 48, 1, 32))


def _q6_k(b: Blocks) -> Read:
    codes = b.fields(0, 128, 4, 64) + 16 * b.fields(128, 192, 2, 32) - 32
    return Read(codes, b.half(208), factor=b.data[:, 192:208])


def _iq4_xs(b: Blocks) -> Read:
    return Read(b.fields(8, 136, 4, 16), b.half(0), factor=b.fields(4, 8, 4, 1) + 16 * b.fields(2, 4, 2, 1) - 32)


def _nvfp4(b: Blocks) -> Read:
    """Its scales have no sign, and ggml reads e4m3's NaN as 0."""
    scale = b.data[:, :4]
    return Read(b.fields(4, 36, 4, 8), (scale & 0x7F).masked_fill_(scale & 0x7F == 0x7F, 0).view(torch.float8_e4m3fn))


KINDS = {
    "Q4_0": Kind(32, 18, "int4-g32", lambda b: Read(b.fields(2, 18, 4, 16) - 8, b.half(0))),
    "Q4_1": Kind(32, 20, "uint4-g32", lambda b: Read(b.fields(4, 20, 4, 16), b.half(0), -b.half(2))),
    "Q5_0": Kind(32, 22, "int5-g32", lambda b: Read(_five_bits(b, 2) - 16, b.half(0))),
    "Q5_1": Kind(32, 24, "uint5-g32", lambda b: Read(_five_bits(b, 4), b.half(0), -b.half(2))),
    "Q8_0": Kind(32, 34, "int8-g32", lambda b: Read(b.data[:, 2:], b.half(0))),
    "Q2_K": Kind(256, 84, "uint2k16-g256", _q2_k),
    "Q3_K": Kind(256, 110, "int3k16-g256", _q3_k),
    "Q4_K": Kind(256, 144, "uint4k32-g256", lambda b: _with_six_bit_factors(b, b.fields(16, 144, 4, 32))),
    "Q5_K": Kind(256, 176, "uint5k32-g256", _q5_k),
    "Q6_K": Kind(256, 210, "int6k16-g256", _q6_k),
    "IQ4_NL": Kind(32, 18, "iq4-g32", lambda b: Read(b.fields(2, 18, 4, 16), b.half(0))),
    "IQ4_XS": Kind(256, 136, "iq4k32-g256", _iq4_xs),
    "MXFP4": Kind(32, 17, "mxfp4", lambda b: Read(b.fields(1, 17, 4, 16), b.data[:, :1])),
    "NVFP4": Kind(64, 36, "nvfp4", _nvfp4),
    **LATTICES,
}


def from_gguf(data: Tensor, kind: str, *, dtype: torch.dtype = torch.float32) -> QuantizedTensor:
    """A quantized GGUF tensor from its bytes.

    Args:
        data: uint8 of shape (..., N, the bytes of a row), as GGUF readers give it.
        kind: the name of its type, such as `Q4_K`.
        dtype: of the values that the result stands for. With 16 bits, Q4_1's and Q5_1's zero points are float16.
    """
    if not isinstance(kind, str) or kind not in KINDS:
        raise InvalidInputError(f"kind is {kind!r}; expected one of {', '.join(KINDS)}")
    size = KINDS[kind].size
    *leading, row = expect("data", data, (torch.uint8,), (None,) * max(getattr(data, "ndim", 0), 1))
    if row % size:
        raise InvalidInputError(f"data has rows of {row} bytes; expected whole {kind} blocks of {size}")
    parts = _converted(data.reshape(-1, size), KINDS[kind], torch.float16 if dtype in HALVES else torch.float32)
    return build(KINDS[kind].scheme, dtype, -1, **{name: part.view(*leading, -1) for name, part in parts.items()})


def _converted(data: Tensor, kind: Kind, zero_dtype: torch.dtype) -> dict[str, Tensor]:
    """The parts, with a row for each block. A slab at a time keeps the rest small."""
    format, whole = Scheme.parse(kind.scheme).format, dict[str, Tensor]()
    for rows in spans(len(data), SLAB // kind.values):
        (codes, scale, offset, factor, of_offset, zero), sub_scale = kind.read(Blocks(data[rows])), None
        if factor is not None:
            sub_scale, zero = as_sub_scale(factor, of_offset, format.sub_dtype), offset
        elif offset is not None:
            codes, scale, zero = zero_points(codes, scale, offset, zero_dtype)
        found = {**format.pack(codes), "sub_scale": sub_scale, "scale": scale, "zero": zero}
        parts = {name: part for name, part in found.items() if part is not None}
        whole = whole or {name: part.new_empty(len(data), part.shape[1]) for name, part in parts.items()}
        for name, part in parts.items():
            whole[name][rows] = part
    return whole
