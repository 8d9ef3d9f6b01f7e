"""The C++ function that runs a kernel, and all that must be defined before it."""

import array
import hashlib
import importlib.resources
import math
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from ..cpu.compiler import Function, functions_of
from ..cpu.config import CALL_FIELDS, DIRECT_ROWS, NO_MEMORY, PANEL, row_count
from ..cpu.kernels.tile import INSTRUCTION_SETS
from ..replaying.steps import Place
from .assembly import definition, once
from .attention import DirectAttention
from .products import Product

_HEADER = importlib.resources.files(__package__).joinpath("layered.h").read_text(encoding="utf-8")
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def product_function(product: Product, instruction_set: str) -> tuple[str, list[str]]:
    """Its name, and the definitions. It takes the count, and the addresses of the slots' tensors and of the output."""
    program, dtype = product.program, product.program.out_dtype
    counts = [int(product.count)] if is_concrete_int(product.count) else range(1, DIRECT_ROWS + 2)
    kernels = [functions_of(program.kernel, row_count(max(count, 1) * program.strip_rows_each)) for count in counts]
    exact = functions_of(program.in_float32, PANEL) if program.kernel.epilogue.reports_overflow else kernels[0]
    addresses = [f"x{slot}" for slot in program.slots if slot is not None]
    words = ["0" if slot is None else f"int64_t(x{slot})" for slot in program.slots]
    words += "int64_t(out)", f"count * {program.rows_each}", "layered::threads_are_lost"
    words += map(str, array.array("q", program.constants))
    infinity = torch.tensor(math.inf, dtype=dtype).view(_BITS[dtype.itemsize]).item()
    body = (
        f"(int64_t count, {''.join(f'const void* {x}, ' for x in addresses)}void* out) {{\n"
        f"  layered::require_instructions();\n"
        f"  static constexpr layered::Entry entries[] = {{{', '.join(kernel[-1].name for kernel in kernels)}}};\n"
        f"  int64_t words[] = {{{', '.join(words)}}};\n"
        f"  layered::multiply<uint{8 * dtype.itemsize}_t, {infinity:#x}>(\n"
        f"      entries, {exact[-1].name}, words, count, count * {math.prod(program.out_shape)});\n}}"
    )
    return _named("product", body, [function for kernel in (*kernels, exact) for function in kernel], instruction_set)


def attention_function(call: DirectAttention, instruction_set: str) -> tuple[str, list[str]]:
    draft: Any = call.draft()
    _, *words = (f"int64_t(x{word.storage})" if isinstance(word, Place) else str(word) for word in draft.words)
    addresses = (f"const void* x{at}" for at in range(sum(map(bool, call.layouts)) + 1))
    body = (
        f"({', '.join(addresses)}) {{\n  layered::require_instructions();\n"
        f"  int64_t words[] = {{layered::threads_are_lost, {', '.join(words)}}};\n  {draft.function.name}(words);\n}}"
    )
    return _named("attending", body, [draft.function], instruction_set)


def _named(kind: str, body: str, functions: list[Function], instruction_set: str) -> tuple[str, list[str]]:
    name = f"layered_{kind}_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    kernels = (definition(function, instruction_set) for function in functions)
    return name, [_header(instruction_set), *kernels, once(name, f"static void {name}{body}")]


def _header(instruction_set: str) -> str:
    features = INSTRUCTION_SETS[instruction_set].features.values()
    settings = {
        "INSTRUCTION_SET": f'"{instruction_set}"',
        "X86_FEATURES": " && ".join(f'__builtin_cpu_supports("{feature}")' for feature in features),
        "OUT": CALL_FIELDS.index("out"),
        "NO_MEMORY": NO_MEMORY,
    }
    return once("layered_h", "".join(f"#define LAYERED_{name} {value}\n" for name, value in settings.items()) + _HEADER)


def level_note(instruction_set: str) -> str:
    """Has glibc refuse to load a library on an older x86, where Inductor's own code would crash before any check."""
    is_wide = "avx512_f" in INSTRUCTION_SETS[instruction_set].features

    def note(level: int) -> str:  # NT_GNU_PROPERTY_TYPE_0 with GNU_PROPERTY_X86_ISA_1_NEEDED, from the x86-64 psABI
        fields = f'.p2align 3\n.long 4, 16, 5\n.asciz "GNU"\n.long 0xc0008002, 4, {1 << level - 1}, 0'
        return f'asm(R"(\n.pushsection .note.gnu.property,"a",@note\n{fields}\n.popsection\n)");'

    notes = f"#if defined(__AVX512F__)\n{note(4)}\n#elif defined(__x86_64__)\n{note(3 + is_wide)}\n#endif"
    return once("layered_level", notes)
