"""What the planner knows of a device, and the GPUs that it can plan for by name."""

import dataclasses
import functools
import importlib.metadata
import re
from dataclasses import dataclass

import torch

from ...errors import InvalidInputError

KIB = 1024
REGISTERS = 65536  # 32-bit registers that one block of threads may use, on every card here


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
    def has_descriptors(self) -> bool:
        return self.sm >= 90 or self.backend == "interpreter"

    @property
    def has_async_dot(self) -> bool:
        """Whether the matrix instructions read their operands from shared memory: `wgmma` and `tcgen05`."""
        return 90 <= self.sm < 120

    @property
    def has_tf32(self) -> bool:
        return self.sm >= 80 or self.arch == "gfx942" or self.backend == "interpreter"

    @property
    def has_inline_ptx(self) -> bool:
        return self.sm >= 80

    def multiplies(self, dtype: torch.dtype) -> bool:
        """Whether `tl.dot` takes this dtype here."""
        if dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
            return self.sm >= 89 or self.backend == "interpreter"  # gfx942's fp8 has another bias
        if dtype in (torch.float16, torch.bfloat16, torch.int8):
            return self.sm >= 80 or self.backend != "cuda"  # Triton no longer uses older tensor cores
        return dtype in (torch.float32, torch.float64)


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

# Few multiprocessors, because the interpreter runs one program after another.
INTERPRETER = Device("interpreter", "interpreter", 0, 2, 32, 227 * KIB)


def named_device(name: str) -> Device:
    """A described GPU, with the installed Triton as its compiler."""
    gpu = GPUS.get(name.lower()) if isinstance(name, str) else None
    if gpu is None:
        raise InvalidInputError(f"gpu is {name!r}; expected one of {', '.join(GPUS)}, or cpu")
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
