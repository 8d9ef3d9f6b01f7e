"""The virtual launch: the same selection, setup and layers, on Triton functions that the caller supplies."""

from typing import Any

from torch import Tensor

from .backends import CPU_BACKENDS, cache, current_backend
from .backends.prepare import prepare
from .call.strategy import Strategy
from .errors import InvalidInputError, UnavailableError
from .gpu.runtime import devices
from .gpu.virtual import VirtualInput, VirtualOutput
from .problem.explanation import Explanation
from .problem.signature import Card, Signature
from .quant.storage import check_storage


def launch_kernel_virtual(
    lhs: VirtualInput,
    rhs: VirtualInput,
    out: VirtualOutput,
    *,
    m: int,
    n: int,
    k: int,
    batches: int = 1,
    activation: str | None = None,
    strategy: Strategy | str | None = None,
) -> Explanation:
    """Writes `activation(lhs @ rhs)` through `out`, and returns the plan that did it. It has no gradient.

    Args:
        lhs, rhs: the (M, K) and the (N, K) operand.
        out: takes the (M, N) result.
        m, n, k, batches: the sizes.
        activation, strategy: as in `mm`.
    """
    parts: dict[str, Any] = {"lhs": lhs, "rhs": rhs, "out": out}
    for name, part in parts.items():
        kind = VirtualOutput if name == "out" else VirtualInput
        if not isinstance(part, kind) or not isinstance(part.args, tuple):
            raise InvalidInputError(f"{name} is {part!r}; expected a {kind.__name__} whose args are a tuple")
        for arg in part.args:
            check_storage(f"a tensor in {name}.args", arg)
    for name, size in (("m", m), ("n", n), ("k", k), ("batches", batches)):
        if type(size) is not int or size < 0:
            raise InvalidInputError(f"{name} is {size!r}; expected an integer of 0 or more")
    found = {arg.device for part in parts.values() for arg in part.args if isinstance(arg, Tensor)}
    if len(found) != 1:
        raise InvalidInputError(f"the args hold tensors on {sorted(map(str, found))}; expected exactly one device")
    device, backend = found.pop(), current_backend()
    if device.type == "cpu" and backend in CPU_BACKENDS:
        raise UnavailableError("the args are CPU tensors, and the CPU path runs no Triton; use backend('interpreter')")
    devices.launcher_for(device, backend)  # says so by name if Triton is missing
    from .gpu.runtime.compiling import is_jit_function, typed_argument

    for name, part in parts.items():
        if not is_jit_function(part[0]):
            raise InvalidInputError(f"{name}.{part._fields[0]} is {part[0]!r}; expected a function under triton.jit")
    arguments = {name: part.args or (0,) for name, part in parts.items()}  # Triton's launchers want no empty tuple
    types = tuple(tuple(typed_argument(f"{name}.args", arg) for arg in args) for name, args in arguments.items())
    bare = tuple(part._replace(args=()) for part in parts.values())
    options = bare, types, (batches, m, n, k), activation, Strategy.parse(strategy)
    card = Card(device, devices.context(device, backend), devices.allows_tf32())
    return cache.prepared(Signature("virtual", backend, card, options), prepare)(tuple(arguments.values()))
