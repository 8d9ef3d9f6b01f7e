"""Chooses between a generated kernel and PyTorch's operations for a CPU call, and configures the kernel."""

import math
from typing import NamedTuple

import torch

from ..call.call import Call, CheckedCall
from ..integers import cdiv
from ..problem.describe import describe
from ..problem.problem import Layout, OperandLayout, Problem
from ..quant.dtypes import FLOAT8S, HALVES, dtype_name
from ..quant.formats import Float, Format
from ..quant.operand import Operand
from ..quant.scales import SCALE_KINDS
from .config import DEPTH, EpilogueConfig, KernelConfig, RowsConfig, TileConfig, ViewConfig, WeightConfig
from .processor import Processor

MIN_SPAN = 16  # shorter sums don't repay scaling each of them
MIN_DENSE_COLUMNS = 16  # with fewer, most lanes would idle
MAX_DECODED_VALUES = 2**24  # of an lhs that is decoded before the kernel runs
# x86's BLAS copies a large float32 weight as soon as there are a few rows, which only many rows repay.
FLOAT32_ROWS, MIN_FLOAT32_WEIGHTS = range(4, 33), 2**19
HALF_ROWS = range(1, 9)  # memory bounds these, whatever instructions PyTorch has

_ANY_ROWS = range(1, 2**63 - 1)
_DENSE_FORMATS = {
    dtype: Float(dtype_name(dtype), 8 * dtype.itemsize, dtype) for dtype in (torch.float32, *HALVES, *FLOAT8S)
}


class NoKernelError(Exception):
    """Says why PyTorch's operations serve."""


class CpuPlan(NamedTuple):
    """The kernel for a problem. Only its `m` may differ from the call's."""

    problem: Problem  # as the kernel sees it
    kernel: KernelConfig
    in_float32: KernelConfig  # computes the outputs that integers couldn't hold
    reason: str  # for the multiplicand
    transposed: bool  # the lhs is the weight. The kernel writes float32 sums, and PyTorch applies the epilogue
    decodes_lhs: bool  # PyTorch decodes the lhs to float32 first
    rows: range  # the values of M that it is for, or of an expert's share of the ids
    otherwise: str  # why PyTorch takes the others

    @property
    def m(self) -> int:
        return cdiv(self.problem.m, self.problem.batches) if self.problem.gathers_rows else self.problem.m


def plan(call: Call, checked: CheckedCall, processor: Processor) -> CpuPlan:
    """Raises `NoKernelError` where there is none."""
    if not processor.instruction_sets:
        raise NoKernelError(processor.objection)
    sizes = (math.prod(checked.batch), checked.m, checked.n, checked.k)
    if checked.sum_dtype != torch.float32:
        raise NoKernelError(f"the kernels sum in float32, and this product sums in {dtype_name(checked.sum_dtype)}")
    if 0 in sizes:
        raise NoKernelError("there is nothing to multiply")
    problem = describe(call, checked)
    transposed = problem.lhs.format is not None and problem.rhs.format is None
    if problem.gathers_rows and problem.lhs.format and (transposed or not _reads_codes(problem.lhs)):
        raise NoKernelError("the grouped kernel takes a quantized lhs only as 8-bit codes beside quantized experts")
    if transposed:
        problem = _transposed(problem)
    decodes_lhs = problem.lhs.format is not None and not _reads_codes(problem.lhs)
    if decodes_lhs:
        problem = describe(_with_decoded_lhs(call, checked), checked)

    format, isa = problem.rhs.format or _DENSE_FORMATS[problem.rhs.data.dtype], processor.instruction_sets[0]
    tile, reason = _choose_tile(problem, format, isa, "ieee" if decodes_lhs else checked.strategy.precision)
    kernel, exact = _configure(problem, tile), _configure(problem, TileConfig(isa, format, torch.float32, DEPTH))
    rows, otherwise = _rows_of(problem, processor, decodes_lhs)
    rows = _ANY_ROWS if checked.strategy.batch_invariant else rows
    return CpuPlan(problem, kernel, exact, reason, transposed, decodes_lhs, rows, otherwise)


def _transposed(problem: Problem) -> Problem:
    """With the operands swapped, and no epilogue."""
    out = Layout.contiguous(torch.float32, (*problem.batch, problem.n, problem.m))
    return Problem(problem.batch, problem.n, problem.m, problem.k, problem.rhs, problem.lhs, out, out.dtype, out.dtype)


def _with_decoded_lhs(call: Call, checked: CheckedCall) -> Call:
    shape = (*call.lhs.data.shape[:-2], checked.m, checked.k)[-call.lhs.data.dim() :]
    return call._replace(lhs=Operand(torch.empty(shape, dtype=torch.float32, device="meta")))


def _reads_codes(lhs: OperandLayout) -> bool:
    """Whether the kernel decodes this lhs itself: a number in each byte, and a scale for each span."""
    assert lhs.format is not None
    is_plain = lhs.format.bits == 8 and lhs.format.dtype is not None and lhs.data.dtype.itemsize == 1
    return is_plain and math.gcd(lhs.group, DEPTH) >= MIN_SPAN


