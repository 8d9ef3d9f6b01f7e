"""Each layer's judgement of a selection. A refusal gives the reason and a choice that would work."""

import math

import torch

from ...call.strategy import Strategy
from ...errors import InvalidConfigError, LineSizeError, UnavailableError
from ...problem.lines import line, problem_line, smallest_tile
from ...problem.problem import ALIGNMENT, WHOLE
from ..target import compiler_faults
from .hypercube import grid
from .knobs import check_knobs
from .refusal import Refusal
from .resources import shared_bytes
from .selection import Selection, Tiled

# Past these the compiler runs for minutes, and the kernel would spill anyway.
MAX_OUTPUTS_PER_THREAD = 256
MAX_VALUES_PER_THREAD = 512
MAX_UNIT_PRODUCTS_PER_THREAD = 1024
MAX_FMAS_PER_THREAD = 8192
MAX_DESCRIPTOR_BOX = 256


def validate(selection: Selection, forced: Strategy) -> None:
    check_knobs(selection, forced)
    check_stage(selection, forced)
    check_tile(selection, forced)
    check_global(selection, forced)
    selection.options.check(selection.algorithm, selection.device, forced)
    check_batch(selection, forced)
    if selection.risks_wgmma_fault:  # no `Refusal`, or `auto` would give this block to a tile without tensor cores
        raise UnavailableError(
            f"strategy: {_block(selection.block)} with warps={selection.warps} can give wrong results on "
            f"{selection.device.name}. {compiler_faults.WGMMA_FROM_REGISTERS}; use warps=2 and a small block, "
            "leave the block and multi_row out, or use Triton 3.9"
        )


def _block(sizes: tuple[int, ...]) -> str:
    return "block=" + "x".join(map(str, sizes))


