"""Where kernels run: a card behind Triton's driver, or the interpreter. Triton is imported only from here on."""

import functools
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch

from ...errors import InvalidInputError, UnavailableError
from ...plan.lower.launch import Launch
from ...plan.target.device import Device
from ..choice import current_backend

if TYPE_CHECKING:
    from .launching import Launcher
    from .machine_code import Resources


def launcher_for(device: torch.device) -> "Launcher":
    """The place that runs this thread's kernels on tensors of this device."""
    backend = current_backend()
    if backend in ("interpreter", "reference") and device.type != "cpu":
        raise InvalidInputError(f"lhs is on device {device}; the {backend} backend expects CPU tensors")
    if device.type not in ("cpu", "cuda"):
        raise UnavailableError(f"lhs is on device {device}; the kernels run on NVIDIA and AMD GPUs")
    _drivers()
    from . import launching

    return launching.Interpreter() if backend == "interpreter" else launching.Card(_active_driver(), device)


def compiled_resources(launch: Launch, device: Device) -> "Resources":
    """Compiles a launch for any described GPU."""
    if device.backend == "interpreter":
        raise UnavailableError("the interpreter compiles nothing; name a gpu")
    _drivers()
    from . import lowering, machine_code

    return machine_code.resources(lowering.compile_launch(launch, device))


def active_card() -> Hashable:
    """CPU tensors don't say which card runs their kernels; the active driver does."""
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
