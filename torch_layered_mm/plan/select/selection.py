"""`Selection`: every choice made for one problem on one device, and the resources that follow from them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...call.strategy import Strategy
from ...integers import cdiv
from ..problem.problem import OperandLayout, Problem
from ..target import compiler_faults
from ..target.device import KIB, Device
from .dtypes import Dtypes, stored_as
from .ranking import Algorithm

THIN = 32  # up to this many rows a product waits for memory, not for arithmetic
RESIDENT_WARPS = 12  # enough on each multiprocessor to hide memory's latency


class Tiled(NamedTuple):
    """An operand with its share of the block."""

    name: str
    side: OperandLayout
    rows: int
    register: torch.dtype

    @property
    def as_stored(self) -> bool:
        return stored_as(self.side, self.register)


@dataclass(frozen=True)
class Selection:
    problem: Problem
    device: Device
    algorithm: Algorithm
    dtypes: Dtypes
    precision: str | None
    block: tuple[int, int, int]
    warps: int
    stages: int
    swap: bool
    split_k: int = 1
    scaling: str = "product"
    prefetch: bool = False
    precompute: bool = False
    strict: bool = False
    order: str = "row"
    swizzle: int = 1
    cube_count: str = "flattened"
    partition: int = 1

    @property
    def depth(self) -> int:
        return self.block[2]

    @property
    def threads(self) -> int:
        return self.warps * self.device.warp_size

    @property
    def operands(self) -> tuple[Tiled, Tiled]:
        """The tile's left and right operands."""
        lhs = Tiled("lhs", self.problem.lhs, self.block[0], self.dtypes.lhs)
        rhs = Tiled("rhs", self.problem.rhs, self.block[1], self.dtypes.rhs)
        return (rhs, lhs) if self.swap else (lhs, rhs)

    @property
    def converts(self) -> bool:
        """Whether an operand is unpacked or cast on its way to the tile."""
        return not all(operand.as_stored for operand in self.operands)

    def scaling_of(self, side: OperandLayout) -> str | None:
        if side.scale is None:
            return None
        if side.group == 0:
            return "total"
        return self.scaling if side.group % self.depth == 0 else "operand"

    @property
    def on_tensor_cores(self) -> bool:
        is_true_float32 = self.dtypes.lhs == torch.float32 and self.precision != "tf32"
        return self.algorithm.tile == "dot" and not is_true_float32

    @property
    def is_async(self) -> bool:
        """Whether Triton picks `wgmma` or `tcgen05`, which work on 64 rows with groups of four warps."""
        fits = self.warps % 4 == 0 and self.operands[0].rows % 64 == 0 and self.operands[1].rows % 8 == 0
        return self.device.has_async_dot and self.on_tensor_cores and self.dtypes.lhs != torch.float64 and fits

    @property
    def risks_wgmma_fault(self) -> bool:
        in_registers = self.prefetch or not self.operands[0].as_stored
        return compiler_faults.WGMMA_FROM_REGISTERS.applies(self.device) and self.is_async and in_registers

    @property
    def flatten(self) -> bool:
        """Triton can fuse the loop over blocks with the K loop only if every block has the same steps."""
        if self.algorithm.specialized:
            return self.device.sm > 90  # Blackwell's specializer wants one loop, and Hopper's two
        return self.algorithm.reader == "host_tma" and self.cube_count == "sm" and self.split_k == 1

    @property
    def pieces(self) -> int:
        """In how many column pieces the epilogue runs. Triton can't cut a block that it shares among consumers."""
        if self.algorithm.tile != "dot" or self.algorithm.specialized or self.split_k > 1:
            return 1
        return max(
            1, min(self.block[1] // 64, self.block[0] * self.block[1] * self.problem.out.dtype.itemsize // (32 * KIB))
        )

    @property
    def blocks_per_sm(self) -> int:
        """How many blocks should share a multiprocessor."""
        if min(self.block[:2]) <= THIN // 2:
            return cdiv(RESIDENT_WARPS, self.warps)
        if min(self.block[:2]) <= THIN:
            return cdiv(RESIDENT_WARPS // 2, self.warps)  # any more, and the partial sums outweigh the weights
        # A block that unpacks leaves the tensor cores idle meanwhile, for a neighbour to use.
        if self.algorithm.tile != "dot" or not self.converts:
            return 1
        return cdiv(RESIDENT_WARPS if self.is_async else 8, self.warps)

    def step_bytes(self, operand: Tiled) -> int:
        return cdiv(operand.rows * self.depth * operand.side.bits, 8)

    @property
    def buffers(self) -> int:
        """How many K steps lie in shared memory. Unless the dot reads there, one stage is in registers."""
        return self.stages if self.is_async or self.algorithm.reader != "pointers" else max(1, self.stages - 1)

    @property
    def shared_bytes(self) -> int:
        """An estimate, kept a little above what Triton allocates. The launch checks the real figure."""
        loop = KIB
        for operand in self.operands:
            beside = 0
            if self.scaling_of(operand.side) in ("product", "operand") or operand.side.zero:
                for layout in filter(None, (operand.side.scale, operand.side.zero)):
                    tile = zip((operand.rows, self.depth), layout.axes[-2:], strict=True)
                    entries = math.prod(cdiv(size, axis.covers or size) for size, axis in tile)
                    beside += max(4 * self.threads, layout.dtype.itemsize * entries)
            loop += self.buffers * (self.step_bytes(operand) + beside)
            stays_in_registers = (
                self.device.sm and self.on_tensor_cores and not self.is_async and operand.side.packed_axis == -1
            )
            if self.algorithm.tile == "dot" and not operand.as_stored and not stays_in_registers:
                loop += operand.rows * self.depth * operand.register.itemsize
        width = self.dtypes.total.itemsize if self.split_k > 1 else self.problem.out.dtype.itemsize
        write = self.block[0] * self.block[1] * width // self.pieces
        if width < 4 or not self.algorithm.specialized:
            write = min(write, 32 * KIB)
        return loop + write if self.flatten or self.algorithm.specialized else max(loop, write)

    def strategy(self, batch_invariant: bool | None, unpack: bool | None) -> Strategy:
        """The complete strategy, which selects the same again."""
        sides = (self.problem.lhs, self.problem.rhs)
        return Strategy(
            self.algorithm.name,
            block=self.block,
            warps=self.warps,
            stages=self.stages,
            split_k=self.split_k,
            precision=self.precision,
            batch_invariant=batch_invariant,
            partition_buffering="double" if self.prefetch else "single",
            loading_precompute="always" if self.precompute else "never",
            reader_mode="strict" if self.strict else "relaxed",
            order=self.order,
            swizzle=self.swizzle if self.order.startswith("swizzle") else None,
            cube_count=self.cube_count,
            partition=self.partition,
            x_swap=self.swap,
            x_scaling=self.scaling if any(side.group and side.group % self.depth == 0 for side in sides) else None,
            x_unpack=unpack,
        )
