"""The batch layer: shares the output among PyTorch's threads, and walks each thread's part of it.

A strip is a block of rows of one matrix, and a unit is one tile of its columns. A thread takes a range of units. It
copies a strip's rows for itself, so threads never wait for each other and a thread's memory doesn't grow with M.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ...integers import cdiv
from ..config import ADDRESSES, BATCH_FIELDS, DEPTH, NO_MEMORY, PART, WeightConfig
from . import vecmat
from .builder import I32, I64, VOID, Builder, Value
from .readers import LINE, StageLayout
from .rows import record_bytes
from .tile import INSTRUCTION_SETS
from .views import TASK_FIELDS, Struct, call_at

STRIP_ROWS = (48, 256)  # enough to repay decoding the weight again for each strip
STRIP_BYTES = 4 << 20  # of the packed lhs, within those rows
BLOCK_COLUMNS = 1024  # for one row, or of a weight that is contiguous along N, which is then read in long lines
THREAD_WORK = 1 << 18  # the least that is worth a thread, in weights times (rows + 3)
PACKING = 28  # packing a row takes as long as decoding about half as many columns

_SHARED_FIELDS = ("call", "status", "rows", "strips", "tiles")


class Layers(NamedTuple):
    """The names of the functions that a task calls."""

    rows: str
    products: tuple[str, ...]  # if there are several: for one row, for two and so on, and the last for any more
    epilogue: str


def generate(name: str, config: WeightConfig, layers: Layers) -> Builder:
    b, isa = Builder(), INSTRUCTION_SETS[config.tile.instruction_set]
    _generate_worker(b, f"{name}_worker", config, layers)
    call = call_at(*b.function(name, 1))
    m, shared = call["m"], Struct(b.stack(8 * len(_SHARED_FIELDS)), _SHARED_FIELDS)
    with b.when(m > STRIP_ROWS[0], most := [most_rows(call, config)]):
        most[0] = _for_each_thread(call, most[0])
    rows = strip_height(m, most[0], config)
    strips, tiles = cdiv(m, rows), tile_count(call, config)
    shared["call"], shared["status"] = call.address, 0
    shared["rows"], shared["strips"], shared["tiles"] = rows, strips, tiles

    units, share = call["batches"] * strips * tiles, call["share"]
    with b.when(share.equals(0)):
        grain = cdiv(THREAD_WORK, isa.columns * call["k"] * (rows + 3))
        b.call("torch_parallel_for", I32, 0, units, grain, b.address_of(f"{name}_worker"), shared.address)
    with b.when(share > 0):
        first, last = (units * (share // PART + end) // (share % PART) for end in (0, 1))
        with b.when(first < last):
            b.call(f"{name}_worker", I64, first, last, shared.address)
    b.finish(shared["status"])
    return b


def tile_count(call: Struct, config: WeightConfig) -> Value:
    return cdiv(call["n"], INSTRUCTION_SETS[config.tile.instruction_set].columns)


def most_rows(call: Struct, config: WeightConfig) -> Value:
    b = call.address.b
    return b.minimum(b.maximum(STRIP_BYTES // _row_bytes(call, config), STRIP_ROWS[0]), STRIP_ROWS[1])


def _for_each_thread(call: Struct, most: Value) -> Value:
    """Threads that share a strip each pack its rows, and those that don't each decode the weight. Which is less?"""
    b, m = most.b, call["m"]
    b.call("torch_get_num_threads", I32, place := b.stack(4))
    threads = b.select(call["share"] > 0, 1, b.load(I32, place).to(I64))
    strips = cdiv(cdiv(m, most), threads) * threads
    return b.select(call["n"] * threads < PACKING * m, cdiv(m, strips), most)


def strip_height(m: Value, most: Value, config: WeightConfig) -> Value:
    """Cuts M evenly, into whole tiles of rows."""
    tile = INSTRUCTION_SETS[config.tile.instruction_set].rows
    return m.b.minimum(cdiv(cdiv(m, cdiv(m, most)), tile) * tile, m)


