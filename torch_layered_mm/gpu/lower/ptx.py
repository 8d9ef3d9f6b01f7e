"""Inline PTX that turns four bytes of codes into pairs of 16-bit floats, with no integer-to-float conversion.

Outputs come first and the input last. The result of a decoder for b bits is, for 8 bits, two registers of two
values; otherwise one register for each pair of codes, ordered by the pair's place in its byte and then by byte.
kernels/decode.py holds the plain twins.
"""

import struct
from collections.abc import Callable
from typing import NamedTuple

import torch

from ...quant.formats import Format
from ..target.device import Device

_TYPES = {torch.float16: "f16x2", torch.bfloat16: "bf16x2"}
_AND_XOR = 0x6A  # lop3's truth table for (a & b) ^ c
_AND_OR = 0xEA  # (a & b) | c


class Decoder(NamedTuple):
    text: str
    constraints: str
    bias: int = 0  # the result is value + bias


def decoder(
    format: Format, dtype: torch.dtype, device: Device, biased: bool = False, upright: bool = False
) -> Decoder | None:
    """`biased` leaves out the last addition, for a caller who folds it into a zero point. None if there is no PTX."""
    if dtype not in _TYPES or format.kind not in _BY_KIND or not device.capabilities.has_inline_ptx:
        return None
    lines, bias = _BY_KIND[format.kind](format, dtype, device)
    if bias and upright:
        lines, bias = _into_mantissa(format, dtype, upright)
    outputs = 16 // format.bits
    if bias and not biased:
        lines += [f"mov.b32 a, {_pair(1, dtype)}", f"mov.b32 b, {_pair(-bias, dtype)}"]
        lines += [f"fma.rn.{_TYPES[dtype]} ${index}, ${index}, a, b" for index in range(outputs)]
        bias = 0
    # The input is copied first, since an output may share its register.
    text = _block(f"mov.b32 x, ${outputs}", *lines)
    return Decoder(text, "=r," * outputs + "r", bias)


def add(dtype: torch.dtype) -> str:
    """Two sums at once. `fma` is the only packed bf16 arithmetic that sm80 has."""
    return _block(f"mov.b32 a, {_pair(1, dtype)}", f"fma.rn.{_TYPES[dtype]} $0, $1, a, $2")


def multiply(dtype: torch.dtype) -> str:
    return _block(f"mov.b32 a, {_pair(-0.0, dtype)}", f"fma.rn.{_TYPES[dtype]} $0, $1, $2, a")


def multiply_add(dtype: torch.dtype) -> str:
    return f"fma.rn.{_TYPES[dtype]} $0, $1, $2, $3;"


def _integers(format: Format, dtype: torch.dtype, device: Device) -> tuple[list[str], int]:
    is_too_wide = format.bits == 8 and dtype == torch.bfloat16
    return _bytes_to_bfloat16(format) if is_too_wide else _into_mantissa(format, dtype)


def _floats(format: Format, dtype: torch.dtype, device: Device) -> tuple[list[str], int]:
    lacks_conversion = format.dtype == torch.float8_e4m3fn and not device.capabilities.has_e4m3_conversion
    return _e4m3_by_bits(dtype) if lacks_conversion else _float8(format, dtype), 0


# For each kind of format, the instructions and their result's bias.
_BY_KIND: dict[str, Callable[[Format, torch.dtype, Device], tuple[list[str], int]]] = {
    "signed": _integers,
    "unsigned": _integers,
    "float": _floats,
    "table": lambda format, dtype, device: (_table(format, dtype), 0),
}


