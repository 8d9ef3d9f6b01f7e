"""A kernel as C++: LLVM's assembly in an `asm` declaration, so that it needs no library and no file beside it."""

import functools
import re

import llvmlite.binding as llvm

from ..cpu.compiler import Function, machine
from ..cpu.kernels.tile import INSTRUCTION_SETS

_FOR_A_WHOLE_FILE = re.compile(r"\s*(\.file|\.section\s+\"\.note\.GNU-stack|#|//|$)")


@functools.cache
def definition(function: Function, instruction_set: str, triple: str | None = None) -> str:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module, name = function.parse(), function.name
    for each in module.functions:
        if each.name.startswith("layered_"):
            each.visibility = "hidden"
        if not each.is_declaration:  # two models in one program may hold the same kernel
            each.linkage = "weak_any"
    compiler = machine(instruction_set, triple or llvm.get_process_triple(), reloc="pic", codemodel="small")
    lines = [line for line in compiler.emit_assembly(module).splitlines() if not _FOR_A_WHOLE_FILE.match(line)]
    text = "\n".join(lines).replace(".L", f".L{name[-12:]}_")  # every module numbers its labels from 0
    extension = ".arch_extension dotprod\n" * ("dot" in INSTRUCTION_SETS[instruction_set].features)
    declaration = f'extern "C" __attribute__((visibility("hidden"))) int64_t {name}(int64_t*);'
    return once(name, f'{declaration}\nasm(R"(\n.pushsection .text\n{extension}{text}\n.popsection\n)");')


def once(name: str, code: str) -> str:
    """Inductor may join the headers of several graphs in one file."""
    return f"#ifndef {name.upper()}\n#define {name.upper()}\n{code}\n#endif\n"
