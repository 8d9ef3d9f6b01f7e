"""GPTQ, as AutoGPTQ and GPTQModel write it."""

import functools

import torch
from torch import Tensor

from ...integers import block_count
from ...quant.dtypes import FLOATS
from ...tensor.subclass import QuantizedTensor
from ..conversions import WORDS, bit_fields, expect, from_fields, order_of
from ..producer import LayerFormat, Producer
from ..settings import Settings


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
    words, n = expect("qweight", qweight, WORDS, (None, None))
    k = words * 32 // bits
    groups = block_count(k, group_size)
    expect("scales", scales, FLOATS, (groups, n))
    expect("qzeros", qzeros, WORDS, (groups, block_count(n * bits, 32)))
    # Version 1 stores zero - 1. AutoGPTQ adds the 1 back without wrapping, so a zero can be 2 ** bits.
    zero = bit_fields(qzeros, bits, n).T.to(torch.int16) + (not v2)
    zero = zero if (zero > 255).any() else zero.to(torch.uint8)
    order = order_of("g_idx", g_idx, k, group_size)
    return from_fields(bit_fields(qweight.T, bits, k), bits, scales.T, zero, (1, group_size), order, dtype)


def _from_config(settings: Settings) -> LayerFormat:
    version = settings.choice("format", "gptq", "gptq_v2", default="gptq")
    version = settings.choice("checkpoint_format", "gptq", "gptq_v2", default=version)
    settings.refuse("dynamic", "settings for single layers")
    settings.refuse("is_marlin_format", "Marlin's tiles")
    options = {"bits": settings.choice("bits", 2, 3, 4, 8), "group_size": settings.group_size("group_size")}
    convert = functools.partial(from_gptq, **options, v2=version == "gptq_v2")
    if settings.choice("desc_act", True, False, default=False):
        return LayerFormat(convert, ("qweight", "qzeros", "scales", "g_idx"))
    return LayerFormat(convert, ("qweight", "qzeros", "scales"), ("g_idx",))


PRODUCER = Producer("gptq", _from_config, ("qweight", "qzeros"), ("scales", "g_idx"), side_file="quantize_config.json")
