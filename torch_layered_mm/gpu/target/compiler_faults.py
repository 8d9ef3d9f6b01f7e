"""Faults of the compiler, each with the architectures and versions that have it, and its source."""

from collections.abc import Callable
from typing import NamedTuple

from .device import Device


class Fault(NamedTuple):
    feature: str
    reason: str
    source: str
    applies: Callable[[Device], bool]

    def __str__(self) -> str:
        return f"{self.feature}: {self.reason} ({self.source})"


WGMMA_FROM_REGISTERS = Fault(
    "wgmma with a left operand computed in registers",
    "ptxas before 13.3 may reuse a register that the instruction is still reading",
    "triton-lang/triton#11781",
    lambda device: device.sm == 90 and device.triton <= (3, 8),  # these ship ptxas 12.8 and 12.9 for Hopper
)
SPECIALIZED_WARPS = Fault(
    "warp specialization with other than 4 warps",
    "the compiler ignores the request",
    "seen on Triton 3.6 and 3.8",
    lambda device: device.sm == 90,
)
SPECIALIZED_SWIGLU = Fault(
    "warp specialization with swiglu",
    "the compiler can't share a reshaped block among consumers",
    "seen on Triton 3.6",
    lambda device: device.sm == 90 and device.triton < (3, 8),
)
SPECIALIZED_BATCHES = Fault(
    "warp specialization with a batched left operand",
    "the compiler shares out the wrong axis of its descriptor",
    "seen on Triton 3.6 and 3.8",
    lambda device: device.sm == 90,
)
SPECIALIZED_TRANSPOSES = Fault(
    "warp specialization with 8- or 32-bit operands that are not contiguous along K",
    "the compiler crashes on the transposition",
    "seen on Triton 3.6 and 3.8",
    lambda device: device.sm >= 90,
)
SHALLOW_UNPACKED_DOT = Fault(
    "a K step under 32 for unpacked values",
    "Triton gives each of four threads eight values, and so counts a shorter step twice",
    "seen on Triton 3.6",
    lambda device: device.sm > 0,
)
FLOAT64_FROM_NARROW = Fault(
    "float64 matrix instructions on converted values",
    "the compiler asserts",
    "seen on Triton 3.6",
    lambda device: device.sm > 0,
)

SCALED_DOT = Fault(
    "tl.dot_scaled",
    "it faults, or is wrong for a scale byte of 0",
    "triton-lang/triton#11733 and #11735",
    lambda device: device.sm // 10 == 12 and device.triton == (3, 8),  # seen on sm120, whose lowering sm121 shares
)


def overlaps_decoding(device: Device) -> bool:
    """Whether `wgmma` can take a weight that was decoded in registers, while the next one is being decoded."""
    return device.capabilities.has_async_register_dot and not WGMMA_FROM_REGISTERS.applies(device)


FAULTS = (
    WGMMA_FROM_REGISTERS, SPECIALIZED_WARPS, SPECIALIZED_SWIGLU,
    SPECIALIZED_BATCHES, SPECIALIZED_TRANSPOSES, SHALLOW_UNPACKED_DOT, FLOAT64_FROM_NARROW, SCALED_DOT,
)  # fmt: skip
