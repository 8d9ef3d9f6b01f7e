"""`Selection`: every choice made for one problem on one device."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...call.algorithms import Algorithm
from ...call.strategy import Strategy
from ...problem.problem import OperandLayout, Problem
from ..target import compiler_faults
from ..target.device import Device
from .dtypes import Dtypes, stored_as
from .options import ManualOptions
from .unpacking import DenseCopy

THIN = 32  # up to this many rows a product waits for memory, not for arithmetic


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
    problem: Problem  # with the dense copies in place of the operands that are unpacked first
    device: Device
    algorithm: Algorithm
    dtypes: Dtypes
    precision: str | None
    block: tuple[int, int, int]
    warps: int
    stages: int
    swap: bool
    options: ManualOptions
    precompute: bool
    cube_count: str
    warp_split: int = 1  # the warps share out each K step, and add their sums after the loop
    dependent_launch: bool = False
    tma_store: bool = False
    split_k: int = 1
    scaling: str = "product"
    order: str = "row"
    swizzle: int = 1
    copies: tuple[DenseCopy, ...] = ()

    @property
    def depth(self) -> int:
        return self.block[2]

    @property
    def span(self) -> int:
        """The K of one dot."""
        return self.depth // self.warp_split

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
    def has_epilogue(self) -> bool:
        """Whether the matmul's blocks are whole sums, and not partial ones for a later launch to finish."""
        return self.split_k == 1

    @property
    def converts(self) -> bool:
        """Whether an operand is unpacked or cast on its way to the tile."""
        return not all(operand.as_stored for operand in self.operands)

    def scaling_of(self, side: OperandLayout) -> str | None:
        if side.scale is None:
            return None
        if self.dtypes.is_scaled:
            return "native"
        if side.format and side.format.has_offset:  # which the scale must not multiply
            return "operand"
        if side.group == 0:
            return "total"
        return self.scaling if side.group % self.span == 0 else "operand"

    @property
    def uses_tf32(self) -> bool:
        return self.precision == "tf32" or self.dtypes.as_tf32

    @property
    def on_tensor_cores(self) -> bool:
        is_true_float32 = self.dtypes.lhs == torch.float32 and not self.uses_tf32
        return self.algorithm.tile.is_matrix and not is_true_float32

    @property
    def is_async(self) -> bool:
        """Whether Triton picks `wgmma` or `tcgen05`, which work on 64 rows with groups of four warps."""
        left, right = self.operands
        fits = self.warp_split == 1 and self.warps % 4 == 0 and left.rows % 64 == 0 and right.rows % 8 == 0
        has_dtype = self.on_tensor_cores and self.dtypes.lhs != torch.float64
        return self.device.capabilities.has_async_dot and has_dtype and fits

    @property
    def feeds_wgmma_from_registers(self) -> bool:
        in_registers = self.options.prefetches or not self.operands[0].as_stored
        return self.device.capabilities.has_async_register_dot and self.is_async and in_registers

    @property
    def risks_wgmma_fault(self) -> bool:
        return self.feeds_wgmma_from_registers and compiler_faults.WGMMA_FROM_REGISTERS.applies(self.device)

    @property
    def flatten(self) -> bool:
        """Triton can fuse the loop over blocks with the K loop only if every block has the same steps."""
        if self.algorithm.reader.is_specialized:
            return self.device.capabilities.specializes_one_loop
        return self.algorithm.reader.has_descriptors and self.cube_count == "sm" and self.has_epilogue

    def strategy(self, batch_invariant: bool | None) -> Strategy:
        """The complete strategy, which selects the same again."""
        sides = (self.problem.lhs, self.problem.rhs)
        scalings = {self.scaling_of(side) for side in sides}
        return Strategy(
            self.algorithm.name,
            block=self.block,
            warps=self.warps,
            stages=self.stages,
            split_k=self.split_k,
            precision=self.precision,
            batch_invariant=batch_invariant,
            loading_precompute="always" if self.precompute else "never",
            order=self.order,
            swizzle=self.swizzle if self.order.startswith("swizzle") else None,
            cube_count=self.cube_count,
            x_swap=self.swap,
            x_scaling=next((name for name in ("native", "product", "operand") if name in scalings), None),
            x_warp_split=self.warp_split if self.warp_split > 1 else None,
            x_dependent_launch=self.dependent_launch or None,
            x_tma_store=self.tma_store or None,
            x_unpack=bool(self.copies) if self.copies or any(side.format for side in sides) else None,
            **self.options.lasting(),
        )