def _row_bytes(call: Struct, config: WeightConfig) -> Value:
    return cdiv(call["k"], DEPTH) * record_bytes(config.tile)


def _generate_worker(b: Builder, name: str, config: WeightConfig, layers: Layers) -> None:
    first_unit, last_unit, address = b.function(name, 3)
    shared = Struct(address, _SHARED_FIELDS)
    call, rows, strips, tiles = call_at(shared["call"]), shared["rows"], shared["strips"], shared["tiles"]
    with (
        working(shared, config) as (task, status),
        b.loop(first_unit // tiles, cdiv(last_unit, tiles), 1, status) as strip,
    ):
        find_matrices(call, task, strip // strips)
        first_row = strip % strips * rows
        task["first_row"], task["rows"] = first_row, b.minimum(rows, call["m"] - first_row)
        first = b.maximum(first_unit - strip * tiles, 0)
        compute_tiles(call, task, first, last_unit - strip * tiles, status, config, layers)


@contextmanager
def working(shared: Struct, config: WeightConfig) -> Iterator[tuple[Struct, list[Value]]]:
    """The rest of a worker, which gets a task with scratch memory, and a status to carry."""
    b = shared.address.b
    task, rows = Struct(b.stack(8 * len(TASK_FIELDS)), TASK_FIELDS), shared["rows"]
    packed_lhs = rows * _row_bytes(call_at(shared["call"]), config)
    stage, totals = StageLayout(config).size, 4 * b.maximum(rows * _block_columns(config), BLOCK_COLUMNS)

    scratch = b.call("malloc", I64, LINE + stage + totals + packed_lhs)
    status = [b.index(NO_MEMORY)]
    with b.when(scratch > 0, status):
        status[0], aligned = b.index(0), (scratch + LINE) & -LINE
        task["stage"], task["totals"], task["packed_lhs"] = aligned, aligned + stage, aligned + stage + totals
        yield task, status
        b.call("free", VOID, scratch)
    with b.when(status[0] > 0, rarely=True):
        b.set_bits(shared.place("status"), status[0])
    b.finish()


def _block_columns(config: WeightConfig) -> int:
    return INSTRUCTION_SETS[config.tile.instruction_set].columns if config.along_k else BLOCK_COLUMNS


def compute_tiles(
    call: Struct, task: Struct, first: Value, stop: Value, status: list[Value], config: WeightConfig, layers: Layers
) -> None:
    """The tiles [first, stop) of the task's strip. There is at least one."""
    b, width = first.b, INSTRUCTION_SETS[config.tile.instruction_set].columns
    b.call(layers.rows, I64, call.address, task.address)
    end, block = b.minimum(stop * width, call["n"]), b.index(_block_columns(config))
    if vecmat.serves(config):
        block = b.select(task["rows"].equals(1), BLOCK_COLUMNS, block)
    with b.loop(first * width, end, block, status) as column:
        task["first_column"], task["columns"] = column, b.minimum(block, end - column)
        for count, product in enumerate(layers.products, 1):
            with b.when(b.minimum(task["rows"], len(layers.products)).equals(count)):
                b.call(product, I64, call.address, task.address)
        status[0] |= b.call(layers.epilogue, I64, call.address, task.address)


def find_matrices(call: Struct, task: Struct, batch: Value) -> None:
    b, rank, rest = batch.b, call["batch_rank"], [batch]
    for name in ADDRESSES:
        task[name] = call[name]
    with b.when(rank > 0), b.loop(0, rank, carried=rest) as dim:
        axis = Struct(call.address + call.size + dim * 8 * len(BATCH_FIELDS), BATCH_FIELDS)
        index, rest[0] = rest[0] % axis["size"], rest[0] // axis["size"]
        for name in ADDRESSES:
            task[name] += index // axis[f"{name}_block"] * axis[f"{name}_stride"]
