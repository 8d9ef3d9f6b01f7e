"""Every use of Triton's private API. tests/gpu/runtime/test_triton_private.py fails when one of these moves."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver
from triton.compiler import ASTSource
from triton.runtime import _allocation
from triton.runtime.jit import JITFunction, mangle_type

# The interpreter patches Triton's language for the whole process, so it must not overlap with a compilation.
LOCK = threading.RLock()

DTYPES = {
    torch.float64: tl.float64,
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.float8_e5m2: tl.float8e5,
    torch.bool: tl.int1,
    torch.int8: tl.int8,
    torch.uint8: tl.uint8,
    torch.int16: tl.int16,
    torch.int32: tl.int32,
    torch.int64: tl.int64,
}


def is_cuda(driver: object) -> bool:
    return isinstance(driver, CudaDriver)


def type_name(dtype: torch.dtype) -> str:
    """The dtype as a kernel's signature spells it."""
    return "u1" if dtype == torch.bool else DTYPES[dtype].name.replace("uint", "u").replace("int", "i")


def compile_kernel(
    function: JITFunction,
    types: tuple[Any, ...],
    constants: dict[tuple[int, ...], Any],
    divisors: dict[tuple[int, ...], int],
    target: tuple[str, int | str, int],
    options: dict[str, Any],
) -> Any:
    """Compiles for any target, with exactly the given assumptions. Paths index the arguments and their tuples."""
    attributes = {path: [["tt.divisibility", divisor]] for path, divisor in divisors.items() if divisor > 1}
    source = ASTSource(function, dict(zip(function.arg_names, types, strict=True)), constants, attributes)
    with LOCK:
        return triton.compile(source, target=GPUTarget(*target), options=options)


def launcher(kernel: Any) -> Callable[[int, Any, Any], None]:
    """Loads a kernel on the current device, and returns a function of the stream, the tensors and the extent."""
    with LOCK:
        if (unfit := getattr(kernel, "unfit", None)) is not None:  # Triton would raise it again only at the launch
            raise unfit
        try:
            run = kernel.run
        except triton.OutOfResources as error:
            kernel.unfit = error
            raise
    function, metadata, knobs = kernel.function, kernel.packed_metadata, triton.knobs.runtime

    def launch(stream: int, tensors: Any, extent: Any) -> None:
        (grid, sizes, strides), hook = extent, knobs.launch_enter_hook
        if getattr(hook, "calls", hook):  # a profiler is listening
            kernel[grid](*tensors, sizes, strides, None, stream=stream)
        else:
            run(*grid, stream, function, metadata, None, None, None, *tensors, sizes, strides, None)

    return launch


@contextlib.contextmanager
def scratch_on(device: torch.device) -> Iterator[None]:
    """Lends kernels scratch memory from PyTorch, and leaves the user's allocator as it was."""
    token = _allocation._allocator.set(lambda size, *_: torch.empty(size, dtype=torch.uint8, device=device))
    try:
        yield
    finally:
        _allocation._allocator.reset(token)


class Address:
    """All that the interpreter asks of a tensor."""

    def __init__(self, address: int, dtype: torch.dtype) -> None:
        self.data_ptr = lambda: address
        self.dtype = dtype


def interpret(function: JITFunction, grid: tuple[int, int, int], arguments: tuple[Any, ...], config: Any) -> None:
    """Runs one launch in the interpreter, whatever TRITON_INTERPRET says."""
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    with LOCK, np.errstate(all="ignore"):
        mangle_type(0)  # its first call imports Gluon, which would keep copies of the patched functions
        patches = interpreter._patch_lang(_sees_the_language)
        try:
            patches.set_attr(
                JITFunction, "__call__", lambda self, *args, **kwargs: _rewritten(self.fn)(*args, **kwargs)
            )
            # NumPy 2.5 no longer turns an array of one element into an int.
            patches.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
            patches.set_attr(type(builder), "cast_impl", _cast(type(builder).cast_impl))
            patches.set_attr(type(builder), "create_fp_to_fp", lambda self, source, to, _: self.cast_impl(source, to))
            patches.set_attr(type(builder), "create_dot", _dot)
            patches.set_attr(type(builder), "create_splat", _splat)
            values = [interpreter._implicit_cvt(value) for value in arguments]
            builder.set_grid_dim(*grid)
            for position in positions(grid):
                builder.set_grid_idx(*position)
                _rewritten(function.fn)(*values, config)
        finally:
            patches.restore()


def positions(grid: tuple[int, int, int]) -> Iterator[tuple[int, ...]]:
    return itertools.product(*map(range, grid))


def _sees_the_language() -> None:
    """`_patch_lang` patches the language modules that it finds among a function's globals."""


_language_core = tl.core


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function).rewrite()


def _cast(original: Callable[..., Any]) -> Callable[..., Any]:
    """The interpreter truncates to bf16 and mangles its subnormals and NaNs, so PyTorch does those casts."""
    from triton.runtime.interpreter import TensorHandle, _get_np_dtype

    torch_dtypes = {theirs: ours for ours, theirs in DTYPES.items()}

    def cast(builder: Any, source: Any, to: Any) -> Any:
        ends = source.dtype.scalar, to.scalar
        if not any(dtype.is_bf16() or dtype.is_fp8() for dtype in ends):
            return original(builder, source, to)
        raw = torch.from_numpy(np.array(source.data).reshape(-1).view(np.uint8))
        data = raw.view(torch_dtypes[ends[0]]).to(torch_dtypes[ends[1]]).view(torch.uint8).numpy()
        return TensorHandle(data.view(_get_np_dtype(to)).reshape(source.data.shape), to.scalar)

    return cast


def _dot(builder: Any, left: Any, right: Any, total: Any, *_: Any) -> Any:
    """The interpreter's own multiplies the bits of bf16 as integers, and its BLAS sums each row in another order."""
    from triton.runtime.interpreter import TensorHandle

    left, right = (builder.cast_impl(operand, total.dtype).data for operand in (left, right))
    return TensorHandle(
        np.einsum("...ik,...kj->...ij", left, np.ascontiguousarray(right)) + total.data, total.dtype.scalar
    )


def _splat(builder: Any, kind: Any, scalar: Any) -> Any:
    """The interpreter's own makes integers of a comparison's result, which Triton 3.9 then refuses as a mask."""
    from triton.runtime.interpreter import TensorHandle

    return TensorHandle(np.full(kind.shape, scalar.data.reshape(-1)[0], scalar.data.dtype), kind.scalar)
