"""What a compiled kernel's machine code says of it, with no GPU at hand."""

import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import triton


class Resources(NamedTuple):
    registers: int  # for each thread, as is the next
    spill_bytes: int
    shared_bytes: int
    warps: int


def resources(kernel: Any) -> Resources:
    def field(pattern: str) -> int:
        return int(re.findall(pattern + r"\s*(\d+)", text)[0])

    if "cubin" in kernel.asm:
        text = cuobjdump(kernel, "--dump-resource-usage")
        registers, spill_bytes = field("REG:"), field("STACK:") + field("LOCAL:")
    else:
        text = kernel.asm["amdgcn"]
        registers, spill_bytes = field(r"\.vgpr_count:"), field(r"\.private_segment_fixed_size:")
    return Resources(registers, spill_bytes, kernel.metadata.shared, kernel.metadata.num_warps)


def cuobjdump(kernel: Any, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
