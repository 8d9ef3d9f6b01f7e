"""Runs the kernels of any instruction set: on this processor, on a model of x86's wider ones, or under qemu."""

import contextlib
import functools
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import llvmlite.binding as llvm
import torch

from tests.cpu.guarded import guarded_output
from torch_layered_mm.backends.prepare import on_processor
from torch_layered_mm.cpu import compiler, program
from torch_layered_mm.cpu.config import CALL_FIELDS
from torch_layered_mm.cpu.kernels.builder import F32, I8, I16, I32, Builder, vector
from torch_layered_mm.cpu.processor import host

HOST = host()
ARM_TOOLS = ("qemu-aarch64", "aarch64-linux-gnu-gcc")
_HALVES = {"pmaddw.d": "pmadd.wd", "pmaddubs.w": "pmadd.ub.sw", "pshuf.b": "pshuf.b"}  # AVX2's names


def why_not(name):
    """None if `running` can run this instruction set."""
    if name in HOST.instruction_sets or (name != "neon" and "avx2" in HOST.instruction_sets):
        return None
    if name == "neon":
        return None if all(map(shutil.which, ARM_TOOLS)) else f"needs {' and '.join(ARM_TOOLS)}"
    return f"this processor has no {name}"


@contextlib.contextmanager
def running(name):
    """Outputs start as NaN, and end at an unreadable page."""
    with contextlib.ExitStack() as stack:

        def patch(*args):
            stack.enter_context(mock.patch.object(*args))

        if name == "neon" and name not in HOST.instruction_sets:
            emulator = Qemu()
            patch(compiler, "load", emulator.load)
            patch(program, "_data_ptr", emulator.address_of)
            patch(torch.Tensor, "data_ptr", lambda tensor: emulator.address_of(tensor))
        elif name not in HOST.instruction_sets:
            patch(Builder, "call", _call_on_avx2)
            patch(Builder, "opaque", lambda b, value, register="r": value)
            engine = compiler._engine("avx2")
            patch(compiler, "_engine", lambda _: engine)
        patch(program, "new_empty", guarded_output)
        stack.enter_context(on_processor(HOST.limited_to(name)))
        yield


def _call_on_avx2(b, name, result, *arguments, call=Builder.call):
    """AVX-512's intrinsics by their definitions in Intel's manual. LLVM itself halves all other wide vectors."""
    if not name.startswith("llvm.x86.avx512."):
        return call(b, name, result, *arguments)
    if narrow := _HALVES.get(name.removeprefix("llvm.x86.avx512.").removesuffix(".512")):
        halves = ([x.pick(range(at * x.count // 2, (at + 1) * x.count // 2)) for x in arguments] for at in (0, 1))
        kind = vector(result.element, result.count // 2)
        return b.concatenate([call(b, f"llvm.x86.avx2.{narrow}", kind, *half) for half in halves])
    if ".permvar." in name:
        table, indices = arguments
        out = b.constant(vector(F32, 16), 0)
        for at in range(16):
            out = b.select((indices & 15).equals(at), table.pick([at] * 16), out)
        return out
    # VNNI: a lane adds its four products of unsigned by signed bytes, or its two of int16.
    (sums, left, right), element, count = arguments, *((I8, 4) if "busd" in name else (I16, 2))
    products = left.view(element).to(I32, signed=element == I16) * right.view(element).to(I32)
    return sum((products.pick(range(first, products.count, count)) for first in range(count)), sums)


# The file holds a count of addresses, the kernel's arguments with offsets in their place, and the tensors' memory.
_MAIN = """
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>
long ENTRY(long *);
int torch_parallel_for(long begin, long end, long grain, void work(long, long, void *), void *context) {
    long middle = end - begin > grain ? (begin + end) / 2 : begin;
    if (begin < middle) work(begin, middle, context);
    work(middle, end, context);
    return 0;
}
int torch_get_num_threads(unsigned *count) { return *count = 2, 0; }
int main(int count, char **arguments) {
    int file = open(arguments[1], O_RDWR);
    long *memory = mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    for (long i = 1; i <= memory[0]; i++) memory[i] += (long)memory;
    return 100 + ENTRY(memory + 1);
}
"""


@functools.cache
def _folder():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return tempfile.TemporaryDirectory()


@functools.cache
def _object(function):
    path = Path(_folder().name) / f"{function.name}.o"
    path.write_bytes(
        compiler.machine("neon", "aarch64-unknown-linux-gnu", reloc="static", codemodel="small").emit_object(
            function.parse()
        )
    )
    return path


@functools.cache
def _program(*functions):
    path, flags = Path(_folder().name) / functions[-1].name, ["-static", f"-DENTRY={functions[-1].name}"]
    command = [ARM_TOOLS[1], *flags, *map(_object, functions), "-o", path, "-x", "c", "-"]
    subprocess.run(command, input=_MAIN, text=True, check=True)
    return path


class Qemu:
    """Each call runs as a program of its own, on a copy of its tensors' storages."""

    def __init__(self):
        self.storages = {}

    def address_of(self, tensor):
        address = torch._C.TensorBase.data_ptr(tensor)
        self.storages[address] = tensor.untyped_storage()
        return address

    def load(self, functions, instruction_set):
        is_encoder, out = len(functions) == 1, CALL_FIELDS.index("out")
        return functools.partial(self.run, _program(*functions), *((3, (1, 2)) if is_encoder else (out + 1, (out,))))

    def run(self, program, addresses, outputs, arguments):
        fields, memory, places = list(struct.unpack(f"{len(arguments) // 8}q", arguments)), bytearray(), {}
        start = 8 + len(arguments)
        for index in filter(fields.__getitem__, range(addresses)):
            storage = self.storages[fields[index]]
            places[index] = start + len(memory), torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
            fields[index] += places[index][0] - storage.data_ptr()
            memory += places[index][1].tobytes()
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(struct.pack(f"{len(fields) + 1}q", addresses, *fields) + memory)
            command = [ARM_TOOLS[0], "-cpu", "neoverse-n1", program, file.name]
            status = subprocess.run(command).returncode - 100
            after = Path(file.name).read_bytes()
        assert status >= 0, f"the kernel crashed with {status + 100}"
        for offset, array in map(places.get, outputs):
            array[:] = memoryview(after)[offset : offset + len(array)]
        self.storages.clear()
        return status
