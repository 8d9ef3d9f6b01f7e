"""Turns kernels into machine code for this processor, with LLVM."""

import ctypes
import functools
import hashlib
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import torch

from .config import DIRECT_ROWS, PANEL, EncodeConfig, KernelConfig
from .kernels import batch, encode, epilogue, global_, groups, rows
from .kernels.tile import INSTRUCTION_SETS

Entry = Callable[..., int]

# PyTorch's names for features, and LLVM's. LLVM's own detection misses ARM's dot product.
_FEATURES = {
    "avx2": "avx2", "fma3": "fma", "f16c": "f16c", "avx512_f": "avx512f", "avx512_bw": "avx512bw",
    "avx512_dq": "avx512dq", "avx512_vl": "avx512vl", "avx512_vnni": "avx512vnni", "avx512_bf16": "avx512bf16",
    "amx_bf16": "amx-bf16", "amx_fp16": "amx-fp16", "neon": "neon", "dot": "dotprod", "bf16": "bf16",
}  # fmt: skip
# Those with which oneDNN's 16-bit products are faster than a float32 kernel can be.
_HALF_FEATURES = {torch.bfloat16: ("amx-bf16", "avx512bf16", "bf16"), torch.float16: ("amx-fp16",)}

_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # a child must not inherit a compilation that is half done
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Processor(NamedTuple):
    name: str
    triple: str
    features: frozenset[str]

    @property
    def instruction_sets(self) -> list[str]:
        """Those that it has, the best first."""
        return [name for name, isa in INSTRUCTION_SETS.items() if self.features.issuperset(isa.features)]

    def limited_to(self, instruction_set: str) -> "Processor":
        return self._replace(features=frozenset(INSTRUCTION_SETS[instruction_set].features))

    def multiplies(self, dtype: torch.dtype) -> bool:
        return torch.backends.mkldnn.is_available() and not self.features.isdisjoint(_HALF_FEATURES.get(dtype, ()))

    def machine(self, **options: Any) -> llvm.TargetMachine:
        features = [*sorted(self.features)]
        features += ["64bit"] if self.triple.startswith("x86_64") else []
        features += ["fast-dpwssd"] if "avx512vnni" in features else []  # else LLVM splits that instruction in two
        text = ",".join(f"+{feature}" for feature in features)
        return llvm.Target.from_triple(self.triple).create_target_machine(features=text, **options)


@functools.cache
def processor() -> Processor:
    capabilities = torch.cpu.get_capabilities()
    features = frozenset(feature for name, feature in _FEATURES.items() if capabilities.get(name))
    return Processor(capabilities["cpu_name"], llvm.get_process_triple(), features)


class Function(NamedTuple):
    """One layer of a kernel, in a module of its own, so that the kernels that have it in common compile it once."""

    generate: Callable[..., Any]
    config: tuple[Any, ...]

    @property
    def name(self) -> str:
        digest = hashlib.sha256(repr(self.config).encode()).hexdigest()[:24]
        return f"layered_{self.generate.__module__.rpartition('.')[2].strip('_')}_{digest}"

    def parse(self) -> llvm.ModuleRef:
        module = llvm.parse_assembly(str(self.generate(self.name, *self.config).module))
        module.verify()
        return module


def functions_of(config: KernelConfig, row_count: int) -> list[Function]:
    """The last is the entry, which calls the others."""
    functions, names = _layers(config, [row_count])
    return [*functions, Function(batch.generate, (config.weight, names))]


def _layers(config: KernelConfig, row_counts: Sequence[int]) -> tuple[list[Function], batch.Layers]:
    first, last = Function(rows.generate, (config.rows,)), Function(epilogue.generate, (config.epilogue,))
    products = [Function(global_.generate, (config.weight, count)) for count in row_counts]
    return [first, *products, last], batch.Layers(first.name, tuple(each.name for each in products), last.name)


def compile_kernel(config: KernelConfig, row_count: int) -> Entry:
    return load(functions_of(config, row_count))


def compile_grouped(config: KernelConfig, tallest: int, ids: torch.dtype) -> Entry:
    """It has a K loop for each height of a strip up to `tallest`, and takes the address of the ids too."""
    counts = [*range(1, DIRECT_ROWS + 1), PANEL]
    functions, names = _layers(config, counts[: counts.index(tallest) + 1])
    return load([*functions, Function(groups.generate, (config.weight, names, tallest, ids))])


def compile_encoder(config: EncodeConfig) -> Entry:
    return load([Function(encode.generate, (config,))])


def load(functions: list[Function]) -> Entry:
    with _lock:
        *_, address = (_compile(function, processor()) for function in functions)
    return ctypes.CFUNCTYPE(ctypes.c_int)(address)  # bytes pass as their address, and a call releases the GIL


@functools.cache
def _compile(function: Function, target: Processor) -> int:
    engine = _engine(target)
    engine.add_module(function.parse())
    engine.finalize_object()
    return engine.get_function_address(function.name)


@functools.cache
def _engine(target: Processor) -> llvm.ExecutionEngine:
    """It owns the machine code."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    library = ctypes.CDLL(str(next(Path(torch.__file__).with_name("lib").glob("*torch_cpu.[sd]*"))))
    llvm.add_symbol("torch_parallel_for", ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine(jit=True))
