"""The tile layer: one multiply-add of a vector of weights by a value of the lhs, for each instruction set.

A lane has 32 bits, so it holds one float32, two int16 or four int8 of its column, and an integer step sums as many
products. The lhs's four bytes are the same in every lane.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch

from ..config import TileConfig
from .builder import F32, I8, I16, I32, Type, Value, vector


class Dot(NamedTuple):
    """`step(sums, weights, x)` adds to `sums`. Where those aren't yet one 32-bit sum a lane, `fold` makes them so."""

    step: Callable[[Value, Value, Value], Value]
    element: Type = I32
    sums_per_lane: int = 1
    fold: Callable[[Value], Value] | None = None
    signed_weights: bool = True

    @property
    def is_narrow(self) -> bool:
        return self.element == I16

    def run(
        self,
        sums: list[Value],
        steps: Iterable[tuple[Value, ...]],
        rows: int,
        x: Callable[[int, int], Value],
        are_narrow: bool,
    ) -> list[Value]:
        """Adds some steps to `sums`, which has a vector for each row and each part of the tile.

        `x` loads four bytes for a row and a step. An instruction that takes several rows at once overrides this loop.
        If the sums `are_narrow`, they are folded only afterwards.
        """
        lanes = sums[0].count
        zero = sums[0].b.constant(vector(self.element, lanes * self.sums_per_lane), 0)
        partial = [total.view(I16) if are_narrow else zero if self.fold else total for total in sums]
        for step, vectors in enumerate(steps):
            for row in range(rows):
                four_bytes = x(row, step).splat(lanes)
                for index, weights in enumerate(vectors, row * len(vectors)):
                    partial[index] = self.step(partial[index], weights, four_bytes)
        if self.fold is None:
            return partial
        return [self.fold(part) + (0 if are_narrow else total) for total, part in zip(sums, partial, strict=True)]


class InstructionSet(NamedTuple):
    features: Mapping[str, str]  # from PyTorch's name for each to LLVM's
    flags: tuple[str, ...]  # what else LLVM is told
    halves: Mapping[torch.dtype, tuple[str, ...]]  # features with which oneDNN's 16-bit products beat a float32 kernel
    lanes: int
    vectors: int  # of columns in a tile
    rows: int  # in a tile, as many as the registers hold
    int16: Dot
    int8: Dot
    look_up_bytes: str  # an intrinsic that indexes 16 bytes, within each 128 bits
    look_up_floats: str | None = None  # one that indexes 16 floats by the low four bits of each lane
    register: str = "v"  # a vector's, as inline assembly names it

    @property
    def columns(self) -> int:
        return self.lanes * self.vectors


def _add(sums: Value, products: Value) -> Value:
    """LLVM would regroup a chain of additions into a tree, whose branches don't fit in the registers."""
    return sums.b.opaque(sums + products, "v")


def _pairs(intrinsic: str) -> Dot:
    """`pmaddwd` multiplies int16 and adds neighbours."""
    return Dot(lambda sums, weights, x: _add(sums, sums.b.call(intrinsic, sums.type, weights.view(I16), x.view(I16))))


def _byte_pairs(intrinsic: str, pairs: str) -> Dot:
    """`pmaddubsw` does the same from bytes to int16, which hold only a few steps."""

    def step(sums: Value, weights: Value, x: Value) -> Value:
        return _add(sums, sums.b.call(intrinsic, sums.type, weights.view(I8), x.view(I8)))

    def fold(sums: Value) -> Value:
        return sums.b.call(pairs, vector(I32, sums.count // 2), sums, sums.b.like(sums, 1))

    return Dot(step, I16, 2, fold, signed_weights=False)


def _fused(intrinsic: str, operands: Type, signed_weights: bool = True) -> Dot:
    """One instruction does the whole step."""

    def step(sums: Value, weights: Value, x: Value) -> Value:
        return sums.b.call(intrinsic, sums.type, sums, weights.view(operands), x.view(operands))

    return Dot(step, signed_weights=signed_weights)


def _widening() -> Dot:
    """NEON's `smlal` keeps a sum for each int16."""

    def step(sums: Value, weights: Value, x: Value) -> Value:
        return sums + weights.view(I16).to(I32) * x.view(I16).to(I32)

    def fold(sums: Value) -> Value:
        return sums.pick(range(0, sums.count, 2)) + sums.pick(range(1, sums.count, 2))

    return Dot(step, I32, 2, fold)


_FLOATS = Dot(lambda sums, weights, x: sums.b.fma(weights, x, sums), F32)
_AVX2 = {"avx2": "avx2", "fma3": "fma", "f16c": "f16c"}
_AVX512 = _AVX2 | {f"avx512_{name}": f"avx512{name}" for name in ("f", "bw", "dq", "vl")}
_X86_HALVES = {torch.bfloat16: ("amx_bf16", "avx512_bf16"), torch.float16: ("amx_fp16",)}

_WIDE = InstructionSet(
    _AVX512, ("64bit",), _X86_HALVES, lanes=16, vectors=2, rows=8,
    int16=_pairs("llvm.x86.avx512.pmaddw.d.512"),
    int8=_byte_pairs("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
    look_up_bytes="llvm.x86.avx512.pshuf.b.512",
    look_up_floats="llvm.x86.avx512.permvar.sf.512",
)  # fmt: skip
_NARROW = InstructionSet(
    _AVX2, ("64bit",), _X86_HALVES, lanes=8, vectors=2, rows=6,
    int16=_pairs("llvm.x86.avx2.pmadd.wd"),
    int8=_byte_pairs("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    look_up_bytes="llvm.x86.avx2.pshuf.b",
)  # fmt: skip

# The first that a processor has is used.
INSTRUCTION_SETS = {
    "avx512-vnni": _WIDE._replace(
        features=_AVX512 | {"avx512_vnni": "avx512vnni"},
        flags=("64bit", "fast-dpwssd"),  # without the second, LLVM splits that instruction in two
        int16=_fused("llvm.x86.avx512.vpdpwssd.512", I32),
        int8=_fused("llvm.x86.avx512.vpdpbusd.512", I32, signed_weights=False),
    ),
    "avx512": _WIDE,
    "avx-vnni": _NARROW._replace(
        features=_AVX2 | {"avx_vnni": "avxvnni"},
        flags=("64bit", "fast-dpwssd"),
        int16=_fused("llvm.x86.avx512.vpdpwssd.256", I32),  # LLVM has one name for both encodings
        int8=_fused("llvm.x86.avx512.vpdpbusd.256", I32, signed_weights=False),
    ),
    "avx2": _NARROW,
    "neon": InstructionSet(
        {"neon": "neon", "dot": "dotprod"}, (), {torch.bfloat16: ("bf16",)}, lanes=4, vectors=4, rows=4,
        int16=_widening(),
        int8=_fused("llvm.aarch64.neon.sdot.v4i32.v16i8", I8),
        look_up_bytes="llvm.aarch64.neon.tbl1.v16i8", register="w",
    ),
}  # fmt: skip


def dot_of(tile: TileConfig) -> Dot:
    isa = INSTRUCTION_SETS[tile.instruction_set]
    return {torch.float32: _FLOATS, torch.int16: isa.int16, torch.int8: isa.int8}[tile.multiplicand]
