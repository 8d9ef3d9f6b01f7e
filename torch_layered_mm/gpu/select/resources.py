"""What a selection takes of a multiprocessor: its shared memory, and how many blocks share one."""

import math

from ...integers import cdiv
from ...quant.dtypes import FLOAT8S, HALVES
from ...quant.formats import Signed
from ..target.device import KIB, REGISTERS
from .dtypes import decodes_in_halves
from .selection import THIN, Selection, Tiled

RESIDENT_WARPS = 12  # enough on each multiprocessor to hide memory's latency
BYTES_IN_FLIGHT = 32 * KIB  # of the weight, likewise


def epilogue_pieces(selection: Selection) -> int:
    """In how many column pieces the epilogue runs. Triton can't cut a block that it shares among consumers."""
    algorithm, (rows, cols, _) = selection.algorithm, selection.block
    if not algorithm.tile.is_matrix or algorithm.reader.is_specialized or not selection.has_epilogue:
        return 1
    return max(1, min(cols // 64, rows * cols * selection.problem.out.dtype.itemsize // (32 * KIB)))


def block_count_of(m: int, selection: Selection) -> int:
    """Of the output."""
    problem = selection.problem
    return max(problem.busy_batches * cdiv(m, selection.block[0]) * cdiv(problem.n, selection.block[1]), 1)


def blocks_per_sm(selection: Selection) -> int:
    """How many blocks should share a multiprocessor."""
    device, weight = selection.device, selection.operands[0].side
    if selection.warp_split > 1:
        wanted = cdiv(8 if device.shared_bytes < 128 * KIB else RESIDENT_WARPS, selection.warps)
        return min(wanted, cdiv(block_count_of(1, selection), device.multiprocessors))
    if min(selection.block[:2]) <= THIN // 2:
        # The leanest decoder fits 128 registers, and so leaves room for a third more blocks.
        is_lean = isinstance(weight.format, Signed) and weight.bits == 4 and selection.scaling_of(weight) == "product"
        if is_lean and device.shared_bytes > 200 * KIB:
            return cdiv(RESIDENT_WARPS * 4 // 3, selection.warps)
        wanted = cdiv(RESIDENT_WARPS, selection.warps)
        if weight.format and (weight.format.sub or weight.word_bits < weight.bits):
            # Fewer blocks, rather than steps so short that a second plane is read in parts of sectors.
            step = sum(step_bytes(selection, operand) for operand in selection.operands) + 2 * KIB
            return max(1, min(wanted, device.shared_bytes // (2 * step + 2 * KIB)))
        return wanted
    if min(selection.block[:2]) <= THIN:
        return cdiv(RESIDENT_WARPS // 2, selection.warps)  # any more, and the partial sums outweigh the weights
    if selection.is_async and selection.dtypes.lhs in FLOAT8S and selection.warps == 4:
        return 2  # they take turns: one promotes its sums while the other multiplies
    if selection.feeds_wgmma_from_registers:
        return 1
    # A block that unpacks leaves the tensor cores idle meanwhile, for a neighbour to use.
    if not selection.algorithm.tile.is_matrix or not selection.converts:
        return 1
    return cdiv(RESIDENT_WARPS if selection.is_async else 8, selection.warps)


def max_registers(selection: Selection) -> int:
    """For each thread. A block leaves its neighbours their share, if it is lean enough to do without."""
    sides = [operand.side for operand in selection.operands]
    totals = 2 if any(selection.scaling_of(side) == "product" for side in sides) else 1
    sums = totals * math.prod(selection.block[:2]) * selection.warp_split
    is_small = sums <= 64 * selection.threads and selection.span <= 128
    in_halves = all(
        each.register in HALVES
        and (
            each.as_stored
            or decodes_in_halves(each.side, each.register, selection.scaling_of(each.side), selection.device)
        )
        for each in selection.operands
    )
    neighbours = blocks_per_sm(selection) if is_small and in_halves else 1
    return min(255, REGISTERS // (selection.threads * neighbours) // 8 * 8)


def resident_blocks(selection: Selection) -> int:
    """How many blocks are sure to fit a multiprocessor."""
    if not selection.device.capabilities.has_register_limit:
        return blocks_per_sm(selection)
    if selection.algorithm.reader.is_specialized:
        return 1
    by_registers = REGISTERS // (cdiv(max_registers(selection), 8) * 8 * selection.threads)
    return max(1, min(by_registers, (selection.device.shared_bytes + KIB) // (shared_bytes(selection) + KIB)))


def step_bytes(selection: Selection, operand: Tiled) -> int:
    values, format = operand.rows * selection.depth, operand.side.format
    sub_scales = cdiv(values, format.sub) * format.sub_dtype.itemsize if format and format.sub else 0
    return cdiv(values * operand.side.bits, 8) + sub_scales


def steps_in_flight(selection: Selection) -> int:
    """How many K steps lie in shared memory. Unless the dot reads there, one stage is in registers."""
    return (
        selection.stages
        if selection.is_async or selection.algorithm.reader.has_descriptors
        else max(1, selection.stages - 1)
    )


def shared_bytes(selection: Selection) -> int:
    """An estimate, kept a little above what Triton allocates. The launch checks the real figure."""
    loop = KIB
    for operand in selection.operands:
        beside = 0
        if selection.scaling_of(operand.side) in ("product", "operand", "native") or operand.side.zero:
            for layout in filter(None, (operand.side.scale, operand.side.zero)):
                rows, depth = (axis.covers for axis in layout.axes[-2:])
                rows = 1 if selection.problem.gathers_rows and operand.name == "lhs" else rows or operand.rows
                entries = cdiv(operand.rows, rows) * cdiv(selection.depth, depth or selection.depth)
                beside += max(4 * selection.threads, layout.dtype.itemsize * entries)
        loop += steps_in_flight(selection) * (step_bytes(selection, operand) + beside)
        stays_in_registers = (
            selection.device.capabilities.has_register_dot
            and selection.on_tensor_cores
            and not selection.is_async
            and operand.side.packed_axis == -1
        )
        stays_in_registers |= selection.feeds_wgmma_from_registers and operand == selection.operands[0]
        if selection.algorithm.tile.is_matrix and not operand.as_stored and not stays_in_registers:
            loop += operand.rows * selection.depth * operand.register.itemsize
    width = selection.dtypes.total.itemsize if not selection.has_epilogue else selection.problem.out.dtype.itemsize
    write = selection.block[0] * selection.block[1] * width // epilogue_pieces(selection)
    if width < 4 or not selection.algorithm.reader.is_specialized:
        write = min(write, 32 * KIB)
    if selection.swap and selection.is_async and selection.has_epilogue:  # the sums are transposed in one piece
        write = math.prod(selection.block[:2]) * selection.dtypes.total.itemsize
    return loop + write if selection.flatten or selection.algorithm.reader.is_specialized else max(loop, write)
