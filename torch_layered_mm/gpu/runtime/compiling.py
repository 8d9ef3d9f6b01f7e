"""From a planned launch to what Triton takes: a constexpr config, a signature and a compiled kernel."""

import functools
import hashlib
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...errors import InvalidInputError
from ...problem.problem import ALIGNMENT
from ..kernels import entries
from ..lower.config import Sizes
from ..lower.launch import Launch, Pointer
from ..target.device import Device
from . import triton_private


class Constants:
    """A config in the form that kernels read: dtypes are Triton's, and `wrap` has been applied to every field.

    Triton names and caches a specialization by the `repr` of its constexprs, so that is a digest of the contents.
    """

    def __init__(self, config: Any, wrap: Callable[[Any], Any]) -> None:
        contents = []
        for name, value in config._asdict().items():
            value = _lowered(value, wrap)
            contents.append(getattr(value, "cache_key", None) or repr(value))  # a jit function counts by its source
            setattr(self, name, wrap(value))
        self._name = f"{type(config).__name__}_{hashlib.sha256(repr(contents).encode()).hexdigest()[:20]}"

    def __repr__(self) -> str:
        return self._name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constants) and other._name == self._name

    def __hash__(self) -> int:
        return hash(self._name)


def _lowered(value: Any, wrap: Callable[[Any], Any]) -> Any:
    if hasattr(value, "_asdict"):
        return Constants(value, wrap)
    if isinstance(value, tuple):
        return tuple(wrap(_lowered(item, wrap)) for item in value)
    return triton_private.DTYPES[value] if isinstance(value, torch.dtype) else value


class Typed(NamedTuple):
    """An argument as the compiler knows it."""

    type: str
    divisor: int = 1
    constant: Any = None
    text: str = ""  # tells apart constants that are equal, such as 1 and 1.0


Argument = Typed | tuple[Typed, ...]
ABSENT = Typed("constexpr")


def is_jit_function(function: Any) -> bool:
    return isinstance(function, triton.JITFunction)


def typed_argument(name: str, value: Any) -> Typed:
    """How the compiler is to see one argument of a caller's own function."""
    if isinstance(value, torch.Tensor) and value.dtype in triton_private.DTYPES:
        return Typed(f"*{triton_private.type_name(value.dtype)}", math.gcd(value.data_ptr(), ALIGNMENT))
    if isinstance(value, tl.constexpr):
        return Typed("constexpr", constant=value.value, text=repr(value))
    if isinstance(value, int) and abs(value) < 2**63:
        return Typed("i32" if abs(value) < 2**31 else "i64", math.gcd(value, ALIGNMENT))
    if isinstance(value, float):
        return Typed("fp32")
    raise InvalidInputError(f"{name} holds a {type(value).__name__}; expected real tensors, numbers and tl.constexpr")


def compile_launch(
    launch: Launch, device: Device, card: Hashable = None, virtual: Mapping[str, tuple[Typed, ...]] | None = None
) -> Any:
    """The compiled kernel of a launch. Compiling needs no GPU.

    A kernel can be loaded on one card only, so each `card` gets its own. `virtual` has the types of the arguments
    of a caller's own functions.
    """
    index = triton_private.type_name(launch.offsets)
    pointers = (ABSENT if x is None else (virtual or {}).get(x.name, _typed(x)) for x in launch.pointers)
    sizes = Sizes(*(Typed("i32", divisor) for divisor in launch.size_divisors))
    arguments = (*pointers, sizes, tuple(_stride(launch, slot, index) for slot in range(len(launch.strides))))
    options: dict[str, Any] = {"num_warps": launch.warps, "num_stages": launch.stages}
    options["enable_fp_fusion"] = True  # its default changes in Triton 3.10, and with it the bits
    if launch.config.batch.dependent:
        options["launch_pdl"] = True
    if launch.max_registers:
        options["maxnreg"] = launch.max_registers
    return _compile(launch.entry, launch.config, arguments, tuple(options.items()), device, card)


def _stride(launch: Launch, slot: int, index: str) -> Typed:
    is_batch_size = slot < launch.config.batch.rank
    return Typed("i32" if is_batch_size else index, launch.stride_divisors[slot])


def _typed(pointer: Pointer) -> Typed:
    name = triton_private.type_name(pointer.dtype)
    if pointer.descriptor:
        return Typed(f"tensordesc<{name}{list(pointer.descriptor.block)}>")
    return Typed(f"*{name}", pointer.alignment)


@functools.lru_cache(maxsize=4096)
def _compile(
    entry: str, config: Any, arguments: tuple[Argument, ...], options: Any, device: Device, card: Hashable
) -> Any:
    types: list[Any] = []
    leaves: dict[tuple[int, ...], Typed] = {}
    for position, argument in enumerate((*arguments, Typed("constexpr", constant=Constants(config, tl.constexpr)))):
        if isinstance(argument, Typed):
            types.append(argument.type)
            leaves[position,] = argument
        else:
            names = [member.type for member in argument]
            types.append(Sizes(*names) if isinstance(argument, Sizes) else tuple(names))
            leaves |= {(position, place): member for place, member in enumerate(argument)}
    constants = {path: leaf.constant for path, leaf in leaves.items() if leaf.type == "constexpr"}
    divisors = {path: leaf.divisor for path, leaf in leaves.items()}
    target = (device.backend, device.arch, device.warp_size)
    return triton_private.compile_kernel(
        getattr(entries, entry), tuple(types), constants, divisors, target, dict(options)
    )
