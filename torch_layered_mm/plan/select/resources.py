"""What a selection takes of a multiprocessor: its shared memory, and how many blocks share one."""

import math

from ...integers import cdiv
from ..target.device import KIB
from .selection import THIN, Selection, Tiled

RESIDENT_WARPS = 12  # enough on each multiprocessor to hide memory's latency


def epilogue_pieces(selection: Selection) -> int:
    """In how many column pieces the epilogue runs. Triton can't cut a block that it shares among consumers."""
    if (
        not selection.algorithm.tile.is_matrix
        or selection.algorithm.reader.is_specialized
        or not selection.has_epilogue
    ):
        return 1
    return max(
        1,
        min(
            selection.block[1] // 64,
            selection.block[0] * selection.block[1] * selection.problem.out.dtype.itemsize // (32 * KIB),
        ),
    )


def blocks_per_sm(selection: Selection) -> int:
    """How many blocks should share a multiprocessor."""
    if min(selection.block[:2]) <= THIN // 2:
        return cdiv(RESIDENT_WARPS, selection.warps)
    if min(selection.block[:2]) <= THIN:
        return cdiv(RESIDENT_WARPS // 2, selection.warps)  # any more, and the partial sums outweigh the weights
    # A block that unpacks leaves the tensor cores idle meanwhile, for a neighbour to use.
    if not selection.algorithm.tile.is_matrix or not selection.converts:
        return 1
    return cdiv(RESIDENT_WARPS if selection.is_async else 8, selection.warps)


def step_bytes(selection: Selection, operand: Tiled) -> int:
    return cdiv(operand.rows * selection.depth * operand.side.bits, 8)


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
        if selection.scaling_of(operand.side) in ("product", "operand") or operand.side.zero:
            for layout in filter(None, (operand.side.scale, operand.side.zero)):
                tile = zip((operand.rows, selection.depth), layout.axes[-2:], strict=True)
                entries = math.prod(cdiv(size, axis.covers or size) for size, axis in tile)
                beside += max(4 * selection.threads, layout.dtype.itemsize * entries)
        loop += steps_in_flight(selection) * (step_bytes(selection, operand) + beside)
        stays_in_registers = (
            selection.device.capabilities.has_register_dot
            and selection.on_tensor_cores
            and not selection.is_async
            and operand.side.packed_axis == -1
        )
        if selection.algorithm.tile.is_matrix and not operand.as_stored and not stays_in_registers:
            loop += operand.rows * selection.depth * operand.register.itemsize
    width = selection.dtypes.total.itemsize if not selection.has_epilogue else selection.problem.out.dtype.itemsize
    write = selection.block[0] * selection.block[1] * width // epilogue_pieces(selection)
    if width < 4 or not selection.algorithm.reader.is_specialized:
        write = min(write, 32 * KIB)
    return loop + write if selection.flatten or selection.algorithm.reader.is_specialized else max(loop, write)
