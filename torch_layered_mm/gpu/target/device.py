"""What the planner knows of a device, and the GPUs that it can plan for by name."""

import dataclasses
import functools
import importlib.metadata
import re
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...errors import InvalidInputError
from ...quant.dtypes import FLOAT8S, HALVES

KIB = 1024
REGISTERS = 65536  # 32-bit registers that one block of threads may use, on every card here


class Capabilities(NamedTuple):
    """What the planner may ask about an architecture. Faults of its compiler are in `compiler_faults.py`."""

    dot_dtypes: tuple[torch.dtype, ...]  # that `tl.dot` takes
    narrowest_dot: int = 16  # columns of a matrix instruction's right side
    has_tf32: bool = False
    has_async_loads: bool = False  # to shared memory, which Triton issues for four bytes a thread or more
    has_register_dot: bool = False  # an operand that is decoded in registers can stay there
    has_register_limit: bool = False  # the assembler takes one
    has_inline_ptx: bool = False
    has_e4m3_conversion: bool = False
    has_short_fp8_sums: bool = False  # of about 13 bits, which Triton promotes only under `wgmma`
    has_descriptors: bool = False
    has_async_dot: bool = False  # the matrix instructions read shared memory: `wgmma` and `tcgen05`
    has_async_register_dot: bool = False  # their left operand may come from registers
    specializes_warps: bool = False
    specializes_one_loop: bool = False  # its specializer wants the loops over blocks and over K fused
    has_batched_dot: bool = False  # Triton deals a dot's batches to the warps
    has_dependent_launch: bool = False
    has_scaled_dot: bool = False  # block-scaled matrix instructions
    prefers_scaled_dot: bool = False  # they have run in a simulator, and so are the default
    unpack_rows: int = 512  # past these, a dense copy costs less than unpacking again for every block of rows
    stages: int | None = None  # that suit every block


_WIDE, _NARROW = (torch.float32, torch.float64), (*HALVES, torch.int8)
# Triton no longer uses the tensor cores of cards before Ampere.
_TURING = Capabilities(_WIDE, 8, has_async_loads=True, has_register_dot=True, has_register_limit=True)
_AMPERE = _TURING._replace(dot_dtypes=_WIDE + _NARROW, has_tf32=True, has_inline_ptx=True, has_batched_dot=True)
_ADA = _AMPERE._replace(
    dot_dtypes=_WIDE + _NARROW + FLOAT8S, has_e4m3_conversion=True, has_short_fp8_sums=True, unpack_rows=1536
)
_HOPPER = _ADA._replace(
    has_short_fp8_sums=False, has_descriptors=True, has_async_dot=True, specializes_warps=True,
    has_async_register_dot=True, has_dependent_launch=True, unpack_rows=512,
)  # fmt: skip
_BLACKWELL = _HOPPER._replace(specializes_one_loop=True, has_scaled_dot=True, has_async_register_dot=False)
_GEFORCE_BLACKWELL = _BLACKWELL._replace(has_async_dot=False, prefers_scaled_dot=True, unpack_rows=1536)
_AMD = Capabilities(_WIDE + _NARROW, stages=2)  # gfx942's fp8 has another bias

# By the first compute capability that has them, by AMD's name, or for the rest of a backend.
_NVIDIA = {
    120: _GEFORCE_BLACKWELL,
    100: _BLACKWELL,
    90: _HOPPER,
    89: _ADA,
    80: _AMPERE,
    0: _TURING,
}
_OTHERS: dict[int | str, Capabilities] = {
    "gfx942": _AMD._replace(has_tf32=True),
    "hip": _AMD,
    "interpreter": Capabilities(_WIDE + _NARROW + FLOAT8S, has_tf32=True, has_descriptors=True, has_batched_dot=True),
}


@dataclass(frozen=True)
class Device:
    name: str
    backend: str  # "cuda", "hip" or "interpreter"
    arch: int | str  # a compute capability such as 90, or a name such as "gfx942"
    multiprocessors: int
    warp_size: int
    shared_bytes: int  # the most that one block may use
    triton: tuple[int, int] = (3, 6)

    @property
    def sm(self) -> int:
        """The compute capability, or 0 where the device is not NVIDIA's."""
        return self.arch if isinstance(self.arch, int) and self.backend == "cuda" else 0

    @property
    def capabilities(self) -> Capabilities:
        if self.sm:
            return next(row for first, row in _NVIDIA.items() if self.sm >= first)
        return _OTHERS.get(self.arch) or _OTHERS.get(self.backend) or Capabilities(_WIDE + _NARROW)

    def multiplies(self, dtype: torch.dtype) -> bool:
        return dtype in self.capabilities.dot_dtypes


GPUS = {
    gpu.name: gpu
    for gpu in (
        Device("a100", "cuda", 80, 108, 32, 163 * KIB),
        Device("rtx4090", "cuda", 89, 128, 32, 99 * KIB),
        Device("h100", "cuda", 90, 132, 32, 227 * KIB),
        Device("h200", "cuda", 90, 132, 32, 227 * KIB),
        Device("b200", "cuda", 100, 148, 32, 227 * KIB),
        Device("rtx5090", "cuda", 120, 170, 32, 99 * KIB),
        Device("mi300x", "hip", "gfx942", 304, 64, 64 * KIB),
    )
}

# `explain` knows these too. They share their architectures' kernels, and have no budgets of their own.
OTHER_GPUS = {
    name: Device(name, "cuda", arch, multiprocessors, 32, shared * KIB)
    for arch, shared, cards in (
        (75, 64, {"t4": 40}),
        (86, 99, {"a10": 72, "a10g": 80, "a40": 84, "a6000": 84, "rtx3060": 28, "rtx3080": 68, "rtx3090": 82}),
        (89, 99, {"l4": 58, "l40": 142, "l40s": 142, "rtx4060": 24, "rtx4070": 46, "rtx4080": 76}),
        (90, 227, {"h20": 78, "gh200": 132}),
        (120, 99, {"rtx5070": 48, "rtx5080": 84}),
    )
    for name, multiprocessors in cards.items()
}

# Few multiprocessors, because the interpreter runs one program after another.
INTERPRETER = Device("interpreter", "interpreter", 0, 2, 32, 227 * KIB)


def named_device(name: str) -> Device:
    """A described GPU, with the installed Triton as its compiler."""
    gpu = (GPUS | OTHER_GPUS).get(name.lower()) if isinstance(name, str) else None
    if gpu is None:
        raise InvalidInputError(f"gpu is {name!r}; expected one of {', '.join(GPUS | OTHER_GPUS)}, or cpu")
    return dataclasses.replace(gpu, triton=_installed_triton())


def parse_version(text: str) -> tuple[int, int]:
    major, minor = re.findall(r"\d+", text)[:2]
    return int(major), int(minor)


@functools.cache
def _installed_triton() -> tuple[int, int]:
    try:
        return parse_version(importlib.metadata.version("triton"))
    except importlib.metadata.PackageNotFoundError:
        return Device.triton
