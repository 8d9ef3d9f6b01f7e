"""The value formats: what the bits of one code mean. A kind of format is a class, and a format is a row of `FORMATS`.

Each backend has one table from a kind to its decoder.
"""

import abc
import bisect
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from .constants import constant
from .packing import pack, unpack
from .part_table import PLANES

_PLANE_BITS = {3: (2, 1), 5: (4, 1), 6: (4, 2)}  # from the low bits up, as ggml splits them
_CELLS = 960


@dataclass(frozen=True)
class Format(abc.ABC):
    """In `encode` and `round`, `scaled` is values over their scale, and is overwritten."""

    name: str
    bits: int
    dtype: torch.dtype | None = None  # a dtype besides uint8 and int32 in which the codes may be given
    table: tuple[float, ...] = ()  # the value of each code, where no rule gives it
    # With two levels of scales, the codes that share a small integer factor, and with a zero a second one:
    # value = code * factor * scale - second factor * zero
    sub: int = 0

    kind: ClassVar[str]
    has_zero: ClassVar[bool] = False  # a zero point
    is_integer: ClassVar[bool] = False

    @property
    def planes(self) -> dict[str, int]:
        """The parts that hold its codes, each with its share of a code's bits."""
        return dict(zip(PLANES, _PLANE_BITS.get(self.bits, (self.bits,)), strict=False))

    @property
    def parts(self) -> tuple[str, ...]:
        """Those that decoding needs."""
        return (*self.planes, *("sub_scale",) * bool(self.sub), "scale", *("zero",) * self.has_zero)

    @property
    def has_offset(self) -> bool:
        """Whether its zero is subtracted after the scale, and so counts in values and not in codes."""
        return self.has_zero and bool(self.sub)

    @property
    def proportional(self) -> tuple[str, ...]:
        """The parts that a factor must multiply, for it to multiply the values."""
        return ("scale", "zero") if self.has_offset else ("scale",)

    @property
    def sub_dtype(self) -> torch.dtype:
        """A signed factor, or two unsigned ones with the scale's in the low half."""
        return torch.int8 if not self.has_zero else torch.uint8 if self.bits == 2 else torch.int16

    def per_word(self, store: torch.dtype, part: str = "codes") -> int:
        """How many values one element of a part covers, along the packed axis."""
        return self.sub if part == "sub_scale" else 8 * store.itemsize // self.planes[part]

    def per_unit(self, store: torch.dtype) -> int:
        """The fewest values that fill whole words of every plane, and whole runs under a sub-scale."""
        return max(self.sub, *(self.per_word(store, plane) for plane in self.planes))

    def pack(self, codes: Tensor, dim: int = -1, store: torch.dtype = torch.uint8) -> dict[str, Tensor]:
        """The planes of one-byte codes, of which `dim` has whole units."""
        planes, shift = {}, 0
        for plane, bits in self.planes.items():
            planes[plane] = pack(codes >> shift if shift else codes, bits, dim, store)
            shift += bits
        return planes

    def unpack(self, planes: Mapping[str, Tensor], dim: int) -> Tensor:
        """One byte for each code: int8 for a signed integer, else uint8. It may be a view."""
        is_signed = isinstance(self, Signed)
        if len(self.planes) == 1:
            return unpack(planes["codes"], self.bits, dim, is_signed)
        low, high = (unpack(planes[plane], bits, dim) for plane, bits in self.planes.items())
        codes, sign = low | high << self.planes["codes"], 1 << self.bits - 1
        return (codes ^ sign).view(torch.int8) - sign if is_signed else codes

    @abc.abstractmethod
    def range(self, symmetric: bool = False) -> tuple[float, float]:
        """The least and the greatest value that quantizing gives a code."""

    @abc.abstractmethod
    def decode(self, codes: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
        """The number that each unpacked code stands for, as a new tensor. They were packed along `dim`."""

    @abc.abstractmethod
    def encode(self, scaled: Tensor, zero: Tensor | None, symmetric: bool) -> Tensor:
        """The nearest code, with ties to even, as one uint8 each."""

    @abc.abstractmethod
    def round(self, scaled: Tensor, zero: Tensor | None, symmetric: bool) -> Tensor:
        """The number that the nearest code stands for, less the zero point."""

    def rounder(self, like: Tensor, symmetric: bool) -> Callable[[Tensor, Tensor | None], Tensor]:
        """`round` for many calls on finite, contiguous values. It may settle a near tie either way."""
        return lambda scaled, zero: self.round(scaled, zero, symmetric)

    def within(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest value in a range that holds some, less the zero point."""
        if self.is_integer:
            return low.ceil(), high.floor()
        values = self.decode(torch.arange(2**self.bits, dtype=torch.uint8, device=low.device), 0, low.dtype)
        values = values.nan_to_num_(0, 0, 0).sort().values
        first, last = (
            torch.bucketize(low.contiguous(), values),
            torch.bucketize(high.contiguous(), values, right=True) - 1,
        )
        return values[first.clamp_(max=len(values) - 1)], values[last.clamp_(min=0)]

    def overhang(self, symmetric: bool, power_of_two_scale: bool) -> float | None:
        """How far a block may reach past the last codes, under a second scale that is worth trying on it."""
        return None

    def is_lopsided(self, symmetric: bool) -> bool:
        """Whether a negative scale gives other values than a positive one."""
        return False

    @property
    def unit(self) -> float | None:
        """The number of which its values are multiples that fit a byte, if there is one."""
        bottom, top = self.range()
        units = (x for x in (1, 0.5, 0.25, 0.125) if (top - bottom) / x < 256 and not any(v % x for v in self.table))
        return next(units, None) if self.is_integer or self.table else None

    @property
    def is_inexact(self) -> bool:
        """Whether a 16-bit float must round some of its values, as it must nf4's."""
        return any(math.frexp(value)[0] * 2**8 % 1 for value in self.table)

    @property
    def constant(self) -> float | None:
        """None if it has codes for 1, 0 and -1. Else the value for a constant block, a power of 2 if it has one."""
        if not self.table or {1, 0, -1} <= set(self.table):
            return None
        return min(filter(None, self.table), key=lambda value: (abs(math.frexp(value)[0]) != 0.5, abs(value)))

    @property
    def zero_bits_are_zero(self) -> bool:
        return bool(self.sub) or not (self.has_zero or any(self.table[:1]))


class Signed(Format):
    kind, is_integer = "signed", True

    def range(self, symmetric: bool = False) -> tuple[float, float]:
        top = 2 ** (self.bits - 1) - 1
        return -top if symmetric else -top - 1, top

    def decode(self, codes: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
        return codes.to(dtype)

    def encode(self, scaled: Tensor, zero: Tensor | None, symmetric: bool) -> Tensor:
        return self.round(scaled, zero, symmetric).to(torch.int8).view(torch.uint8)

    def round(self, scaled: Tensor, zero: Tensor | None, symmetric: bool) -> Tensor:
        return scaled.round_().clamp_(*self.range(symmetric))

    def overhang(self, symmetric: bool, power_of_two_scale: bool) -> float | None:
        # The finest step that leaves every error within half a step.
        return 0.5 if self.bits < 8 and not symmetric else None

    def is_lopsided(self, symmetric: bool) -> bool:
        return not symmetric


class Unsigned(Format):
    kind, is_integer, has_zero = "unsigned", True, True

    def range(self, symmetric: bool = False) -> tuple[float, float]:
        return 0, 2**self.bits - 1

    def decode(self, codes: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
        return codes.to(dtype)

    def encode(self, scaled: Tensor, zero: Tensor | None, symmetric: bool) -> Tensor:
        return self._codes(scaled, zero).to(torch.uint8)

    def round(self, scaled: Tensor, zero: Tensor | None, symmetric: bool) -> Tensor:
        assert zero is not None
        return self._codes(scaled, zero).sub_(zero)

    def overhang(self, symmetric: bool, power_of_two_scale: bool) -> float | None:
        return 0.45 if self.bits < 8 else None  # half a step, but clear of a tie when the zero point is rounded

    def _codes(self, scaled: Tensor, zero: Tensor | None) -> Tensor:
        assert zero is not None
        return scaled.round_().add_(zero).clamp_(*self.range())


class Float(Format):
    """One of PyTorch's own float dtypes."""

    kind = "float"
    dtype: torch.dtype

    def range(self, symmetric: bool = False) -> tuple[float, float]:
        return torch.finfo(self.dtype).min, torch.finfo(self.dtype).max

    def decode(self, codes: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
        if not codes.is_cpu and not codes.is_mps:  # a table beats the CPU's cast, and MPS has none
            return codes.view(self.dtype).to(dtype)
        table = torch.arange(256, dtype=torch.uint8, device="cpu").view(self.dtype).to(dtype)
        return _look_up(table.to(codes.device), codes, dim)

    def encode(self, scaled: Tensor, zero: Tensor | None, symmetric: bool) -> Tensor:
        return scaled.clamp_(*self.range()).to(self.dtype).view(torch.uint8)

    def round(self, scaled: Tensor, zero: Tensor | None, symmetric: bool) -> Tensor:
        return scaled.clamp_(*self.range()).to(self.dtype).to(scaled.dtype)


class LookUp(Format):
    """Any value for each code."""

    kind = "table"

    def range(self, symmetric: bool = False) -> tuple[float, float]:
        return min(self.table), max(self.table)

    def decode(self, codes: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
        return _look_up(constant(self.table, dtype, codes), codes, dim)

    def encode(self, scaled: Tensor, zero: Tensor | None, symmetric: bool) -> Tensor:
        codes, index = self._nearest(scaled)
        return _look_up(constant(codes, torch.uint8, scaled), index, -1)

    def round(self, scaled: Tensor, zero: Tensor | None, symmetric: bool) -> Tensor:
        codes, index = self._nearest(scaled)
        return _look_up(constant(tuple(self.table[code] for code in codes), scaled.dtype, scaled), index, -1)

    def rounder(self, like: Tensor, symmetric: bool) -> Callable[[Tensor, Tensor | None], Tensor]:
        density, first, values = _cells(self.table)
        nearest, offset = constant(values, like.dtype, like), like.new_full((), first)

        def round(scaled: Tensor, zero: Tensor | None) -> Tensor:
            torch.add(offset, scaled, alpha=density, out=scaled).clamp_(0, _CELLS - 1)
            if scaled.dim() == 1:
                return nearest.index_select(0, scaled.int())
            rows = math.gcd(scaled.numel(), 32)  # which `gather` shares among threads
            return nearest.expand(rows, -1).gather(1, scaled.view(rows, -1).long()).view_as(scaled)

        return round

    def is_lopsided(self, symmetric: bool) -> bool:
        return any(-value not in self.table for value in self.table)

    def _nearest(self, scaled: Tensor) -> tuple[tuple[int, ...], Tensor]:
        """The codes in the order of their values, and the place among them of each nearest value."""
        codes = tuple(self.table.index(value) for value in sorted(set(self.table)))
        pairs = list(itertools.pairwise(codes))
        middles = (*((self.table[low] + self.table[high]) / 2 for low, high in pairs), math.inf)
        ties = constant((*(-math.inf if low % 2 else math.inf for low, _ in pairs), math.inf), scaled.dtype, scaled)
        bounds = constant(middles, scaled.dtype, scaled)
        bounds = torch.minimum(bounds, torch.nextafter(bounds, ties))  # a tie goes up if the code below is odd
        # A cell of the range gives the first value that may be the nearest, in a fraction of `bucketize`'s time.
        low, high = self.range()
        width = (high - low) / 64
        firsts = tuple(bisect.bisect(middles, low + (cell - 0.1) * width) for cell in range(65))
        cells = (scaled - low).mul_(1 / width).clamp_(0, 63).nan_to_num_()
        index = _look_up(constant(firsts, torch.int32, scaled), cells, -1)
        for _ in range(max(bisect.bisect(middles, low + (at + 1.1) * width) - x for at, x in enumerate(firsts))):
            index += scaled > _look_up(bounds, index, -1)
        return codes, index


class E2M1(LookUp):
    def overhang(self, symmetric: bool, power_of_two_scale: bool) -> float | None:
        return 1.999 if power_of_two_scale else 0.75  # the next scale down, which the MX specification picks


@functools.cache
def _cells(table: tuple[float, ...]) -> tuple[float, float, tuple[float, ...]]:
    """Cuts a table's range finely: the cells in a unit, the place of 0 among them, and each one's nearest value."""
    low, density = min(table), _CELLS / (max(table) - min(table))
    middles = (low + (cell + 0.5) / density for cell in range(_CELLS))
    return density, -low * density, tuple(min(table, key=lambda value: abs(value - x)) for x in middles)


def _look_up(table: Tensor, codes: Tensor, dim: int) -> Tensor:
    index = codes.movedim(dim, -1).to(torch.int32)
    return table.index_select(0, index.flatten()).view(index.shape).movedim(-1, dim)


def _mirrored(*magnitudes: float) -> tuple[float, ...]:
    """A table whose codes' top bit is a sign."""
    return (*magnitudes, *(-value for value in magnitudes))


_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

# The normal quantiles of QLoRA (Dettmers et al., 2023), as float32.
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip

# bitsandbytes' FP4, scaled to a largest value of 1, and ggml's IQ4.
_FP4 = tuple(torch.tensor([0, 0.0625, 8, 12, 4, 6, 2, 3], dtype=torch.float32, device="cpu").div(12).tolist())
_IQ4 = (-127.0, -104.0, -83.0, -65.0, -49.0, -35.0, -22.0, -10.0, 1.0, 13.0, 25.0, 38.0, 53.0, 69.0, 89.0, 113.0)

FORMATS: dict[str, Format] = {
    format.name: format
    for format in (
        Signed("int8", 8, torch.int8),
        *(Signed(f"int{bits}", bits) for bits in (6, 5, 4, 3, 2)),
        *(Unsigned(f"uint{bits}", bits) for bits in (8, 6, 5, 4, 3, 2)),
        Float("e4m3", 8, torch.float8_e4m3fn),
        Float("e5m2", 8, torch.float8_e5m2),
        E2M1("e2m1", 4, torch.float4_e2m1fn_x2, _mirrored(*_E2M1)),
        LookUp("nf4", 4, table=_NF4),
        LookUp("fp4", 4, table=_mirrored(*_FP4)),
        LookUp("iq4", 4, table=_IQ4),
        # GGUF's Q2_K to Q6_K and IQ4_XS.
        Unsigned("uint2k16", 2, sub=16),
        Signed("int3k16", 3, sub=16),
        Unsigned("uint4k32", 4, sub=32),
        Unsigned("uint5k32", 5, sub=32),
        Signed("int6k16", 6, sub=16),
        LookUp("iq4k32", 4, table=_IQ4, sub=32),
        # The values that the lattices of its IQ1 and IQ2 types are made of, then IQ3_XXS's and IQ3_S's.
        LookUp("iq2k16", 4, table=_mirrored(*(eighths / 8 for eighths in (0, 1, 7, 8, 9, 16, 25, 43))), sub=16),
        LookUp("iq3xk32", 4, table=_mirrored(1, 3, 5, 7, 9, 11, 13, 15.5), sub=32),
        LookUp("iq3sk32", 4, table=_mirrored(1, 3, 5, 7, 9, 11, 13, 15), sub=32),
    )
}
