"""Binds a plan's launches to a card or the interpreter, once, so that running them costs as little as possible."""

import abc
import contextlib
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import torch
import triton
from torch import Tensor, empty
from triton.tools.tensor_descriptor import TensorDescriptor

from ...call.call import GROUPED_TENSORS, TENSORS
from ...errors import UnavailableError
from ..kernels import entries
from ..lower.config import Sizes
from ..lower.launch import Descriptor, Launch, Pointer
from ..planner import Plan
from ..target.device import GPUS, INTERPRETER, Device, parse_version
from . import triton_private
from .compiling import Constants, Typed, compile_launch
from .context import ensure_context

Extent = tuple[tuple[int, int, int], Sizes, Sequence[int]]  # the grid, the sizes and the strides
Step = Callable[[int, Sequence[Any], Extent], None]  # takes the stream, and a tensor or None for each pointer
Bound = tuple[Step, Callable[[Any], Any], Callable[[int], Extent]]  # with what picks its tensors, and its extent by M
VirtualTypes = Mapping[str, tuple[Typed, ...]]


class Launcher(abc.ABC):
    device: Device
    torch_device = torch.device("cpu")

    @abc.abstractmethod
    def step(self, launch: Launch, virtual: VirtualTypes | None = None) -> Step: ...

    def run(self, steps: Sequence[Bound], pool: Sequence[Any], m: int = 0) -> None:
        """Runs each step on the arguments that it picks from the pool. `m` is for steps that take any rows."""
        for step, pick, extent in steps:
            step(0, pick(pool), extent(m))

    def steps(
        self,
        launches: Sequence[Launch],
        names: Sequence[str],
        virtual: VirtualTypes | None = None,
        any_rows: bool = False,
    ) -> list[Bound]:
        """For a pool that holds None and then the named arguments."""

        def pick(launch: Launch) -> Callable[[Any], Any]:
            return operator.itemgetter(
                *(names.index(pointer.name) + 1 if pointer else 0 for pointer in launch.pointers)
            )

        return [(self.step(launch, virtual), pick(launch), _extent(launch, any_rows)) for launch in launches]

    def bind(self, plan: Plan, out_shape: tuple[int, ...], any_rows: bool = False) -> Callable[[Sequence[Any]], Tensor]:
        """With `any_rows`, the output has the rows of the lhs, or the ids, which are at most the plan's."""
        names = GROUPED_TENSORS if plan.problem.grouping else TENSORS
        steps = self.steps(plan.launches, ("out", *plan.buffers, *names), any_rows=any_rows)
        shaper, axes = (names.index("ids"), slice(None)) if plan.problem.grouping else (0, slice(-1))
        run, device, out_dtype, columns = self.run, self.torch_device, plan.problem.out.dtype, out_shape[-1:]
        buffers = tuple(plan.buffers.values())

        def call(tensors: Sequence[Any]) -> Tensor:
            rows = tensors[shaper].shape[axes] if any_rows else ()
            out = empty((*rows, *columns) if any_rows else out_shape, dtype=out_dtype, device=device)
            pool = [None, out]
            for size, dtype, _ in buffers:  # fresh for each call, so that streams and captured graphs share nothing
                pool.append(empty(size, dtype=dtype, device=device))
            pool += tensors
            run(steps, pool, prod(rows))
            return out

        return call