def smallest_depth(selection: Selection) -> int:
    if selection.algorithm.reader.has_descriptors:  # a descriptor moves 16 bytes or more
        return max(32, *(128 // operand.side.word_bits for operand in selection.operands))
    return _instruction_depth(selection)


def _instruction_depth(selection: Selection) -> int:
    if not selection.algorithm.tile.is_matrix:
        return 1
    if selection.dtypes.is_scaled:
        return 128
    unpacks = selection.converts and selection.on_tensor_cores
    is_deep = selection.dtypes.on_codes or (unpacks and compiler_faults.SHALLOW_UNPACKED_DOT.applies(selection.device))
    return (32 if is_deep else 16) * selection.warp_split


def check_tile(selection: Selection, forced: Strategy) -> None:
    device, algorithm, (rows, cols, depth) = selection.device, selection.algorithm, selection.block
    if selection.threads > 1024:
        raise Refusal(UnavailableError, f"warps={selection.warps} exceeds 1024 threads on {device.name}; use warps=8")
    if algorithm.tile.is_matrix:
        if not device.multiplies(selection.dtypes.lhs) and not selection.dtypes.is_scaled:
            raise Refusal(
                UnavailableError,
                f"{algorithm.name} needs matrix instructions for {selection.dtypes.lhs}, which "
                f"{device.name} lacks; use double_unit",
            )
        if (
            selection.dtypes.lhs == torch.float64
            and selection.converts
            and compiler_faults.FLOAT64_FROM_NARROW.applies(device)
        ):
            raise Refusal(UnavailableError, f"{compiler_faults.FLOAT64_FROM_NARROW}; use double_unit")
        if selection.precision == "tf32" and not device.capabilities.has_tf32:
            raise Refusal(UnavailableError, f"{device.name} has no TF32; use precision=ieee")
        if depth < (least := _instruction_depth(selection)):
            raise Refusal(
                InvalidConfigError,
                f"{_block(selection.block)} is too shallow for the matrix instructions of these operands; "
                f"use {_block((rows, cols, least))}",
            )
    elif forced.precision not in (None, "ieee"):
        raise Refusal(
            InvalidConfigError,
            f"precision={forced.precision} is for tensor cores, not {algorithm.name}; use double_buffering",
        )
    if algorithm.tile.is_vector and smallest_tile(selection.problem, "lhs")[0] > 1:
        if smallest_tile(selection.problem, "rhs")[0] > 1 or selection.problem.sums_per_output > 1:
            raise Refusal(
                LineSizeError,
                f"{algorithm.name} takes one row or column at a time, and packing along the free axis "
                "(or swiglu) ties them together on both sides; use double_unit",
            )
    if algorithm.tile.is_vector and selection.operands[1].rows != 1:
        raise Refusal(
            InvalidConfigError,
            f"{algorithm.name} needs a block of one row (with x_swap) or one column (without), not "
            f"{_block(selection.block)}; use {_block((1, cols, depth))} and leave x_swap out, or use double_buffering",
        )
    if cols < selection.problem.sums_per_output and selection.has_epilogue:
        raise Refusal(
            InvalidConfigError, f"swiglu pairs columns, and N is 1 in the block; use {_block((rows, 2, depth))}"
        )

    limits = [
        ("outputs", rows * cols * selection.warp_split, MAX_OUTPUTS_PER_THREAD),
        ("values", (rows + cols) * depth, MAX_VALUES_PER_THREAD),
    ]
    if not selection.on_tensor_cores:
        most = MAX_FMAS_PER_THREAD if algorithm.tile.is_matrix else MAX_UNIT_PRODUCTS_PER_THREAD
        limits.append(("products", rows * cols * depth, most))
    for what, count, limit in limits:
        if count > limit * selection.threads:
            raise Refusal(
                InvalidConfigError,
                f"{_block(selection.block)} with warps={selection.warps} gives each thread "
                f"{count // selection.threads} {what}, and the limit is {limit}; use more warps or a smaller block",
            )


def check_stage(selection: Selection, forced: Strategy) -> None:
    problem, block = selection.problem, list(selection.block)
    for index, name in enumerate(("lhs", "rhs")):
        rows, depth = smallest_tile(problem, name)
        block[index], block[2] = max(block[index], rows), max(block[2], depth)
        if tuple(block) != selection.block:
            block[2] = max(block[2], _instruction_depth(selection))
            size, quants = problem_line(problem, name).size, problem.side(name).num_quants
            raise Refusal(
                LineSizeError,
                f"{_block(selection.block)} cuts a line of {name}, whose view line size is {size * quants} "
                f"({size} x {quants} values a word); use {_block(tuple(block))}",
            )
    if forced.x_scaling == "product" and any(x.format and x.format.has_offset for x in (problem.lhs, problem.rhs)):
        raise Refusal(InvalidConfigError, "x_scaling=product would scale an offset too; leave it out")
    groups = [side.group for side in (problem.lhs, problem.rhs) if side.group]
    if forced.x_scaling and not groups:
        raise Refusal(
            InvalidConfigError, "x_scaling is for scales that change along K, and there are none; leave it out"
        )
    if forced.x_scaling == "product" and not any(group % max(selection.span, 1) == 0 for group in groups):
        raise Refusal(
            InvalidConfigError,
            f"x_scaling needs K steps of {selection.depth} that lie inside a scale group; leave it out",
        )


def uneven_operand(selection: Selection) -> tuple[str, int] | None:
    """The first operand whose lines in one K step don't divide among the threads, with their number."""
    for operand in selection.operands:
        values = problem_line(selection.problem, operand.name).size * operand.side.num_quants
        lines = operand.rows * selection.depth // values
        if lines == 0 or lines % selection.threads:
            return operand.name, lines
    return None


def check_global(selection: Selection, forced: Strategy) -> None:
    algorithm, device = selection.algorithm, selection.device
    if objection := algorithm.objection_to(selection.stages):
        raise Refusal(InvalidConfigError, objection)
    if selection.precompute and (algorithm.reader.has_descriptors or selection.problem.writer):
        raise Refusal(InvalidConfigError, "this reader has no pointers to precompute; use loading_precompute=never")
    if selection.options.is_strict and (uneven := uneven_operand(selection)):
        raise Refusal(
            InvalidConfigError,
            f"reader_mode=strict, and the {uneven[1]} lines of {uneven[0]} in {_block(selection.block)} "
            f"don't divide among {selection.threads} threads; use reader_mode=relaxed, fewer warps or a larger block",
        )
    if algorithm.reader.has_descriptors:
        _check_descriptors(selection)
    if algorithm.reader.is_specialized:
        _check_specialized(selection)
    if shared_bytes(selection) > device.shared_bytes:
        raise Refusal(
            UnavailableError,
            f"{_block(selection.block)} with stages={selection.stages} needs about {shared_bytes(selection)} "
            f"bytes of shared memory, and {device.name} has {device.shared_bytes}; use fewer stages or a smaller "
            "block, or leave them out",
        )


def _check_descriptors(selection: Selection) -> None:
    name, problem = selection.algorithm.name, selection.problem
    if not selection.device.capabilities.has_descriptors:
        raise Refusal(
            UnavailableError,
            f"{name} needs the tensor memory accelerator of sm90 and later, which {selection.device.name} "
            "lacks; use double_buffering",
        )
    if problem.writer or problem.grouping or problem.k == 0:
        cause = "a virtual operand" if problem.writer else "an expert's rows" if problem.grouping else "K = 0"
        raise Refusal(InvalidConfigError, f"{name} has no descriptor for {cause}; use double_buffering")
    if max(selection.block) > MAX_DESCRIPTOR_BOX:
        raise Refusal(
            InvalidConfigError,
            f"{name} moves at most {MAX_DESCRIPTOR_BOX} along an axis, less than {_block(selection.block)}; "
            f"use {_block(tuple(min(size, MAX_DESCRIPTOR_BOX) for size in selection.block))}",
        )
    for operand in selection.operands:
        if fault := _descriptor_fault(selection, operand):
            raise Refusal(LineSizeError, f"{name} can't describe {operand.name}: {fault}; use double_buffering")


def _descriptor_fault(selection: Selection, operand: Tiled) -> str | None:
    layout, shape = operand.side.loaded, selection.problem.shape(operand.name)
    inner, width = line(layout, shape).axis, layout.dtype.itemsize
    if inner is None:
        return "neither of its last two axes is contiguous"
    if len(shape) > 3 and any(axis != WHOLE for axis in layout.axes[:-2]):
        return "its batch dimensions don't merge into one"
    outer = [(layout.axes[axis], shape[axis]) for axis in range(-len(shape), 0) if axis != inner]
    if any(0 < axis.covers < size and axis.stride < shape[inner] // layout.axes[inner].covers for axis, size in outer):
        return "its rows overlap in memory"
    if math.gcd(layout.alignment, *(axis.stride * width for axis, _ in outer)) % ALIGNMENT:
        return f"its address and strides are not all multiples of {ALIGNMENT} bytes"
    if (operand.rows if inner == -2 else selection.depth) // layout.axes[inner].covers * width < ALIGNMENT:
        return f"{_block(selection.block)} holds under {ALIGNMENT} bytes of its contiguous axis"
    return None


def _check_specialized(selection: Selection) -> None:
    device, (left, right) = selection.device, selection.operands
    if selection.cube_count != "sm" or not selection.has_epilogue:
        raise Refusal(InvalidConfigError, "specialized is persistent over all of K; use cube_count=sm and split_k=1")
    if selection.converts:
        raise Refusal(
            InvalidConfigError,
            "specialized hands data to the tensor cores as it is stored, and this must be unpacked or "
            "converted; use double_buffering, or x_unpack=true for a quantized operand",
        )
    if not device.capabilities.specializes_warps:
        return
    if not selection.on_tensor_cores or selection.dtypes.lhs == torch.float64:
        raise Refusal(UnavailableError, f"specialized has no true {selection.dtypes.lhs}; use tma")
    if selection.warps != 4 and (compiler_faults.SPECIALIZED_WARPS.applies(device) or selection.warps < 4):
        raise Refusal(UnavailableError, f"{compiler_faults.SPECIALIZED_WARPS}; use warps=4")
    if left.rows not in (128, 256) or right.rows < 16:
        raise Refusal(
            InvalidConfigError,
            f"specialized shares 128 or 256 rows among its consumers, and {_block(selection.block)} doesn't "
            f"suit; use {_block((128, 128, selection.depth))}",
        )
    if any(axis != WHOLE for axis in left.side.data.axes[:-2]) and compiler_faults.SPECIALIZED_BATCHES.applies(device):
        raise Refusal(UnavailableError, f"{compiler_faults.SPECIALIZED_BATCHES}; use tma")
    along_k = all(problem_line(selection.problem, name).axis == -1 for name in ("lhs", "rhs"))
    if not along_k and left.register.itemsize != 2 and compiler_faults.SPECIALIZED_TRANSPOSES.applies(device):
        raise Refusal(UnavailableError, f"{compiler_faults.SPECIALIZED_TRANSPOSES}; use tma")
    if selection.problem.sums_per_output > 1 and compiler_faults.SPECIALIZED_SWIGLU.applies(device):
        raise Refusal(UnavailableError, f"{compiler_faults.SPECIALIZED_SWIGLU}; use tma")


def check_batch(selection: Selection, forced: Strategy) -> None:
    if forced.swizzle and not selection.order.startswith("swizzle"):
        raise Refusal(
            InvalidConfigError, f"order={selection.order} has no swizzle; use order=swizzle_{selection.order}"
        )
    if not selection.problem.is_empty:
        grid(selection)  # which refuses what CUDA can't launch
