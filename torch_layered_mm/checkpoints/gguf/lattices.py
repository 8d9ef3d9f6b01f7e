"""GGUF's types that code several values together. The `gguf` package decodes them, and each gets a code of its own."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...errors import UnavailableError
from ...quant.scheme import Scheme
from .fields import Blocks, Kind, Read


def _values(b: Blocks, kind: str) -> Tensor:
    try:
        import gguf
    except ImportError as error:
        raise UnavailableError(f"kind {kind} needs torch-layered-mm[transformers]: {error}") from error
    return torch.from_numpy(gguf.dequantize(b.data.cpu().numpy(), gguf.GGMLQuantizationType[kind])).to(b.data.device)


def _on_a_table(kind: str, size: int, scheme: str, scales: Callable[[Blocks], tuple[Tensor, Tensor]]) -> Kind:
    """`scales` gives a block's float16, and the fields `s` of its runs, which multiply it by 2s + 1."""
    format = Scheme.parse(scheme).format

    def read(b: Blocks) -> Read:
        scale, fields = scales(b)
        factor = (2 * fields + 1).repeat_interleave(256 // format.sub // fields.shape[1], 1)
        entries = _values(b, kind).unflatten(1, (-1, format.sub)) / (scale.float() * factor)[..., None]
        return Read(format.encode(entries.flatten(1).nan_to_num_(), None, False), scale, factor=factor)

    return Kind(256, size, scheme, read)


def _ternary(kind: str, size: int) -> Kind:
    def read(b: Blocks) -> Read:
        scale = -b.half(size - 2)  # two bits can also say 2, which int2 has only as -2
        return Read((_values(b, kind) / scale).nan_to_num_().to(torch.int8), scale)

    return Kind(256, size, "int2-g256", read)


def _iq1_s(b: Blocks) -> Read:
    """-1, 0 or 1, moved by an eighth either way."""
    upper = b.data[:, 35::2]
    scale, zero = b.half(0).float() * (2 * (upper >> 4 & 7) + 1), 0.875 + 0.25 * (upper >> 7)
    codes = _values(b, "IQ1_S").unflatten(1, (8, 32)) / scale[..., None] + zero[..., None]
    return Read(codes.flatten(1).nan_to_num_().to(torch.uint8), scale, zero=zero.half())


def _of_iq1_m(b: Blocks) -> tuple[Tensor, Tensor]:
    """Each of four 16-bit words has four fields of three bits, and a quarter of the float16."""
    words = b.data[:, 48::2].int() | b.data[:, 49::2].int() << 8
    places = torch.arange(4, device=words.device)
    scale = (words >> 12 << 4 * places).sum(1, keepdim=True).to(torch.int16).view(torch.float16)
    return scale, (words[..., None] >> 3 * places & 7).flatten(1)


LATTICES = {
    "TQ1_0": _ternary("TQ1_0", 54),
    "TQ2_0": _ternary("TQ2_0", 66),
    "IQ1_S": Kind(256, 50, "uint2-g32", _iq1_s),
    "IQ1_M": _on_a_table("IQ1_M", 56, "iq2k16-g256", _of_iq1_m),
    "IQ2_XXS": _on_a_table("IQ2_XXS", 66, "iq2k16-g256", lambda b: (b.half(0), b.data[:, 9::8] >> 4)),
    "IQ2_XS": _on_a_table("IQ2_XS", 74, "iq2k16-g256", lambda b: (b.half(0), b.fields(66, 74, 4, 1))),
    "IQ2_S": _on_a_table("IQ2_S", 82, "iq2k16-g256", lambda b: (b.half(0), b.fields(74, 82, 4, 1))),
    "IQ3_XXS": _on_a_table("IQ3_XXS", 98, "iq3xk32-g256", lambda b: (b.half(0), b.data[:, 69::4] >> 4)),
    "IQ3_S": _on_a_table("IQ3_S", 110, "iq3sk32-g256", lambda b: (b.half(0), b.fields(106, 110, 4, 1))),
}
