"""What a compiled kernel's machine code says of it, with no GPU at hand."""

import re
import subprocess
import tempfile
from collections import Counter
from typing import Any, NamedTuple

import triton

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]+)\*/\s+(?:@\S+\s+)?([\w.]+)(.*?);", re.MULTILINE)


class Resources(NamedTuple):
    registers: int  # for each thread, as is the next
    spill_bytes: int
    shared_bytes: int
    warps: int


def resources(kernel: Any) -> Resources:
    def field(pattern: str) -> int:
        return int(re.findall(pattern + r"\s*(\d+)", text)[0])

    if "cubin" in kernel.asm:
        text = _dump(kernel, "--dump-resource-usage")
        registers, spill_bytes = field("REG:"), field("STACK:") + field("LOCAL:")
    else:
        text = kernel.asm["amdgcn"]
        registers, spill_bytes = field(r"\.vgpr_count:"), field(r"\.private_segment_fixed_size:")
    return Resources(registers, spill_bytes, kernel.metadata.shared, kernel.metadata.num_warps)


def main_loop(kernel: Any) -> Counter[str]:
    """The opcodes of the shortest loop that holds an NVIDIA kernel's first multiply-accumulate."""
    code = [(int(at, 16), opcode, rest) for at, opcode, rest in _INSTRUCTION.findall(_dump(kernel, "--dump-sass"))]
    jumps = [(int(re.findall(r"0x\w+", rest)[-1], 16), at) for at, opcode, rest in code if opcode.startswith("BRA")]
    for pattern in (r"\w*MMA", r"[FD]FMA"):
        for at in (at for at, opcode, _ in code if re.match(pattern, opcode)):
            if loops := [(start, end) for start, end in jumps if start <= at <= end]:
                start, end = min(loops, key=lambda loop: loop[1] - loop[0])
                return Counter(opcode for at, opcode, _ in code if start <= at <= end)
    return Counter()


def _dump(kernel: Any, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
