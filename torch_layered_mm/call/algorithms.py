"""The algorithms. Each is a tile, a reader and a number of stages, and the planner asks about those, not its name."""

from typing import NamedTuple


class Tile(NamedTuple):
    """How one K step is multiplied. `kind` chooses the code in kernels/tile.py."""

    kind: str
    is_matrix: bool = False  # it is `tl.dot`, and so may use the tensor cores
    is_vector: bool = False  # one side is a single row or column
    products_per_thread: int | None = None  # that an inferred block keeps in registers


class ReaderKind(NamedTuple):
    """How one K step is fetched. `kind` chooses the code in kernels/readers.py."""

    kind: str
    has_descriptors: bool = False
    is_specialized: bool = False  # some warps only load


class Algorithm(NamedTuple):
    name: str
    tile: Tile
    reader: ReaderKind
    stages: range
    purpose: str
    is_baseline: bool = False  # a fixed block in the plain order, with K whole

    def objection_to(self, stages: int) -> str | None:
        if stages in self.stages:
            return None
        siblings = (other for other in ALGORITHMS.values() if (other.tile, other.reader) == (self.tile, POINTERS))
        sibling = next(other.name for other in siblings if stages in other.stages)
        return f"{self.name} can't have stages={stages}; use stages={self.stages[0]}, or {sibling}"


DOT = Tile("dot", is_matrix=True)
VECMAT = Tile("vecmat", is_vector=True, products_per_thread=64)
PER_THREAD = Tile("unit", products_per_thread=128)

POINTERS = ReaderKind("pointers")
HOST_TMA = ReaderKind("host_tma", has_descriptors=True)
DEVICE_TMA = ReaderKind("device_tma", has_descriptors=True, is_specialized=True)

_ONE, _MANY, _ANY = range(1, 2), range(2, 9), range(1, 9)

ALGORITHMS = {
    algorithm.name: algorithm
    for algorithm in (
        Algorithm("tma", DOT, HOST_TMA, _ANY, "large products whose data goes to the tensor cores as stored"),
        Algorithm("specialized", DOT, DEVICE_TMA, _MANY, "large products where the tuner finds it faster than tma"),
        Algorithm("double_buffering", DOT, POINTERS, _MANY, "products of several K steps"),
        Algorithm("simple", DOT, POINTERS, _ONE, "products of one K step, with nothing to overlap"),
        Algorithm("double_vecmat", VECMAT, POINTERS, _MANY, "a vector and a dense matrix"),
        Algorithm("simple_vecmat", VECMAT, POINTERS, _ONE, "a short vector and a dense matrix"),
        Algorithm("double_unit", PER_THREAD, POINTERS, _MANY, "dtypes that the tensor cores lack"),
        Algorithm("simple_unit", PER_THREAD, POINTERS, _ONE, "outer products, and a K too short for tensor cores"),
        Algorithm("naive", PER_THREAD, POINTERS, _ONE, "reference, with one output for each thread", is_baseline=True),
    )
}
