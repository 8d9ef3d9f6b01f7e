"""What a CPU kernel is compiled for, and the arguments that it reads when it runs.

Sizes and strides are arguments, so one kernel serves every layer of a model.
"""

from typing import NamedTuple

import torch

from ..call.call import TENSORS
from ..quant.formats import Format

DEPTH = 128  # values of K in one stage
DIRECT_ROWS = 4  # up to here, rows multiply the weights as they are decoded
PANEL = 0  # in place of a count of rows: any number of them, against a decoded panel

# A kernel takes one array of int64, with these fields. Strides are in bytes.
ADDRESSES = (*TENSORS, "out")
INPUTS = (*TENSORS, "ids")
CALL_FIELDS = (*INPUTS, "out", "m", "share")
# A share of 0 is the whole, on PyTorch's threads. Any other is `part * PART + parts`, on the calling thread.
PART = 1 << 16
WEIGHT_WORDS = {"codes": "rhs", "high_codes": "rhs_high_codes", "sub_scale": "rhs_sub_scale"}
_SIZES = ("n", "k", "batches", "batch_rank", *(f"{x}_bytes" for x in WEIGHT_WORDS.values()))
PLAN_FIELDS = (*_SIZES, *(f"{x}_stride{i}" for x in ADDRESSES for i in (0, 1)))
# Then, for each batch dimension from the innermost: its size, and each tensor's block and stride along it.
BATCH_FIELDS = ("size", *(f"{x}_{what}" for x in ADDRESSES for what in ("block", "stride")))

ENCODE_LANES = 16
_ENCODED = ("x", "codes", "scale")
ENCODE_FIELDS = (*_ENCODED, *(f"{x}_stride{i}" for x in _ENCODED for i in (0, 1)), "rows", "k", "group", "one_thread")

# Bits of a kernel's result.
NOT_FINITE = 1  # integer multiplicands couldn't hold some sums, and NaN stands in their outputs
NO_MEMORY = 2


def row_count(m: int) -> int:
    """Which kernel multiplies M rows."""
    return m if m <= DIRECT_ROWS else PANEL


class ViewConfig(NamedTuple):
    """A matrix whose position (i, j) is stored at (i // blocks[0], j // blocks[1]). A block of 0 is the whole axis."""

    name: str
    dtype: torch.dtype
    blocks: tuple[int, int]
    contiguous: tuple[bool, bool]


class TileConfig(NamedTuple):
    """What the weight's side and the rows' side of the multiplication must agree on."""

    instruction_set: str
    format: Format
    multiplicand: torch.dtype  # float32, int16 or int8
    span: int  # values of K in one sum. With integers they share a scale on both sides
    takes_codes: bool = False  # the other side's are given, and may be -128

    @property
    def is_integer(self) -> bool:
        return self.multiplicand != torch.float32

    @property
    def word_bits(self) -> int:
        """Of a code in its first plane, whose words set the order of the multiplicands."""
        return self.format.planes["codes"]


class RowsConfig(NamedTuple):
    """The lhs, as (M, K). With a scale, it holds 8-bit codes."""

    tile: TileConfig
    data: ViewConfig
    scale: ViewConfig | None
    gathered: bool  # a task's rows are those that its part of `order` lists


class WeightConfig(NamedTuple):
    """The rhs, as (N, K)."""

    tile: TileConfig
    along_k: bool  # whether the codes are contiguous along K, or else along N
    field_bits: tuple[int, ...]  # along N, for each plane: the bits that one column has in each line of memory
    ragged: bool  # whether K ends inside a 32-bit word
    scale: ViewConfig | None
    zero: ViewConfig | None
    sub_scale: ViewConfig | None

    @property
    def reads_sub_scales_as_words(self) -> bool:
        """Whether they lie as codes do, along K, under one scale for a stage."""
        sub, outer = self.sub_scale, filter(None, (self.scale, self.zero))
        is_along_k = sub is not None and sub.blocks[0] == 1 and sub.contiguous[1]
        return self.along_k and is_along_k and all(view.blocks[1] % DEPTH == 0 for view in outer)


class EpilogueConfig(NamedTuple):
    instruction_set: str
    alpha: ViewConfig | None
    bias: ViewConfig | None
    activation: str | None
    residual: ViewConfig | None
    out: ViewConfig
    reports_overflow: bool
    gathered: bool


class KernelConfig(NamedTuple):
    rows: RowsConfig
    weight: WeightConfig
    epilogue: EpilogueConfig
    ids: torch.dtype | None  # of a grouped product


class EncodeConfig(NamedTuple):
    instruction_set: str
    format: Format
    bottom: float  # the range of the codes
    top: float
    x: ViewConfig
    codes: ViewConfig
    scale: ViewConfig
