"""Turns kernels into machine code for this processor, with LLVM."""

import ctypes
import functools
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import torch

from .config import DIRECT_ROWS, PANEL, EncodeConfig, KernelConfig, WeightConfig
from .kernels import batch, encode, epilogue, global_, groups, rows, vecmat
from .kernels.tile import INSTRUCTION_SETS

Entry = Callable[..., int]

_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # a child must not inherit a compilation that is half done
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Function(NamedTuple):
    """One layer of a kernel, in a module of its own, so that the kernels that have it in common compile it once."""

    generate: Callable[..., Any]
    config: tuple[Any, ...]

    @property
    def name(self) -> str:
        digest = hashlib.sha256(repr((self.generate.__name__, self.config)).encode()).hexdigest()[:24]
        return f"layered_{self.generate.__module__.rpartition('.')[2].strip('_')}_{digest}"

    def parse(self) -> llvm.ModuleRef:
        module = llvm.parse_assembly(str(self.generate(self.name, *self.config).module))
        module.verify()
        return module


def functions_of(config: KernelConfig, row_count: int) -> list[Function]:
    """The last is the entry, which calls the others. A grouped one has a K loop for each height up to `row_count`."""
    heights = [*range(1, DIRECT_ROWS + 1), PANEL]
    counts = [row_count] if config.ids is None else heights[: heights.index(row_count) + 1]
    first, last = Function(rows.generate, (config.rows,)), Function(epilogue.generate, (config.epilogue,))
    products = [_k_loop(config.weight, count) for count in counts]
    shared = config.weight, batch.Layers(first.name, tuple(each.name for each in products), last.name)
    if config.ids is None:
        return [first, *products, last, Function(batch.generate, shared)]
    return [first, *products, last, Function(groups.generate, (*shared, row_count, config.ids))]


def _k_loop(config: WeightConfig, row_count: int) -> Function:
    if row_count == 1 and vecmat.serves(config):
        return Function(vecmat.generate, (config,))
    return Function(global_.generate, (config, row_count))


def can_execute() -> bool:
    """Whether this process may make memory executable. LLVM goes on regardless, and the kernel's call would end it."""
    try:
        llvm.check_jit_execution()
    except OSError:
        return False
    return True


def compile_kernel(config: KernelConfig, row_count: int) -> Entry:
    return load(functions_of(config, row_count), config.weight.tile.instruction_set)


def compile_encoder(config: EncodeConfig) -> Entry:
    return load([Function(encode.generate, (config,))], config.instruction_set)


def load(functions: list[Function], instruction_set: str) -> Entry:
    with _lock:
        *_, address = (_compile(function, instruction_set) for function in functions)
    return ctypes.CFUNCTYPE(ctypes.c_int)(address)  # bytes pass as their address, and a call releases the GIL


def machine(instruction_set: str, triple: str, **options: Any) -> llvm.TargetMachine:
    isa = INSTRUCTION_SETS[instruction_set]
    features = ",".join(f"+{feature}" for feature in (*isa.features.values(), *isa.flags))
    return llvm.Target.from_triple(triple).create_target_machine(features=features, **options)


@functools.cache
def _compile(function: Function, instruction_set: str) -> int:
    engine = _engine(instruction_set)
    engine.add_module(function.parse())
    engine.finalize_object()
    return engine.get_function_address(function.name)


@functools.cache
def _engine(instruction_set: str) -> llvm.ExecutionEngine:
    """It owns the machine code."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    library = ctypes.CDLL(str(next(Path(torch.__file__).with_name("lib").glob("*torch_cpu.[sd]*"))))
    for name in ("torch_parallel_for", "torch_get_num_threads"):
        llvm.add_symbol(name, ctypes.cast(getattr(library, name), ctypes.c_void_p).value)
    return llvm.create_mcjit_compiler(
        llvm.parse_assembly(""), machine(instruction_set, llvm.get_process_triple(), jit=True)
    )
