"""A kernel as C++: LLVM's assembly in an `asm` declaration, so that it needs no library and no file beside it."""

import functools
import re

import llvmlite.binding as llvm

from ..cpu.compiler import Function, machine

_FOR_A_WHOLE_FILE = re.compile(r"\s*(\.file|\.section\s+\"\.note\.GNU-stack|#|//|$)")
_SDOT = re.compile(r"sdot\s+v(\d+)\.4s, v(\d+)\.16b, v(\d+)\.(?:16b|4b\[(\d)\])")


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
    text = _SDOT.sub(_encoded_sdot, text)
    declaration = f'extern "C" __attribute__((visibility("hidden"))) int64_t {name}(int64_t*);'
    return once(name, f'{declaration}\nasm(R"(\n.pushsection .text\n{text}\n.popsection\n)");')


def _encoded_sdot(match: re.Match[str]) -> str:
    """GNU as takes it only from ARMv8.2 on, and an `.arch` directive would bind the compiler's own code too."""
    sums, left, right, lane = match.groups()
    opcode = 0x4E809400 if lane is None else 0x4F80E000 | int(lane) % 2 << 21 | int(lane) // 2 << 11
    return f".inst {opcode | int(right) << 16 | int(left) << 5 | int(sums):#x}"


def once(name: str, code: str) -> str:
    """Inductor may join the headers of several graphs in one file."""
    return f"#ifndef {name.upper()}\n#define {name.upper()}\n{code}\n#endif\n"
