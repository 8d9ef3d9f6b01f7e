"""Inline PTX that turns four bytes of codes into pairs of 16-bit floats, with no integer-to-float conversion.

Outputs come first and inputs last. The result is, for 8 bits, two registers of two values; otherwise the registers are
ordered by their codes' place in a byte, and then by byte. Two planes come as the bits of eight codes, and so does the
fused form's one.
kernels/decode.py holds the plain twins.
"""

import struct
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch

from ...quant.formats import Format
from ..target.device import Device

_TYPES = {torch.float16: "f16x2", torch.bfloat16: "bf16x2"}
_AND_XOR = 0x6A  # lop3's truth table for (a & b) ^ c
_AND_OR = 0xEA  # (a & b) | c
_SELECT = 0xE4  # a where c is set, else b
_BYTES = 0x01010101
# One of `prmt`'s constants must be in a register. ptxas rebuilds it there before every use, but it keeps a value that
# seems to differ between threads, so those are made from a zero that it can't see through: no square has bit 1 set.
_OPAQUE_ZERO = ("mov.b32 zero, %laneid", "mul.lo.u32 zero, zero, zero", "and.b32 zero, zero, 2")

# What a decoder gives. But for "value", the caller takes a bias off, with the zero point: "biased" and "upright" are
# the forms of `_into_mantissa`, and "fused" takes a step and an offset itself.
Form = Literal["value", "biased", "upright", "fused"]


class Decoder(NamedTuple):
    text: str
    constraints: str
    bias: int = 0  # the result is value + bias


def decoder(format: Format, dtype: torch.dtype, device: Device, form: Form = "value") -> Decoder | None:
    """None if there is no PTX."""
    if dtype not in _TYPES or format.kind not in _BY_KIND or not device.capabilities.has_inline_ptx:
        return None
    if form == "fused":
        return _fused(format, dtype)
    lines, bias = _BY_KIND[format.kind](format, dtype, device)
    if bias and form == "upright":
        lines, bias = _into_mantissa(format, dtype, upright=True)
    outputs = _pair_count(format)
    if bias and form == "value":
        lines += [f"mov.b32 a, {_pair(1, dtype)}", f"mov.b32 b, {_pair(-bias, dtype)}"]
        lines += [f"fma.rn.{_TYPES[dtype]} ${index}, ${index}, a, b" for index in range(outputs)]
        bias = 0
    return _with_inputs(format, outputs, lines, bias)


def _with_inputs(format: Format, outputs: int, lines: list[str], bias: int, floats: tuple[str, ...] = ()) -> Decoder:
    """They are copied first, since an output may share a register."""
    planes = "xy"[: len(format.planes)]
    copies = [f"mov.b32 {name}, ${index}" for index, name in enumerate((*planes, *floats), outputs)]
    return Decoder(
        _block(*copies, *lines), ",".join(["=r"] * outputs + ["r"] * len(planes) + ["f"] * len(floats)), bias
    )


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
        for pair in range(_pair_count(format) // 4):
            shifts = [f"shr.b32 a, x, {2 * pair * format.bits}", f"shr.b32 b, x, {(2 * pair + 1) * format.bits}"]
            lines += shifts if len(format.planes) == 1 else _eight_codes(format)
            lines += [f"prmt.b32 ${4 * pair + byte}, a, b, {0x4400 + 0x1111 * byte:#x}" for byte in range(4)]
    lines += [f"lop3.b32 ${index}, ${index}, {mask}, {magic}, {_AND_XOR}" for index in range(_pair_count(format))]
    return lines, bias


def _fused(format: Format, dtype: torch.dtype) -> Decoder:
    """A code of up to seven bits becomes the third byte of a float32 of 128, and is rounded after a multiply-add."""
    lowest, lines = int(format.range()[0]), [*_eight_codes(format), *_OPAQUE_ZERO, "or.b32 c, zero, 0x43000000"]
    lines += [f"lop3.b32 {x}, {x}, {(2**format.bits - 1) * _BYTES:#x}, {-lowest * _BYTES:#x}, {_AND_XOR}" for x in "ab"]
    for byte in range(4):
        for out, source in ("xa", "yb"):
            lines += [f"prmt.b32 {out}, {source}, c, {0x7044 + 0x100 * byte:#x}"]
            lines += [f"fma.rn.f32 {out}, {out}, step, offset"]
        lines += [f"cvt.rn.{_TYPES[dtype]}.f32 ${byte}, y, x"]
    return _with_inputs(format, 4, lines, 128 - lowest, ("step", "offset"))


def _pair_count(format: Format) -> int:
    return 16 // format.bits if len(format.planes) == 1 else 4


def _eight_codes(format: Format) -> list[str]:
    """Puts the even codes into the bytes of `a` and the odd ones into those of `b`, with anything above them."""
    low, *high = format.planes.values()
    lines = ["mov.b32 a, x"] if low == 4 else ["shr.b32 a, x, 4", "prmt.b32 a, x, a, 0x5140"]
    lines += [f"shr.b32 b, a, {low}"]
    if high == [2]:
        lines += ["shl.b32 c, y, 4", "prmt.b32 c, c, y, 0x5140", "shr.b32 y, c, 2"]
    elif high:  # every other bit goes to a byte of its own in one product, whose carries end in the gaps
        spread = sum(1 << low + 6 * byte for byte in range(4))
        lines += ["and.b32 c, y, 0x55", f"mul.lo.u32 c, c, {spread:#x}"]
        lines += ["and.b32 y, y, 0xaa", f"mul.lo.u32 y, y, {spread >> 1:#x}"]
    mask = (2**low - 1) * _BYTES
    return lines + [f"lop3.b32 {out}, {out}, {bits}, {mask:#x}, {_SELECT}" for out, bits in ("ac", "by") if high]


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
        return f"xor.b32 {out}, zero, {low:#x}; prmt.b32 {out}, {out}, {high:#x}, index"

    lines = [*_OPAQUE_ZERO, "and.b32 index, x, 0x77777777"]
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
    return "{ .reg .b32 x, y, a, b, c, index, other, zero, step, offset; .reg .b16 p, q; " + "; ".join(lines) + "; }"


def _bits(value: float, dtype: torch.dtype) -> int:
    if dtype == torch.float16:
        return int.from_bytes(struct.pack("<e", value), "little")
    single = int.from_bytes(struct.pack("<f", value), "little")
    return (single + 0x7FFF + (single >> 16 & 1)) >> 16  # to nearest, ties to even


def _pair(value: float, dtype: torch.dtype) -> str:
    return f"{_bits(value, dtype) * 0x10001:#x}"
