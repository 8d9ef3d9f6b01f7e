"""The batch layer of a grouped product: a block is an expert, some of the rows whose id it is, and a first column.

The grid has a slot for each block of rows that there could be, so the host needn't see the ids. With E experts, the
ids out of range belong to expert E, whose rows are zeros, and a slot of any later expert is idle.
"""

import triton
import triton.language as tl

from ..select import hypercube

UNSORTED_IDS = tl.constexpr(hypercube.UNSORTED_IDS)


@triton.jit
def experts_at(ids: tl.tensor, rows: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    given = tl.load(ids + rows, mask=rows < sizes.m, other=0)
    expert = tl.where((given >= 0) & (given < sizes.batches), given, sizes.batches).to(tl.int32)
    return tl.where(rows < sizes.m, expert, sizes.batches + 1)


@triton.jit
def among_few(ids: tl.tensor, slot: tl.tensor, sizes: tl.tuple, ROWS: tl.constexpr) -> tl.tuple:
    """The slot's expert and rows. Slot i starts at row i, unless an earlier slot has room for that row."""
    lanes = tl.arange(0, UNSORTED_IDS)
    expert = experts_at(ids, slot, sizes)
    is_same = experts_at(ids, lanes, sizes) == expert
    # Two counts in one sum: of the expert's rows before this one, and of all.
    counts = tl.sum(tl.where(is_same, tl.where(lanes < slot, 257, 256), 0))
    earlier, later = counts % 256, counts // 256 - counts % 256
    bits = tl.sum((is_same & (lanes >= slot)).to(tl.int64) << lanes.to(tl.int64))

    # Row r of the block is the lowest bit that is left once r have been cleared.
    index = tl.arange(0, ROWS)
    left = tl.zeros((ROWS,), tl.int64) + bits
    for cleared in range(1, tl.minimum(later, ROWS)):
        left = tl.where(index >= cleared, left & (left - 1), left)
    lowest = ((left & -left).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 0xFF) - 127
    return tl.where(earlier % ROWS == 0, expert, sizes.batches + 1), tl.where(index < later, lowest, sizes.m)


@triton.jit
def among_sorted(
    starts: tl.tensor, order: tl.tensor, slot: tl.tensor, sizes: tl.tuple, ROWS: tl.constexpr, BINS: tl.constexpr
) -> tl.tuple:
    """The same from what `place` wrote."""
    expert = tl.sum((tl.load(starts + BINS + tl.arange(0, BINS)) <= slot).to(tl.int32)) - 1
    own = tl.minimum(expert, sizes.batches)
    places = tl.load(starts + own) + (slot - tl.load(starts + BINS + own)) * ROWS + tl.arange(0, ROWS)
    is_own = (places < tl.load(starts + own + 1)) & (expert == own)
    return expert, tl.load(order + places, mask=is_own, other=sizes.m)


@triton.jit
def _own_chunks(sizes: tl.tuple, CHUNK: tl.constexpr) -> tl.tuple:
    """The chunks [first, stop) that this program sorts."""
    chunks = tl.cdiv(sizes.m, CHUNK)
    share = tl.cdiv(chunks, tl.num_programs(0))
    return tl.program_id(0) * share, tl.minimum((tl.program_id(0) + 1) * share, chunks)


@triton.jit
def count(ids: tl.tensor, counts: tl.tensor, sizes: tl.tuple, CHUNK: tl.constexpr, BINS: tl.constexpr) -> None:
    """How many of this program's rows each expert has."""
    first, stop = _own_chunks(sizes, CHUNK)
    total = tl.zeros((BINS,), tl.int32)
    for chunk in range(first, stop):
        total += tl.histogram(experts_at(ids, chunk * CHUNK + tl.arange(0, CHUNK), sizes), BINS)
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), total)


@triton.jit
def place(
    ids: tl.tensor,
    counts: tl.tensor,
    starts: tl.tensor,
    order: tl.tensor,
    sizes: tl.tuple,
    CHUNK: tl.constexpr,
    BINS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A stable counting sort. `starts` gets each expert's first place in `order`, and then each one's first slot."""
    bins, lanes = tl.arange(0, BINS), tl.arange(0, CHUNK)
    total = tl.zeros((BINS,), tl.int32)
    earlier = total
    for first_program in range(0, tl.num_programs(0), 8):
        programs = first_program + tl.arange(0, 8)[:, None]
        is_real = (programs < tl.num_programs(0)) & (bins <= sizes.batches)[None, :]
        theirs = tl.load(counts + programs * BINS + bins[None, :], mask=is_real, other=0)
        total += tl.sum(theirs, 0)
        earlier += tl.sum(tl.where(programs < tl.program_id(0), theirs, 0), 0)
    firsts, slots = tl.cumsum(total, 0) - total, tl.cdiv(total, ROWS)
    if tl.program_id(0) == 0:
        tl.store(starts + bins, firsts)
        tl.store(starts + BINS + bins, tl.cumsum(slots, 0) - slots)

    free = firsts + earlier
    first, stop = _own_chunks(sizes, CHUNK)
    for chunk in range(first, stop):
        experts = experts_at(ids, chunk * CHUNK + lanes, sizes)
        here, keys = tl.histogram(experts, BINS), tl.sort(experts * CHUNK + lanes)
        places = tl.gather(free - (tl.cumsum(here, 0) - here), keys // CHUNK, 0) + lanes
        tl.store(order + places, chunk * CHUNK + keys % CHUNK, mask=keys // CHUNK <= sizes.batches)
        free += here
