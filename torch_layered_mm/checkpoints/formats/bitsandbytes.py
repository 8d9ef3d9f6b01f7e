"""NF4, FP4 and 8-bit weights from bitsandbytes."""

import functools
import json
import math
from typing import Any

import torch
from torch import Tensor

from ...errors import InvalidInputError
from ...integers import block_count
from ...quant.dtypes import FLOATS
from ...quant.formats import FORMATS
from ...quant.scheme import Scheme
from ...tensor.subclass import QuantizedTensor
from ..conversions import build, expect, from_scaled
from ..producer import LayerFormat, Producer
from ..settings import Settings

_TABLES = ("weight.absmax", "weight.quant_map")
_STATES = {value: f"weight.quant_state.bitsandbytes__{value}" for value in ("nf4", "fp4")}


def from_bitsandbytes(
    weight: Tensor,
    absmax: Tensor,
    quant_map: Tensor,
    quant_state: Tensor,
    nested_absmax: Tensor | None = None,
    nested_quant_map: Tensor | None = None,
    *,
    value: str = "nf4",
    dtype: torch.dtype,
) -> QuantizedTensor:
    """4 bits. `quant_state` holds JSON as bytes. Doubly quantized scales are decoded to float32."""
    state = _bitsandbytes_state(quant_state, value)
    (n, k), size = state["shape"], state["blocksize"]
    expect("quant_map", quant_map, FLOATS, (16,))
    if not torch.equal(quant_map, quant_map.new_tensor(FORMATS[value].table)):
        raise InvalidInputError(f"quant_map is {quant_map.tolist()}; expected the values of {value.upper()}")
    packed = weight.reshape(-1).view(torch.uint8)  # its dtype is only a container
    if k % 2 or len(packed) != n * k // 2:
        raise InvalidInputError(
            f"weight has {len(packed)} bytes for shape ({n}, {k}); expected N * K / 2 and an even K"
        )
    blocks = block_count(n * k, size)
    expect("absmax", absmax, (torch.uint8,) if "nested_blocksize" in state else FLOATS, (blocks,))
    if "nested_blocksize" in state:
        expect("nested_absmax", nested_absmax, FLOATS, (block_count(blocks, state["nested_blocksize"]),))
        expect("nested_quant_map", nested_quant_map, FLOATS, (256,))
        assert nested_absmax is not None and nested_quant_map is not None
        outer = nested_absmax[torch.arange(blocks, device=absmax.device) // state["nested_blocksize"]]
        absmax = nested_quant_map[absmax.int()] * outer + state["nested_offset"]
    group = math.gcd(k, size)  # the blocks run on across the ends of rows
    scale = absmax[torch.arange(0, n * k, group, device=absmax.device) // size].view(n, k // group)
    return build(Scheme(value, (1, group)), dtype, codes=(packed << 4 | packed >> 4).view(n, k // 2), scale=scale)


def _bitsandbytes_state(quant_state: Tensor, value: str) -> dict[str, Any]:
    expect("quant_state", quant_state, (torch.uint8,), (None,))
    text = bytes(quant_state[:4096].tolist())
    try:
        state = json.loads(text)
        n, k = state["shape"]
        sizes = [n, k, state["blocksize"], state.get("nested_blocksize", 1)]
        valid = state["quant_type"] == value and all(type(size) is int and 0 < size < 2**31 for size in sizes)
        valid = valid and ("nested_blocksize" not in state or type(state["nested_offset"]) in (int, float))
    except (ValueError, TypeError, KeyError, RecursionError):
        valid = False
    if not valid:
        raise InvalidInputError(
            f"quant_state is {text[:200]!r}; expected JSON with {value}, a 2-D shape and a blocksize"
        )
    return state


def from_int8(weight: Tensor, peaks: Tensor, layout: Tensor | None, *, dtype: torch.dtype) -> QuantizedTensor:
    """LLM.int8()'s weights, with the largest magnitude of each row."""
    if layout is not None and layout.any():
        raise InvalidInputError(f"weight_format is {layout.tolist()}, a GPU's tiles; expected 0, for rows")
    expect("SCB", peaks, FLOATS, (None,))
    return from_scaled(weight, peaks.float() / 127, block=(1, 0), floating=False, dtype=dtype)


def _from_config(settings: Settings) -> LayerFormat:
    if settings.choice("load_in_8bit", True, False, default=False):
        return LayerFormat(from_int8, ("weight", "SCB"), ("weight_format",))
    value = settings.choice("bnb_4bit_quant_type", *_STATES, default="fp4")
    convert, tensors = functools.partial(from_bitsandbytes, value=value), ("weight", *_TABLES, _STATES[value])
    nested = ("weight.nested_absmax", "weight.nested_quant_map")
    if settings.choice("bnb_4bit_use_double_quant", True, False, default=False):
        return LayerFormat(convert, tensors + nested)
    return LayerFormat(convert, tensors, nested)


PRODUCER = Producer("bitsandbytes", _from_config, (*_TABLES, *_STATES.values(), "SCB"), unnamed_by="load_in_4bit")
