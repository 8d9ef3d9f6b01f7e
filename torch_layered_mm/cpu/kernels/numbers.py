"""Stored numbers to float32 and back."""

import torch

from .builder import F16, F32, F64, I8, I16, I32, I64, Type, Value

_FLOATS = {torch.float16: F16, torch.float32: F32, torch.float64: F64}
_INTEGERS = {1: I8, 2: I16, 4: I32, 8: I64}


def stored_type(dtype: torch.dtype) -> Type:
    """The floats that LLVM lacks are loaded as integers."""
    return _FLOATS.get(dtype) or _INTEGERS[dtype.itemsize]


def to_float32(stored: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.bfloat16:
        return (stored.to(I32, signed=False) << 16).view(F32)
    if dtype == torch.float8_e5m2:  # the upper byte of a float16
        return (stored.to(I16, signed=False) << 8).view(F16).to(F32)
    if dtype == torch.float8_e4m3fn:
        # As a float16 it is 256 times too small, subnormals included. Bit 14 is a copy of the sign, and must end up
        # set for NaN alone, whose seven ones carry into it.
        half = stored.to(I16) << 7
        return (half ^ ((half + 0x80) & 0x4000)).view(F16).to(F32) * 256
    if dtype == torch.float8_e8m0fnu:  # a float32's exponent, but 0 is a subnormal and 0xFF is NaN
        exponent = stored.to(I32, signed=False)
        is_an_end = ((exponent + 1) & 0xFF) < 2
        return stored.b.select(is_an_end, (exponent << 23) | 1 << 22, exponent << 23).view(F32)
    if not stored.is_float and dtype.itemsize < 4:
        return stored.to(I32, dtype.is_signed).to(F32)
    return stored.to(F32)


def from_float32(values: Value, dtype: torch.dtype) -> Value:
    """Rounds to the nearest, with ties to even."""
    if dtype != torch.bfloat16:
        return values.to(_FLOATS[dtype])
    bits = values.view(I32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return values.b.select(values.is_nan(), 0x7FC0, rounded).to(I16)
