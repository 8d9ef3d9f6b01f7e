"""The batch layer of a grouped product: sorts the rows by expert, and shares the experts' strips among the threads.

Strips differ in height, so a thread takes a range of cost, and computes the tiles that begin in it.
"""

import torch

from ...integers import cdiv
from ..config import NO_MEMORY, PANEL, WeightConfig
from .batch import THREAD_WORK, Layers, compute_tiles, find_matrices, most_rows, strip_height, tile_count, working
from .builder import I32, I64, VOID, Builder, Value
from .numbers import stored_type
from .tile import INSTRUCTION_SETS
from .views import Struct, call_at

DECODING = 3  # what a tile costs besides its rows, in rows

_SHARED_FIELDS = ("call", "status", "rows", "order", "strips", "end")
_STRIP_FIELDS = ("expert", "first_row", "rows", "cost")  # the cost of all the strips before it
_STRIP_BYTES = 8 * len(_STRIP_FIELDS)


def generate(name: str, config: WeightConfig, layers: Layers, tallest: int, ids_dtype: torch.dtype) -> Builder:
    """`tallest` is the most rows in a strip, or PANEL."""
    b, width = Builder(), INSTRUCTION_SETS[config.tile.instruction_set].columns
    _generate_worker(b, f"{name}_worker", config, layers)
    (address,) = b.function(name, 1)
    call, shared = call_at(address), Struct(b.stack(8 * len(_SHARED_FIELDS)), _SHARED_FIELDS)
    m, experts = call["m"], call["batches"]
    shared["call"], shared["status"] = address, NO_MEMORY

    ends = b.call("calloc", I64, 8 * (experts + 1) + (8 + _STRIP_BYTES) * m, 1)
    with b.when(ends > 0):
        order = ends + 8 * (experts + 1)
        shared["status"], shared["order"], shared["strips"] = 0, order, order + 8 * m
        _sort(call, call["ids"], ids_dtype, ends, order)
        cost = _cut_into_strips(shared, ends, config, tallest)
        with b.when(cost > 0):
            grain = b.select(call["share"] > 0, cost, cdiv(THREAD_WORK, width * call["k"]))
            b.call("torch_parallel_for", I32, 0, cost, grain, b.address_of(f"{name}_worker"), shared.address)
        b.call("free", VOID, ends)
    b.finish(shared["status"])
    return b


def _sort(call: Struct, ids: Value, dtype: torch.dtype, ends: Value, order: Value) -> None:
    """A counting sort, which leaves in `ends` where each expert's rows end. A row of no expert is written as zeros."""
    b, m, experts = ids.b, call["m"], call["batches"]

    def expert_of(row: Value) -> tuple[Value, Value]:
        expert = b.load(stored_type(dtype), ids + row * dtype.itemsize).to(I64)
        return expert, (expert >= 0) & (expert < experts)

    def add(place: Value, amount: Value | int) -> None:
        b.store(place, b.load(I64, place) + amount)

    with b.loop(0, m) as row:
        expert, is_real = expert_of(row)
        with b.when(is_real):
            add(ends + 8 * (expert + 1), 1)
        with b.when(is_real ^ 1):
            b.call("memset", I64, call["out"] + row * call["out_stride0"], b.constant(I32, 0), call["out_stride0"])
    with b.loop(0, experts) as expert:
        add(ends + 8 * (expert + 1), b.load(I64, ends + 8 * expert))
    with b.loop(0, m) as row:
        expert, is_real = expert_of(row)
        with b.when(is_real):
            b.store(order + 8 * b.load(I64, ends + 8 * expert), row)
            add(ends + 8 * expert, 1)


def _cut_into_strips(shared: Struct, ends: Value, config: WeightConfig, tallest: int) -> Value:
    """Gives the cost of all."""
    b, call = ends.b, call_at(shared["call"])
    tiles = tile_count(call, config)
    shared["rows"], shared["end"] = 1, shared["strips"]
    carried = [b.index(0), b.index(0)]  # the cost so far, and the expert's first row
    with b.loop(0, call["batches"], carried=carried) as expert:
        first, stop = carried[1], b.load(I64, ends + 8 * expert)
        with b.when(first < stop, carried):
            count = stop - first
            height = strip_height(count, most_rows(call, config), config) if tallest == PANEL else b.index(tallest)
            shared["rows"] = b.maximum(shared["rows"], height)
            with b.loop(first, stop, height, carried) as row:
                strip, rows = Struct(shared["end"], _STRIP_FIELDS), b.minimum(height, stop - row)
                strip["expert"], strip["first_row"], strip["rows"], strip["cost"] = expert, row, rows, carried[0]
                shared["end"] += _STRIP_BYTES
                carried[0] += tiles * (rows + DECODING)
        carried[1] = stop
    return carried[0]


def _generate_worker(b: Builder, name: str, config: WeightConfig, layers: Layers) -> None:
    low, high, address = b.function(name, 3)
    shared = Struct(address, _SHARED_FIELDS)
    call = call_at(shared["call"])
    tiles = tile_count(call, config)
    with working(shared, config) as (task, status), b.loop(shared["strips"], shared["end"], _STRIP_BYTES, status) as at:
        strip = Struct(at, _STRIP_FIELDS)
        first, stop = (
            b.minimum(cdiv(b.maximum(cost - strip["cost"], 0), strip["rows"] + DECODING), tiles) for cost in (low, high)
        )
        with b.when(first < stop, status):
            find_matrices(call, task, strip["expert"])
            task["order"], task["first_row"], task["rows"] = shared["order"], strip["first_row"], strip["rows"]
            compute_tiles(call, task, first, stop, status, config, layers)