def _into_mantissa(format: Format, dtype: torch.dtype, upright: bool = False) -> tuple[list[str], int]:
    """Drops each code into the low mantissa bits of a float whose last place is 1.

    The float is negative and the code is flipped, which gives value - (base + largest). Unlike base + value,
    that leaves room to fold in any uint8 zero point exactly. A float zero point needs the `upright` form, whose
    bias is a power of two: only then can the rounding of their sum be found exactly, however large the zero is.
    """
    base = 128 if dtype == torch.bfloat16 else 1024
    lowest, largest = format.range()
    bias = int(base - lowest if upright else -(base + largest))
    magic = _pair(bias, dtype)
    mask = f"{(2**format.bits - 1) * 0x10001:#x}"
    if format.bits == 8:
        lines = ["prmt.b32 $0, x, 0, 0x1100", "prmt.b32 $1, x, 0, 0x3322"]
    else:
        lines = []
        for pair in range(4 // format.bits):
            lines += [f"shr.b32 a, x, {2 * pair * format.bits}", f"shr.b32 b, x, {(2 * pair + 1) * format.bits}"]
            lines += [f"prmt.b32 ${4 * pair + byte}, a, b, {0x4400 + 0x1111 * byte:#x}" for byte in range(4)]
    lines += [f"lop3.b32 ${index}, ${index}, {mask}, {magic}, {_AND_XOR}" for index in range(16 // format.bits)]
    return lines, bias


def _bytes_to_bfloat16(format: Format) -> tuple[list[str], int]:
    """Seven bits fit the mantissa. The eighth lands in the exponent of a second float, which is -128 or -256."""
    top = _pair(-256 if format.has_zero else -128, torch.bfloat16)
    lines = [f"mov.b32 c, {_pair(1, torch.bfloat16)}"]
    for index, spread in enumerate((0x1100, 0x3322)):
        lines += [
            f"prmt.b32 b, x, 0, {spread:#x}",
            f"lop3.b32 a, b, 0x007f007f, {_pair(128, torch.bfloat16)}, {_AND_XOR}",
            f"lop3.b32 b, b, 0x00800080, {top}, {_AND_XOR}",
            f"fma.rn.bf16x2 ${index}, a, c, b",
        ]
    return lines, -128 if format.has_zero else 0


def _float8(format: Format, dtype: torch.dtype) -> list[str]:
    if format.dtype == torch.float8_e5m2:  # the upper byte of an fp16
        lines = ["prmt.b32 $0, x, 0, 0x1404", "prmt.b32 $1, x, 0, 0x3424"]
    else:
        lines = ["mov.b32 {p, q}, x", "cvt.rn.f16x2.e4m3x2 $0, p", "cvt.rn.f16x2.e4m3x2 $1, q"]
    if dtype == torch.bfloat16:  # through fp32, whose upper half is exact here, NaN included
        for out in ("$0", "$1"):
            lines += [
                f"mov.b32 {{p, q}}, {out}",
                "cvt.f32.f16 a, p",
                "cvt.f32.f16 b, q",
                f"prmt.b32 {out}, a, b, 0x7632",
            ]
    return lines


def _e4m3_by_bits(dtype: torch.dtype) -> list[str]:
    """Shifts the fields into place and corrects the bias. The NaN code comes out as 480, above the largest value.

    A product that overflows for 480 but not for 448 tells them apart, and inf * 0 then gives the NaN.
    """
    shift, mask, bias = (4, 0x87F087F0, 127) if dtype == torch.bfloat16 else (7, 0xBF80BF80, 15)
    fma = f"fma.rn.{_TYPES[dtype]}"
    lines = [
        f"mov.b32 b, {_pair(2.0 ** (bias - 7), dtype)}",
        f"mov.b32 c, {_pair(torch.finfo(dtype).max / 464, dtype)}",
    ]
    lines += [f"mov.b32 zero, {_pair(-0.0, dtype)}"]
    for out, sign_extended in (("$0", 0x9180), ("$1", 0xB3A2)):
        lines += [f"prmt.b32 a, x, 0, {sign_extended:#x}", f"shl.b32 a, a, {shift}", f"and.b32 a, a, {mask:#x}"]
        lines += [f"{fma} {out}, a, b, zero", f"{fma} a, {out}, c, zero", f"{fma} {out}, a, zero, {out}"]
    return lines


def _table(format: Format, dtype: torch.dtype) -> list[str]:
    """`prmt` looks four nibbles up in eight bytes, so the upper and the lower bytes of the values are fetched apart."""
    entries = [_bits(value, dtype) for value in format.table]
    is_mirrored = entries[8:] == [entry | 0x8000 for entry in entries[:8]]

    def look_up(out: str, first: int, shift: int) -> str:
        table = bytes(entry >> shift & 0xFF for entry in entries[first : first + 8])
        low, high = (int.from_bytes(half, "little") for half in (table[:4], table[4:]))
        return f"or.b32 {out}, zero, {low:#x}; prmt.b32 {out}, {out}, {high:#x}, index"

    # Half of each table must be in a register. ptxas rebuilds a constant there before every use, but it keeps a
    # value that seems to differ between threads, so those halves are made from a zero that it can't see through:
    # no square has bit 1 set.
    lines = ["mov.b32 zero, %laneid", "mul.lo.u32 zero, zero, zero", "and.b32 zero, zero, 2"]
    lines += ["and.b32 index, x, 0x77777777"]
    if is_mirrored:
        lines += ["shl.b32 other, x, 4"]
    else:  # a selector that takes byte i of the first or of the second look-up, by bit 3 of nibble i
        lines += ["shr.b32 other, x, 1", f"lop3.b32 other, other, 0x44444444, 0x32103210, {_AND_OR}"]
    for half in range(2):
        if half:
            lines += ["shr.b32 index, index, 16"]
        if half and not is_mirrored:
            lines += ["shr.b32 other, other, 16"]
        for out, shift in (("a", 0), ("b", 8)):
            lines.append(look_up(out, 0, shift))
            if not is_mirrored:
                lines += [look_up("c", 8, shift), f"prmt.b32 {out}, {out}, c, other"]
        if is_mirrored:  # bit 3 is the sign
            lines += [f"prmt.b32 c, other, x, {0x5140 + 0x2222 * half:#x}", f"lop3.b32 b, c, 0x80808080, b, {_AND_OR}"]
        lines += [f"prmt.b32 ${2 * half}, a, b, 0x5140", f"prmt.b32 ${2 * half + 1}, a, b, 0x7362"]
    return lines


def _block(*lines: str) -> str:
    return "{ .reg .b32 x, a, b, c, index, other, zero; .reg .b16 p, q; " + "; ".join(lines) + "; }"


def _bits(value: float, dtype: torch.dtype) -> int:
    if dtype == torch.float16:
        return int.from_bytes(struct.pack("<e", value), "little")
    single = int.from_bytes(struct.pack("<f", value), "little")
    return (single + 0x7FFF + (single >> 16 & 1)) >> 16  # to nearest, ties to even


def _pair(value: float, dtype: torch.dtype) -> str:
    return f"{_bits(value, dtype) * 0x10001:#x}"
