"""Where kernels run: a card behind Triton's driver, or the interpreter. Triton is imported only from here on."""

import functools
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch

from ...errors import InvalidInputError, UnavailableError
from ..lower.launch import Launch
from ..target.device import Device

if TYPE_CHECKING:
    from .launching import Launcher
    from .machine_code import Resources


def current_gpu() -> torch.device | None:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def launcher_for(device: torch.device, backend: str) -> "Launcher":
    """What runs kernels on tensors of this device."""
    if backend in ("interpreter", "reference") and device.type != "cpu":
        raise InvalidInputError(f"lhs is on device {device}; the {backend} backend expects CPU tensors")
    if device.type not in ("cpu", "cuda"):
        raise UnavailableError(
            f"lhs is on device {device}; Triton's kernels run on NVIDIA and AMD GPUs. Under the backend auto, "
            "PyTorch's operations multiply there"
        )
    _drivers()
    from . import launching

    return launching.Interpreter() if backend == "interpreter" else launching.Compiled(_active_driver(), device)


def compiled_resources(launch: Launch, device: Device) -> "Resources":
    """Compiles a launch for any described GPU."""
    if device.backend == "interpreter":
        raise UnavailableError("the interpreter compiles nothing; name a gpu")
    _drivers()
    from . import compiling, machine_code

    return machine_code.resources(compiling.compile_launch(launch, device))


def context(device: torch.device, backend: str) -> Hashable:
    """Which card a launch is for, where its tensors are on the CPU and so don't say."""
    if backend != "triton" or device.type != "cpu":
        return None
    driver = _active_driver()
    return driver, driver.get_current_device()


@functools.cache
def _drivers() -> Any:
    try:
        from triton.runtime import driver
    except ImportError as error:
        raise UnavailableError(f"the kernels need Triton, which can't be imported: {error}") from error
    return driver


def _active_driver() -> Any:
    drivers = _drivers()
    try:
        return drivers.active
    except RuntimeError as error:
        raise UnavailableError(
            f"Triton has no working GPU driver ({error}); CPU tensors run on the backends auto and interpreter"
        ) from error
