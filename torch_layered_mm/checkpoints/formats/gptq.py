"""GPTQ, as AutoGPTQ and GPTQModel write it.

Version 1 stores zero - 1. For a zero of 0, GPTQModel, known by `meta.quantizer`, borrows from the next field, except in
3 bits from its release 6.1 on. For AutoGPTQ a stored 15 is a zero of 16.
"""

import functools
import re
from collections.abc import Callable

import torch
from torch import Tensor

from ...integers import block_count
from ...quant.dtypes import FLOATS, WORDS
from ...tensor.subclass import QuantizedTensor
from ..conversions import bit_fields, expect, from_fields, order_of
from ..producer import FormatOf, LayerFormat, Producer
from ..settings import Settings

ReadZeros = Callable[[Tensor, int, int], Tensor]  # from the words, the bits and N

# Version 1 stores zero - 1, and producers differ in what that makes of a zero of 0.


def plus_one(words: Tensor, bits: int, n: int) -> Tensor:
    """AutoGPTQ adds the 1 back without wrapping, so a zero can be 2 ** bits."""
    return bit_fields(words, bits, n).to(torch.int16) + 1


def _wrapped_in_fields(words: Tensor, bits: int, n: int) -> Tensor:
    return plus_one(words, bits, n) % 2**bits


def _wrapped_in_words(words: Tensor, bits: int, n: int) -> Tensor:
    """A zero of 0 has borrowed from its neighbour."""
    ones = sum(1 << at for at in range(0, 96, bits))
    if bits == 3:  # GPTQModel's three words, in which the ones are not at the fields' low bits
        ones = 0x49249249_92492492_24924924
    pattern = words.new_tensor([ones >> at & 0xFFFFFFFF for at in (0, 32, 64)], dtype=torch.int64)
    added = pattern[torch.arange(words.shape[1], device=words.device) % 3]
    return bit_fields((words + added).to(torch.int32), bits, n)


def _zeros_of(settings: Settings, bits: int) -> ReadZeros:
    version = settings.choice("format", "gptq", "gptq_v2", default="gptq")
    if settings.choice("checkpoint_format", "gptq", "gptq_v2", default=version) == "gptq_v2":
        return bit_fields
    found = re.search(r"gptqmodel:(\d{1,9})\.(\d{1,9})", str(settings.child("meta", {}).values.get("quantizer")))
    if found is None:
        return plus_one
    return _wrapped_in_fields if bits == 3 and (int(found[1]), int(found[2])) >= (6, 1) else _wrapped_in_words


def from_gptq(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None = None,
    *,
    bits: int,
    group_size: int,
    read_zeros: ReadZeros,
    dtype: torch.dtype,
) -> QuantizedTensor:
    """`group_size` is 0 for one group."""
    words, n = expect("qweight", qweight, WORDS, (None, None))
    k = words * 32 // bits
    groups = block_count(k, group_size)
    expect("scales", scales, FLOATS, (groups, n))
    expect("qzeros", qzeros, WORDS, (groups, block_count(n * bits, 32)))
    zero = read_zeros(qzeros, bits, n).T
    zero = zero if (zero.int() > 255).any() else zero.to(torch.uint8)
    order = order_of("g_idx", g_idx, k, group_size)
    return from_fields(bit_fields(qweight.T, bits, k), bits, scales.T, zero, (1, group_size), order, dtype)


def layer_format(settings: Settings, read_zeros: ReadZeros | None = None) -> LayerFormat:
    bits, group_size = settings.choice("bits", 2, 3, 4, 8), settings.group_size("group_size")
    read_zeros = read_zeros or _zeros_of(settings, bits)
    convert = functools.partial(from_gptq, bits=bits, group_size=group_size, read_zeros=read_zeros)
    if settings.choice("desc_act", True, False, default=False):
        return LayerFormat(convert, ("qweight", "qzeros", "scales", "g_idx"))
    return LayerFormat(convert, ("qweight", "qzeros", "scales"), ("g_idx",))


def _from_config(settings: Settings) -> FormatOf:
    settings.refuse("is_marlin_format", "Marlin's tiles")
    usual, dynamic = layer_format(settings), settings.child("dynamic", {})
    # A rule that starts with "-:" leaves layers dense, which their tensors show.
    rules = [
        (dynamic.pattern(text.removeprefix("+:")), layer_format(settings.overridden(dynamic.child(text, {}))))
        for text in dynamic.values
        if not text.startswith("-:")
    ]
    return lambda *names, kind="": next((own for rule, own in rules if any(map(rule.match, names))), usual)


PRODUCER = Producer("gptq", _from_config, ("qweight", "qzeros"), ("scales", "g_idx"), side_file="quantize_config.json")
