"""The table of value formats: what the bits of one code mean."""

import math
from dataclasses import dataclass
from typing import Literal

import torch


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    kind: Literal["signed", "unsigned", "float", "table"]
    largest: float
    dtype: torch.dtype | None = None  # a dtype besides uint8 and int32 in which the codes may be given
    table: tuple[float, ...] = ()  # the value of each code, for the kind "table"

    @property
    def has_zero(self) -> bool:
        return self.kind == "unsigned"

    @property
    def is_inexact(self) -> bool:
        """Whether a 16-bit float must round some of its values, as it must nf4's."""
        return any(math.frexp(value)[0] * 2**8 % 1 for value in self.table)


_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

# The normal quantiles of QLoRA (Dettmers et al., 2023), as float32.
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip

FORMATS = {
    entry.name: entry
    for entry in (
        Format("int8", 8, "signed", 127, torch.int8),
        Format("int4", 4, "signed", 7),
        Format("int2", 2, "signed", 1),
        Format("uint8", 8, "unsigned", 255),
        Format("uint4", 4, "unsigned", 15),
        Format("uint2", 2, "unsigned", 3),
        Format("e4m3", 8, "float", 448, torch.float8_e4m3fn),
        Format("e5m2", 8, "float", 57344, torch.float8_e5m2),
        Format("e2m1", 4, "table", 6, torch.float4_e2m1fn_x2, _E2M1 + tuple(-value for value in _E2M1)),
        Format("nf4", 4, "table", 1, table=_NF4),
    )
}
