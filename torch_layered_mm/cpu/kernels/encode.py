"""Quantizes activations to 8 bits, a group of a row at a time. It gives the same bits as `quant/encode.py`."""

import math

import torch

from ...integers import cdiv
from ...quant.scales import largest_scale
from ..config import ENCODE_FIELDS, ENCODE_LANES, EncodeConfig
from .builder import F32, I8, I16, I32, Builder, Value, vector
from .numbers import from_float32, to_float32
from .views import Struct, View

THREAD_VALUES = 1 << 15  # the least that is worth a thread


def generate(name: str, config: EncodeConfig) -> Builder:
    b = Builder()
    _generate_worker(b, f"{name}_worker", config)
    call = Struct(b.function(name, 1)[0], ENCODE_FIELDS)
    grain = b.select(call["one_thread"] > 0, call["rows"], cdiv(THREAD_VALUES, call["k"]))
    b.call("torch_parallel_for", I32, 0, call["rows"], grain, b.address_of(f"{name}_worker"), call.address)
    b.finish()
    return b


def _generate_worker(b: Builder, name: str, config: EncodeConfig) -> None:
    first_row, last_row, address = b.function(name, 3)
    call, floats = Struct(address, ENCODE_FIELDS), vector(F32, ENCODE_LANES)
    k, group = call["k"], call["group"]
    x, codes, scales = (View(view, call, call, axis=1, size=k) for view in (config.x, config.codes, config.scale))
    with b.loop(first_row, last_row) as row, b.loop(0, k, group) as start:
        stop = b.minimum(start + group, k)
        extremes = [
            b.constant(floats, -math.inf),
            b.constant(floats, math.inf),
            b.constant(vector(I32, ENCODE_LANES), 0),
        ]
        with b.loop(start, stop, ENCODE_LANES, extremes) as at:
            values, (high, low, nans) = x.load(row, at, count=ENCODE_LANES), extremes
            extremes[:] = _larger(values, high), b.select(values < low, values, low), nans | values.is_nan().to(I32)
        high, low, nans = (b.reduce(*pair) for pair in zip(("fmax", "fmin", "or"), extremes, strict=True))
        scale = _scale(high, low, nans.equals(0), config)
        b.store(scales.address(row, start // group), scale)
        step = to_float32(scale, config.scale.dtype).splat(ENCODE_LANES)
        overflows = step > torch.finfo(config.x.dtype).max / -config.bottom  # the lowest code would decode to -inf
        bottom = b.select(overflows, b.like(step, -config.top), config.bottom)
        with b.loop(start, stop, ENCODE_LANES) as at:
            codes.store(row, at, values=_codes(x.load(row, at, count=ENCODE_LANES) / step, bottom, config))
    b.finish()


def _larger(left: Value, right: Value | float) -> Value:
    return left.b.select(left > right, left, right)


def _scale(high: Value, low: Value, has_no_nan: Value, config: EncodeConfig) -> Value:
    """The least of its dtype that clips nothing. A constant group is its own scale, and so comes back."""
    b, dtype, top = high.b, config.scale.dtype, config.top
    info, magnitude = torch.finfo(dtype), b.math("fabs", high)
    wanted, largest = _larger(high / top, low / config.bottom), largest_scale(top, config.x.dtype, dtype)
    wanted = b.select((wanted > largest) & (wanted < math.inf), largest, wanted)
    wanted = b.select(high.equals(low) & (magnitude <= info.max), magnitude, wanted)
    wanted = _larger(wanted, info.tiny * info.eps if dtype == torch.float16 else info.tiny)
    nearest = from_float32(b.select(has_no_nan, wanted, math.nan), dtype)
    if dtype == torch.float32:
        return nearest
    return (nearest.view(I16) + (to_float32(nearest, dtype) < wanted).to(I16, signed=False)).view(nearest.element)


def _codes(scaled: Value, bottom: Value, config: EncodeConfig) -> Value:
    b, format = scaled.b, config.format
    x = _larger(b.select(scaled < config.top, scaled, config.top), bottom)
    if format.is_integer:
        return b.select(scaled.is_nan(), 0, b.math("rint", x)).to(I32).to(I8)
    # Adding a number whose last place is the format's rounds to nearest, with ties to even.
    assert format.dtype is not None
    info = torch.finfo(format.dtype)
    dropped, smallest = 23 + round(math.log2(info.eps)), 127 + round(math.log2(info.tiny)) << 23
    binade = b.maximum(x.view(I32) & 0x7F800000, smallest)
    magic = binade + (dropped << 23)
    steps = (b.math("fabs", x) + magic.view(F32)).view(I32) - magic
    codes = (((binade - smallest) >> dropped) + steps) | ((x.view(I32) >> 24) & 0x80)
    return b.select(scaled.is_nan(), 0x7F, codes).to(I8)
