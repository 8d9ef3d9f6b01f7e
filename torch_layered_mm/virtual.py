"""The virtual launch: the same selection, setup and layers, on Triton functions that the caller supplies."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .backends import CPU_BACKENDS, cache, current_backend
from .call.call import Call
from .call.checks import check
from .call.strategy import Strategy
from .errors import InvalidInputError, LineSizeError, UnavailableError
from .explaining import Explanation, explanation
from .gpu.runtime import devices
from .gpu.tuning.choice import allows_tf32, choose_plan
from .problem.problem import ALIGNMENT, Axis, Layout, OperandLayout, Problem, Virtual
from .quant.dtypes import FLOAT8S

MAX_LINE_SIZE = 64


class VirtualInput(NamedTuple):
    """An operand that a Triton function produces, one (rows, K) tile at a time.

    Args:
        read: `read(args, batch, rows, ks, mask)` gives the tile, with 0 outside `mask`. `rows` is a column of indices
            along M or N, and `ks` a row of indices along K.
        args: tensors, numbers and `tl.constexpr`s for it.
        dtype: of its tiles.
        line_size: how many values along K it reads together.
    """

    read: Any
    args: tuple[Any, ...]
    dtype: torch.dtype
    line_size: int = 1


class VirtualOutput(NamedTuple):
    """A Triton function that stores the result, one tile at a time.

    Args:
        write: `write(args, batch, rows, cols, mask, values)`, with the values in the sum's dtype.
        args: tensors, numbers and `tl.constexpr`s for it.
        line_size: how many values along N it writes together.
    """

    write: Any
    args: tuple[Any, ...]
    line_size: int = 1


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
    request = bare, types, (batches, m, n, k), activation, Strategy.parse(strategy), device
    key = devices.context(device, backend), allows_tf32(), request
    return (cache.find(key) or cache.remember(key, _prepare(*request)))(tuple(arguments.values()))


def _prepare(
    parts: tuple[Any, ...],
    types: tuple[Any, ...],
    sizes: tuple[int, int, int, int],
    activation: str | None,
    strategy: Strategy,
    device: torch.device,
) -> Callable[[tuple[Any, ...]], Explanation]:
    launcher = devices.launcher_for(device, current_backend())
    lhs, rhs, out = parts
    plan = choose_plan(_problem(lhs, rhs, out, sizes, activation, strategy), strategy, launcher.device)
    names = ("lhs", "rhs", "out")
    steps = launcher.steps(plan.launches, (*names, *plan.buffers), dict(zip(names, types, strict=True)))
    explained = explanation(plan)

    def run(arguments: tuple[Any, ...]) -> Explanation:
        buffers = (torch.empty(count, dtype=dtype, device=device) for count, dtype, _ in plan.buffers.values())
        launcher.run(steps, (None, *arguments, *buffers))
        return explained

    return run


def _problem(
    lhs: VirtualInput,
    rhs: VirtualInput,
    out: VirtualOutput,
    sizes: tuple[int, int, int, int],
    activation: str | None,
    strategy: Strategy,
) -> Problem:
    batches, m, n, k = sizes
    for name, part in (("lhs", lhs), ("rhs", rhs)):
        if not isinstance(part.dtype, torch.dtype) or part.dtype in FLOAT8S:
            raise InvalidInputError(
                f"{name}.dtype is {part.dtype!r}; expected a float of 16 bits or more, or an integer"
            )
    shapes = torch.empty(m, k, dtype=lhs.dtype, device="meta"), torch.empty(k, n, dtype=rhs.dtype, device="meta")
    checked = check(Call.of(*shapes, activation=activation, strategy=str(strategy)))
    for name, size, axis, extent in (
        ("lhs", lhs.line_size, "K", k),
        ("rhs", rhs.line_size, "K", k),
        ("out", out.line_size, "the output's N", checked.out_shape[-1]),
    ):
        if type(size) is not int or size < 1 or math.gcd(extent, MAX_LINE_SIZE) % size:
            raise LineSizeError(
                f"{name}.line_size is {size!r}; expected a power of two up to {MAX_LINE_SIZE} that divides {axis} = "
                f"{extent}, such as {math.gcd(extent, ALIGNMENT)}"
            )

    batch = (batches,) if batches != 1 else ()
    axes = (Axis(1, 0),) * (len(batch) + 2)  # the functions find their own addresses
    return Problem(
        batch, m, n, k,
        lhs=OperandLayout(Layout(lhs.dtype, axes), virtual=Virtual(lhs.read, lhs.line_size)),
        rhs=OperandLayout(Layout(rhs.dtype, axes), virtual=Virtual(rhs.read, rhs.line_size)),
        out=Layout(checked.epilogue_dtype, axes),
        sum_dtype=checked.sum_dtype,
        epilogue_dtype=checked.epilogue_dtype,
        activation=activation,
        writer=Virtual(out.write, out.line_size),
    )  # fmt: skip