def _choose_tile(problem: Problem, format: Format, isa: str, precision: str | None) -> tuple[TileConfig, str]:
    from .kernels.stage import as_integers
    from .kernels.tile import INSTRUCTION_SETS

    lhs, integers = problem.lhs, as_integers(format)
    span = math.gcd(DEPTH, problem.rhs.group, lhs.group, format.sub and problem.rhs.others["sub_scale"].axes[-1].covers)
    if integers is None:
        multiplicand, reason = torch.float32, f"{format.name} values are not small integers"
    elif span < MIN_SPAN:
        multiplicand, reason = torch.float32, f"the scales change after fewer than {MIN_SPAN} values of K"
    elif lhs.format is not None:
        multiplicand = torch.int8 if lhs.format.is_integer else torch.float32
        reason = f"the other operand holds {lhs.format.name} codes"
    elif precision is not None:
        multiplicand = {"int16": torch.int16, "int8": torch.int8}.get(precision, torch.float32)
        reason = f"precision={precision}"
    elif lhs.data.dtype in HALVES:
        multiplicand, reason = torch.int16, "the default for 16-bit activations; precision=ieee rounds nothing"
    else:
        multiplicand, reason = torch.float32, f"{lhs.label} is rounded only with precision=int16 or int8"
    if multiplicand == torch.int8 and integers and integers.top > 63 and INSTRUCTION_SETS[isa].int8.is_narrow:
        multiplicand, reason = torch.int16, f"{reason}, but {isa}'s products of bytes would saturate on {format.name}"
    span = DEPTH if multiplicand == torch.float32 else span
    return TileConfig(isa, format, multiplicand, span, multiplicand == torch.int8 and lhs.format is not None), reason


def _rows_of(problem: Problem, processor: Processor, decodes_lhs: bool) -> tuple[range, str]:
    dtype = problem.rhs.data.dtype
    if decodes_lhs:
        most = MAX_DECODED_VALUES // (problem.k * problem.batches)
        return range(1, most + 1), f"a decoded copy of the lhs would exceed {MAX_DECODED_VALUES} values"
    if problem.rhs.format is not None:
        return _ANY_ROWS, ""
    if problem.n < MIN_DENSE_COLUMNS:
        return range(0), f"a dense product with N below {MIN_DENSE_COLUMNS} would leave most of a vector idle"
    if dtype == torch.float32 and problem.gathers_rows:
        return range(1, FLOAT32_ROWS.stop), "PyTorch's own float32 product is as fast with this many rows an expert"
    if dtype == torch.float32:
        is_a_layer = problem.rhs.data.axes[-1].stride == 1 and problem.n * problem.k >= MIN_FLOAT32_WEIGHTS
        rows = FLOAT32_ROWS if is_a_layer and "avx2" in processor.features else range(0)
        return rows, "PyTorch's own float32 product is as fast at this size"
    if processor.multiplies(dtype):
        return HALF_ROWS, f"this processor has {dtype_name(dtype)} instructions, which PyTorch uses"
    return _ANY_ROWS, ""


def _configure(problem: Problem, tile: TileConfig) -> KernelConfig:
    layouts = problem.layouts()
    if problem.lhs.format and problem.lhs.format.dtype:
        layouts["lhs"] = layouts["lhs"]._replace(dtype=problem.lhs.format.dtype)
    views = {name: _view(name, layout) for name, layout in layouts.items()}
    out = ViewConfig("out", problem.out.dtype, (1, 1), (False, True))
    ragged = problem.k * tile.word_bits % 32 != 0 and not tile.is_integer
    factors = map(views.get, ("rhs_scale", "rhs_zero", "rhs_sub_scale"))
    return KernelConfig(
        RowsConfig(tile, views["lhs"], views.get("lhs_scale"), problem.gathers_rows),
        WeightConfig(tile, *_reader(problem, tile.format), ragged, *factors),
        EpilogueConfig(
            tile.instruction_set, views.get("alpha"), views.get("bias"), problem.activation, views.get("residual"),
            out, reports_overflow=tile.is_integer, gathered=problem.gathers_rows,
        ),
        problem.grouping.ids if problem.grouping else None,
    )  # fmt: skip


def _view(name: str, layout: Layout) -> ViewConfig:
    dtype = SCALE_KINDS[layout.dtype].dtype if name in ("lhs_scale", "rhs_scale") else layout.dtype
    rows, columns = layout.axes[-2:]
    return ViewConfig(name, dtype, (rows.covers, columns.covers), (rows.stride == 1, columns.stride == 1))


def _reader(problem: Problem, format: Format) -> tuple[bool, tuple[int, ...]]:
    """Whether the weight is read along K, and if not, the bits that each column has in a line of each plane."""
    planes = [plane.axes[-2:] for plane in (problem.rhs.loaded, problem.rhs.loaded_high) if plane]
    if all(columns.covers == 1 and (depth.stride == 1 or problem.k <= depth.covers) for columns, depth in planes):
        return True, (0,) * len(planes)
    if all(columns.stride == 1 or problem.n <= columns.covers for columns, _ in planes):
        return False, tuple(
            depth.covers * bits for (_, depth), bits in zip(planes, format.planes.values(), strict=True)
        )
    raise NoKernelError("the weight is contiguous neither along N, nor along K with its values packed that way")
