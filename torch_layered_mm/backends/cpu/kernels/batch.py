"""The batch layer: shares the output among PyTorch's threads, and walks each thread's part of it.

A strip is a block of rows of one matrix, and a unit is one tile of its columns. A thread takes a range of units. It
copies a strip's rows for itself, so threads never wait for each other and a thread's memory doesn't grow with M.
"""

from typing import NamedTuple

from ....integers import cdiv
from ..config import ADDRESSES, BATCH_FIELDS, DEPTH, NO_MEMORY, WeightConfig
from .builder import I32, I64, VOID, Builder, Value
from .readers import LINE, StageLayout
from .rows import record_bytes
from .tile import INSTRUCTION_SETS
from .views import TASK_FIELDS, Struct, call_at

STRIP_ROWS = (48, 256)  # enough to repay decoding the weight again for each strip
STRIP_BYTES = 4 << 20  # of records, within those rows
BLOCK_COLUMNS = 1024  # of a weight that is contiguous along N, which is then read in long lines
THREAD_WORK = 1 << 18  # the least that is worth a thread, in weights times (rows + 3)

_SHARED_FIELDS = ("call", "status", "rows", "strips", "tiles")


class Layers(NamedTuple):
    """The names of the functions that a task calls."""

    rows: str
    product: str
    epilogue: str


def generate(name: str, config: WeightConfig, layers: Layers) -> Builder:
    b, isa = Builder(), INSTRUCTION_SETS[config.tile.instruction_set]
    _generate_worker(b, f"{name}_worker", config, layers)
    call = call_at(*b.function(name, 1))
    m, shared = call["m"], Struct(b.stack(8 * len(_SHARED_FIELDS)), _SHARED_FIELDS)
    most_rows = b.minimum(b.maximum(STRIP_BYTES // _row_bytes(call, config), STRIP_ROWS[0]), STRIP_ROWS[1])
    rows = b.minimum(cdiv(cdiv(m, cdiv(m, most_rows)), isa.rows) * isa.rows, m)
    strips, tiles = cdiv(m, rows), cdiv(call["n"], isa.columns)
    shared["call"], shared["status"] = call.address, 0
    shared["rows"], shared["strips"], shared["tiles"] = rows, strips, tiles

    units = call["batches"] * strips * tiles
    grain = b.select(call["one_thread"] > 0, units, cdiv(THREAD_WORK, isa.columns * call["k"] * (rows + 3)))
    b.call("torch_parallel_for", I32, 0, units, grain, b.address_of(f"{name}_worker"), shared.address)
    b.finish(shared["status"])
    return b


def _row_bytes(call: Struct, config: WeightConfig) -> Value:
    return cdiv(call["k"], DEPTH) * record_bytes(config.tile)


def _generate_worker(b: Builder, name: str, config: WeightConfig, layers: Layers) -> None:
    width = INSTRUCTION_SETS[config.tile.instruction_set].columns
    first_unit, last_unit, address = b.function(name, 3)
    shared, task = Struct(address, _SHARED_FIELDS), Struct(b.stack(8 * len(TASK_FIELDS)), TASK_FIELDS)
    call, rows, strips, tiles = call_at(shared["call"]), shared["rows"], shared["strips"], shared["tiles"]
    records = rows * _row_bytes(call, config)
    block = b.index(width if config.along_k else BLOCK_COLUMNS)
    stage, totals = StageLayout(config).size, 4 * rows * block

    scratch = b.call("malloc", I64, LINE + stage + totals + records)
    status = [b.index(NO_MEMORY)]
    with b.when(scratch > 0, status):
        status[0], aligned = b.index(0), (scratch + LINE) & -LINE
        task["stage"], task["totals"], task["records"] = aligned, aligned + stage, aligned + stage + totals
        with b.loop(first_unit // tiles, cdiv(last_unit, tiles), carried=status) as strip:
            _find_matrices(call, task, strip // strips)
            first_row = strip % strips * rows
            task["first_row"], task["rows"] = first_row, b.minimum(rows, call["m"] - first_row)
            b.call(layers.rows, I64, call.address, task.address)
            first = b.maximum(first_unit - strip * tiles, 0) * width
            stop = b.minimum((last_unit - strip * tiles) * width, call["n"])
            with b.loop(first, stop, block, status) as column:
                task["first_column"], task["columns"] = column, b.minimum(block, stop - column)
                b.call(layers.product, I64, call.address, task.address)
                status[0] |= b.call(layers.epilogue, I64, call.address, task.address)
        b.call("free", VOID, scratch)
    with b.when(status[0] > 0, rarely=True):
        b.set_bits(shared.place("status"), status[0])
    b.finish()


def _find_matrices(call: Struct, task: Struct, batch: Value) -> None:
    b, rank, rest = batch.b, call["batch_rank"], [batch]
    for name in ADDRESSES:
        task[name] = call[name]
    with b.when(rank > 0), b.loop(0, rank, carried=rest) as dim:
        axis = Struct(call.address + call.size + dim * 8 * len(BATCH_FIELDS), BATCH_FIELDS)
        index, rest[0] = rest[0] % axis["size"], rest[0] // axis["size"]
        for name in ADDRESSES:
            task[name] += index // axis[f"{name}_block"] * axis[f"{name}_stride"]
