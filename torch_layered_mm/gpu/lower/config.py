"""What each layer of a kernel is compiled for. Nothing here depends on M, so many calls share one kernel."""

from typing import Any, NamedTuple

import torch

from .ptx import Decoder

UNIT = -1  # the slot of a stride that is known to be 1


class AxisConfig(NamedTuple):
    covers: int  # as in `Axis`
    slot: int  # where the kernel's `strides` argument has this axis's stride
    whole_tiles: bool = False  # no tile reaches past the end, so no mask is needed
    gathered: bool = False  # a tile's positions are a vector of any, in place of a range

    @property
    def is_contiguous(self) -> bool:
        return self.covers == 1 and self.slot == UNIT


class ViewConfig(NamedTuple):
    batch: tuple[AxisConfig, ...]
    row: AxisConfig
    col: AxisConfig
    offsets: torch.dtype
    packed: bool = False  # extents are whole numbers of entries
    copies: int = 1  # a small tile is loaded this many times over, which makes it wide enough to be pipelined


class ReaderConfig(NamedTuple):
    kind: str  # "pointers", "host_tma", "device_tma" or "virtual"
    rows: int
    depth: int
    data: ViewConfig
    high_codes: ViewConfig | None = None
    sub_scale: ViewConfig | None = None
    scale: ViewConfig | None = None
    zero: ViewConfig | None = None
    precompute: bool = False
    transposed: bool = False  # the rows are contiguous, so `data` is (K, rows)
    batched: bool = False  # a descriptor has a batch axis
    function: Any = None


class DecodeConfig(NamedTuple):
    decoder: str  # a format's name, or its kind where one decoder serves several
    bits: int
    table: tuple[float, ...]
    ptx: Decoder | None
    dtype: torch.dtype  # of the decoded values
    high_bits: int = 0  # of `bits`, in a second plane


class StageConfig(NamedTuple):
    register: torch.dtype
    decode: DecodeConfig | None = None
    packed_rows: bool = False
    arithmetic: torch.dtype = torch.float32  # in which the zero is subtracted and the values are scaled
    add: str | None = None  # PTX for that arithmetic
    multiply: str | None = None
    multiply_add: str | None = None  # for a float zero, whose fraction is subtracted after the scale
    scaling: str | None = None  # what the scale multiplies: the "operand", each step's "product" or the "total"
    # It is "native" where the tile takes the scales.
    scale_decode: DecodeConfig | None = None
    sub_bits: int = 0  # of each of a sub-scale's two factors, or 0 if it is one signed factor
    is_fused: bool = False  # the decoder itself subtracts and scales, in float32
    unit: float = 1.0  # what a decoded 1 stands for, which the scale takes on
    clear_tail: bool = False  # past the end of K, neither operand would decode to 0


class OperandConfig(NamedTuple):
    reader: ReaderConfig
    stage: StageConfig


class ScaledConfig(NamedTuple):
    format: str
    scale: torch.dtype


class TileConfig(NamedTuple):
    kind: str  # "dot", "unit" or "vecmat"
    rows: int
    cols: int
    depth: int
    product: torch.dtype
    total: torch.dtype
    precision: str
    promote_every: int | None  # how far along K fp8 sums may stay in the tensor cores' short accumulator
    promote_steps: bool  # each step starts from 0, and is added to the total in float32
    warp_split: int  # into how many dots a step is cut along K, one for each warp
    scaled: ScaledConfig | None  # for block-scaled instructions
    opaque_zeros: bool  # the first sums hide from ptxas that they are 0, or it would wait after every `wgmma`
    merges_scales: bool  # two scales may be multiplied first. E8M0's could leave float32's range
    run: int = 0  # K is reordered so that a thread holds so many neighbours


class EpilogueConfig(NamedTuple):
    dtype: torch.dtype
    activation: str | None
    sums_per_output: int
    alpha: ViewConfig | None
    bias: ViewConfig | None
    residual: ViewConfig | None
    out: ViewConfig
    function: Any = None
    pieces: int = 1  # a wide block is finished in column pieces, to save registers and shared memory
    descriptor: torch.dtype | None = None  # the dtype of the output's descriptor, if it has one


class GlobalConfig(NamedTuple):
    """The tile computes left @ right.T. With `swap` the left is the rhs, and the product is the transposed one."""

    left: OperandConfig
    right: OperandConfig
    tile: TileConfig
    swap: bool
    stages: int
    prefetch: bool
    epilogue: EpilogueConfig | None  # None under split-K, where the reduction has it
    offsets: torch.dtype


class BatchConfig(NamedTuple):
    block_m: int
    block_n: int
    rank: int  # of the batch; its sizes lead the kernel's `strides` argument
    split: bool = False
    by_columns: bool = False
    swizzle: int = 1
    partition: int = 1
    looped: bool = False
    flat_grid: bool = True
    flatten: bool = False  # fuse the loop over blocks with the K loop, so that loads run ahead across blocks
    specialize: bool = False
    dependent: bool = False  # it may start while the launch before it still runs
    bins: int = 0  # in which a grouped product's ids were sorted, if they were


class MatmulConfig(NamedTuple):
    name: str
    batch: BatchConfig
    block: GlobalConfig


class ReduceConfig(NamedTuple):
    name: str
    batch: BatchConfig
    epilogue: EpilogueConfig
    offsets: torch.dtype


class SortConfig(NamedTuple):
    name: str
    batch: BatchConfig  # `block_m` ids are sorted at a time
    rows: int  # in a block of the product


class UnpackConfig(NamedTuple):
    name: str
    batch: BatchConfig
    operand: OperandConfig
    out: ViewConfig


class QuantizeConfig(NamedTuple):
    name: str
    batch: BatchConfig
    x: ViewConfig
    codes: ViewConfig
    scale: ViewConfig
    top: float  # the largest value, and the magnitude of the smallest
    bottom: float
    mantissa: int | None  # of an 8-bit float; None for int8
    smallest_scale: float
    largest_scale: float
    largest_value: float  # of the dtype that is quantized


KernelConfig = MatmulConfig | ReduceConfig | SortConfig | UnpackConfig | QuantizeConfig


class Sizes(NamedTuple):
    """The sizes that a kernel takes at run time."""

    m: Any
    n: Any
    k: Any
    batches: Any
    splits: Any = 1
    slice_steps: Any = 0  # K steps in one split-K slice
