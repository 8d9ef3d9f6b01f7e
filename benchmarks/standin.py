"""A Triton driver for a GPU that is not there: kernels compile for it, and their launches are only counted."""

import contextlib
from collections.abc import Iterator
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

import torch_layered_mm as lmm
from torch_layered_mm.gpu.target.device import GPUS


class Driver:
    def __init__(self, gpu: str) -> None:
        self.gpu = GPUS[gpu]
        self.utils = self

    @staticmethod
    def launcher_cls(source: Any, metadata: Any) -> Any:
        def launch(*arguments: Any) -> None:
            if Driver.log is not None:
                Driver.log.append((metadata, arguments))

        return launch

    log: list[tuple[Any, tuple[Any, ...]]] | None = None

    def get_current_device(self) -> int:
        return 2000 + list(GPUS).index(self.gpu.name)  # Triton caches by this number

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget(self.gpu.backend, self.gpu.arch, self.gpu.warp_size)

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": self.gpu.shared_bytes, "multiprocessor_count": self.gpu.multiprocessors}

    def load_binary(self, *arguments: Any) -> tuple[None, int, int, int, int]:
        return None, 0, 0, 0, 1024


@contextlib.contextmanager
def standing_in(gpu: str, record: bool = True) -> Iterator[list[tuple[Any, tuple[Any, ...]]]]:
    """Sends calls on CPU tensors to the stand-in. Yields the metadata and the arguments of each launch."""
    drivers, log = triton.runtime.driver, []
    previous = drivers._active  # reading `active` would look for a real GPU
    drivers.set_active(Driver(gpu))
    Driver.log = log if record else None
    try:
        with lmm.backend("triton"):
            yield log
    finally:
        Driver.log = None
        drivers.set_active(previous)
