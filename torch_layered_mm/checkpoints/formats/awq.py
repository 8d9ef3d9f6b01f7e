"""AWQ, as AutoAWQ writes it."""

import functools

import torch
from torch import Tensor

from ...integers import block_count
from ...quant.dtypes import FLOATS, WORDS
from ...quant.packing import unpack
from ...tensor.subclass import QuantizedTensor
from ..conversions import expect, from_fields
from ..producer import LayerFormat, Producer
from ..settings import Settings

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's eight columns


def from_awq(
    qweight: Tensor, qzeros: Tensor, scales: Tensor, *, group_size: int, dtype: torch.dtype
) -> QuantizedTensor:
    """The 4-bit `gemm` layout."""
    k, words = expect("qweight", qweight, WORDS, (None, None))
    expect("scales", scales, FLOATS, (block_count(k, group_size), words * 8))
    expect("qzeros", qzeros, WORDS, (block_count(k, group_size), words))
    codes, zero = (
        unpack(part, 4).unflatten(1, (words, 8))[..., _AWQ_NIBBLES].flatten(1).T for part in (qweight, qzeros)
    )
    return from_fields(codes, 4, scales.T, zero, (1, group_size), None, dtype)


def layer_format(settings: Settings) -> LayerFormat:
    settings.choice("bits", 4, default=4)
    settings.choice("zero_point", True, False, default=True)  # without one, zeros of 8 are stored
    for key in ("version", "format"):
        settings.choice(key, "gemm", default="gemm")
    convert = functools.partial(from_awq, group_size=settings.group_size("group_size"))
    return LayerFormat(convert, ("qweight", "qzeros", "scales"))


PRODUCER = Producer("awq", layer_format, ("qweight", "qzeros"), ("scales",))
