"""Binds a plan's launches to a card or the interpreter, once, so that running them costs as little as possible."""

import abc
import contextlib
import copy
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton
from torch import Tensor, empty
from triton.tools.tensor_descriptor import TensorDescriptor

from ...call.call import TENSORS
from ...errors import UnavailableError
from ...kernels import entries
from ...plan.lower.launch import Descriptor, Launch, Pointer
from ...plan.planner import Plan
from ...plan.target.device import GPUS, INTERPRETER, Device, parse_version
from . import triton_private
from .lowering import Constants, Typed, compile_launch

Step = Callable[[int, Sequence[Any]], None]  # takes the stream, and a tensor or None for each pointer of a launch
VirtualTypes = Mapping[str, tuple[Typed, ...]]


class Launcher(abc.ABC):
    device: Device
    torch_device = torch.device("cpu")

    @abc.abstractmethod
    def step(self, launch: Launch, virtual: VirtualTypes | None = None) -> Step: ...

    def run(self, steps: Sequence[tuple[Step, Callable[[Any], Any]]], pool: Sequence[Any]) -> None:
        """Runs each step on the arguments that its function picks from the pool."""
        for step, pick in steps:
            step(0, pick(pool))

    def steps(
        self, launches: Sequence[Launch], names: Sequence[str], virtual: VirtualTypes | None = None
    ) -> list[tuple[Step, Callable[[Any], Any]]]:
        """For a pool that holds None and then the named arguments."""
        slots = (
            [names.index(pointer.name) + 1 if pointer else 0 for pointer in launch.pointers] for launch in launches
        )
        return [(self.step(launch, virtual), operator.itemgetter(*next(slots))) for launch in launches]

    def bind(self, plan: Plan, out_shape: tuple[int, ...]) -> Callable[[Sequence[Tensor | None]], Tensor]:
        steps = self.steps(plan.launches, ("out", *plan.buffers, *TENSORS))
        run, device, out_dtype = self.run, self.torch_device, plan.problem.out.dtype
        buffers = tuple(plan.buffers.values())

        def call(tensors: Sequence[Tensor | None]) -> Tensor:
            # Buffers are fresh for each call, so that streams and captured graphs share nothing.
            out = empty(out_shape, dtype=out_dtype, device=device)
            pool = [None, out]
            for size, dtype, _ in buffers:
                pool.append(empty(size, dtype=dtype, device=device))
            pool += tensors
            run(steps, pool)
            return out

        return call


class Card(Launcher):
    """A GPU as Triton's driver describes it. The tensors need not be CUDA tensors."""

    def __init__(self, driver: Any, torch_device: torch.device) -> None:
        self.driver, self.torch_device = driver, torch_device
        takes = getattr(driver, "get_active_torch_device", lambda: torch_device)()
        if takes.type != torch_device.type:
            raise UnavailableError(
                f"lhs is on device {torch_device}; Triton's active driver expects {takes.type} tensors"
            )
        self.index = driver.get_current_device() if torch_device.index is None else torch_device.index
        with self._made_current():
            self.device = _describe(driver.get_current_target(), driver.utils.get_device_properties(self.index))

    def _made_current(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.device(self.index) if self.torch_device.type == "cuda" else contextlib.nullcontext()

    def run(self, steps: Sequence[tuple[Step, Callable[[Any], Any]]], pool: Sequence[Any]) -> None:
        driver, index = self.driver, self.index
        if self.torch_device.index is not None and driver.get_current_device() != index:
            with self._made_current():
                return self.run(steps, pool)
        stream = driver.get_current_stream(index)
        for step, pick in steps:
            step(stream, pick(pool))
        return None

    def step(self, launch: Launch, virtual: VirtualTypes | None = None) -> Step:
        kernel = compile_launch(launch, self.device, (id(type(self.driver)), self.index), virtual)
        if launch.config.batch.specialize and kernel.metadata.num_warps == launch.warps:
            raise UnavailableError(f"strategy: Triton can't specialize the warps of {kernel.name}; use tma")
        try:
            with self._made_current():
                step = triton_private.launcher(kernel, launch.grid, (launch.sizes, launch.strides, None))
        except triton.OutOfResources as error:
            raise UnavailableError(
                f"strategy: {kernel.name} needs {error.required} of {error.name}, and {self.device.name} has "
                f"{error.limit}; use fewer stages or a smaller block"
            ) from error
        if any(pointer and pointer.descriptor for pointer in launch.pointers):
            step = _with_descriptors(step, launch.pointers)
        if getattr(kernel.metadata, "global_scratch_size", 0):
            step = _with_scratch(step, self.torch_device)
        return step


class Interpreter(Launcher):
    device = INTERPRETER

    def step(self, launch: Launch, virtual: VirtualTypes | None = None) -> Step:
        config = Constants(launch.config, lambda value: value)

        def step(stream: int, tensors: Sequence[Any]) -> None:
            values = [_interpreted(tensor, pointer) for tensor, pointer in zip(tensors, launch.pointers, strict=True)]
            arguments = (*values, launch.sizes, launch.strides)
            triton_private.interpret(getattr(entries, launch.entry), launch.grid, arguments, config)

        return step


def _describe(target: Any, properties: Mapping[str, int]) -> Device:
    facts = (target.backend, target.arch, properties["multiprocessor_count"], target.warp_size)
    known = (gpu.name for gpu in GPUS.values() if (gpu.backend, gpu.arch, gpu.multiprocessors, gpu.warp_size) == facts)
    name = next(known, f"sm{target.arch}" if target.backend == "cuda" else target.arch)
    return Device(name, *facts, properties["max_shared_mem"], parse_version(triton.__version__))


def _descriptor(descriptor: Descriptor, base: Any) -> TensorDescriptor:
    return TensorDescriptor(base, list(descriptor.shape), list(descriptor.strides), list(descriptor.block))


def _with_descriptors(step: Step, pointers: Sequence[Pointer | None]) -> Step:
    templates = {
        position: _descriptor(pointer.descriptor, torch.empty(0, dtype=pointer.dtype, device="meta"))
        for position, pointer in enumerate(pointers)
        if pointer and pointer.descriptor
    }

    def described(stream: int, tensors: Sequence[Any]) -> None:
        arguments = list(tensors)
        for position, template in templates.items():
            arguments[position] = copy.copy(template)  # skips the checks, which the plan has made
            arguments[position].base = tensors[position]
        step(stream, arguments)

    return described


def _with_scratch(step: Step, device: torch.device) -> Step:
    def with_scratch(stream: int, tensors: Sequence[Any]) -> None:
        with triton_private.scratch_on(device):
            step(stream, tensors)

    return with_scratch


def _interpreted(value: Any, pointer: Pointer | None) -> Any:
    if pointer is None or not isinstance(value, Tensor):
        return value
    address = triton_private.Address(value.data_ptr(), pointer.dtype)
    return _descriptor(pointer.descriptor, address) if pointer.descriptor else address