class Compiled(Launcher):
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
            name = torch.cuda.get_device_name(self.index) if torch_device.type == "cuda" else None
            self.device = _describe(driver.get_current_target(), driver.utils.get_device_properties(self.index), name)

    def _made_current(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.device(self.index) if self.torch_device.type == "cuda" else contextlib.nullcontext()

    def run(self, steps: Sequence[Bound], pool: Sequence[Any], m: int = 0) -> None:
        driver, index = self.driver, self.index
        if self.torch_device.index is not None and driver.get_current_device() != index:
            with self._made_current():
                return self.run(steps, pool, m)
        stream = driver.get_current_stream(index)
        for step, pick, extent in steps:
            step(stream, pick(pool), extent(m))
        return None

    def step(self, launch: Launch, virtual: VirtualTypes | None = None) -> Step:
        kernel = compile_launch(launch, self.device, (id(type(self.driver)), self.index), virtual)
        if launch.config.batch.specialize and kernel.metadata.num_warps == launch.warps:
            raise UnavailableError(f"strategy: Triton can't specialize the warps of {kernel.name}; use tma")
        try:
            with self._made_current():
                step = triton_private.launcher(kernel)
        except triton.OutOfResources as error:
            raise UnavailableError(
                f"strategy: {kernel.name} needs {error.required} of {error.name}, and {self.device.name} has "
                f"{error.limit}; use fewer stages or a smaller block"
            ) from error
        if any(pointer and pointer.descriptor for pointer in launch.pointers):
            cuda_index = self.index if triton_private.is_cuda(self.driver) else None
            step = _with_descriptors(step, launch.pointers, cuda_index)
        if getattr(kernel.metadata, "global_scratch_size", 0):
            step = _with_scratch(step, self.torch_device)
        return step


class Interpreter(Launcher):
    device = INTERPRETER

    def step(self, launch: Launch, virtual: VirtualTypes | None = None) -> Step:
        config = Constants(launch.config, lambda value: value)

        def step(stream: int, tensors: Sequence[Any], extent: Extent) -> None:
            grid, sizes, strides = extent
            values = [_interpreted(*pair, sizes.m) for pair in zip(tensors, launch.pointers, strict=True)]
            triton_private.interpret(getattr(entries, launch.entry), grid, (*values, sizes, tuple(strides)), config)

        return step


def _extent(launch: Launch, any_rows: bool) -> Callable[[int], Extent]:
    fixed = launch.grid, launch.sizes, launch.strides
    if not any_rows or launch.any_rows is None:
        return lambda m: fixed
    (programs, most, rows, spare), (_, *sizes) = launch.any_rows, launch.sizes
    block = rows or launch.config.batch.block_m
    padding = (spare + 1) * block - 1

    def extent(m: int) -> Extent:
        strides = launch.strides
        for slot in launch.m_strides:
            strides = (*strides[:slot], m, *strides[slot + 1 :])
        return (min((m + padding) // block * programs, most), 1, 1), Sizes(m, *sizes), strides

    return extent


def _describe(target: Any, properties: Mapping[str, int], product: str | None) -> Device:
    """`product` tells apart cards that plan alike and tune differently, such as the H100 and the H200."""
    facts = (target.backend, target.arch, properties["multiprocessor_count"], target.warp_size)
    spelled = re.sub(r"\W", "", product or "").lower()
    alike = (gpu.name for gpu in GPUS.values() if (gpu.backend, gpu.arch, gpu.multiprocessors, gpu.warp_size) == facts)
    known = (name for name in alike if product is None or name in spelled)
    name = next(known, product or (f"sm{target.arch}" if target.backend == "cuda" else target.arch))
    return Device(name, *facts, properties["max_shared_mem"], parse_version(triton.__version__))


def _descriptor(descriptor: Descriptor, base: Any) -> TensorDescriptor:
    return TensorDescriptor(base, list(descriptor.shape), list(descriptor.strides), list(descriptor.block))


def _with_descriptors(step: Step, pointers: Sequence[Pointer | None], cuda_index: int | None) -> Step:
    templates = {
        position: _descriptor(pointer.descriptor, torch.empty(0, dtype=pointer.dtype, device="meta"))
        for position, pointer in enumerate(pointers)
        if pointer and pointer.descriptor
    }
    follow_m = [position for position, x in enumerate(pointers) if x and x.descriptor and x.descriptor.follows_m]

    def described(stream: int, tensors: Sequence[Any], extent: Extent) -> None:
        if cuda_index is not None:
            ensure_context(cuda_index)
        arguments = list(tensors)
        for position, template in templates.items():
            # This skips the checks, which the plan has made, and takes a fraction of `copy.copy`'s time.
            arguments[position] = object.__new__(type(template))
            vars(arguments[position]).update(vars(template), base=tensors[position])
            if position in follow_m:
                arguments[position].shape = [extent[1].m, template.shape[1]]
        step(stream, arguments, extent)

    return described


def _with_scratch(step: Step, device: torch.device) -> Step:
    def with_scratch(stream: int, tensors: Sequence[Any], extent: Extent) -> None:
        with triton_private.scratch_on(device):
            step(stream, tensors, extent)

    return with_scratch


def _interpreted(value: Any, pointer: Pointer | None, m: int) -> Any:
    if pointer is None or not isinstance(value, Tensor):
        return value
    address, descriptor = triton_private.Address(value.data_ptr(), pointer.dtype), pointer.descriptor
    if descriptor is None:
        return address
    return _descriptor(
        descriptor._replace(shape=(m, descriptor.shape[1])) if descriptor.follows_m else descriptor, address
    )
