"""The budgets on plans and machine code. Each check returns what a case breaks."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from benchmarks.compiling import main_loop
from torch_layered_mm.backends.gpu import lowering, machine_code
from torch_layered_mm.plan.lower.launch import Launch
from torch_layered_mm.plan.planner import Plan
from torch_layered_mm.plan.select.resources import step_bytes
from torch_layered_mm.plan.select.unpacking import UNPACK_ROWS
from torch_layered_mm.plan.target.device import REGISTERS, Device
from torch_layered_mm.tuning.cases import Case

# A regression snapshot, rounded to a tenth: main-loop instructions for each weight on the H100, with bf16 activations
# and M of 8 or less.
INSTRUCTIONS = {
    "int4-g128": 2.7, "uint4-g128": 2.8, "int4-g32": 3.1, "int8-channel": 3.3, "int8-g128": 3.3,
    "e4m3-channel": 3.0, "int2-g128": 3.2, "mxfp4": 3.9, "nvfp4": 3.9, "nf4-g64": 4.7,
}  # fmt: skip
INT4_INSTRUCTIONS = 3.5  # on every NVIDIA card, with either 16-bit float
RESIDENT_WARPS = 12
BYTES_IN_FLIGHT = 32 * 1024
SECTOR = 32
WGMMA_FROM_REGISTERS = r"wgmma\.mma_async[^;]*\},\s*\{"  # a second list of registers, after the accumulator's


class Code(NamedTuple):
    resources: machine_code.Resources
    loop: Counter[str]
    wgmma_from_registers: bool

    def has(self, pattern: str) -> bool:
        return any(re.match(pattern, opcode) for opcode in self.loop)


def inspect(launch: Launch, device: Device) -> Code:
    kernel = lowering.compile_launch(launch, device)
    loop = main_loop(kernel) if device.sm and launch.entry == "matmul" else Counter()
    from_registers = bool(device.sm and re.search(WGMMA_FROM_REGISTERS, kernel.asm["ptx"]))
    return Code(machine_code.resources(kernel), loop, from_registers)


def matmul_of(plan: Plan, codes: Sequence[Code]) -> tuple[Launch, Code]:
    return next(pair for pair in zip(plan.launches, codes, strict=True) if pair[0].entry == "matmul")


def instructions_a_weight(plan: Plan, code: Code) -> float:
    selection = plan.selection
    return code.loop.total() * selection.threads / (selection.block[1] * selection.depth)


def resident_blocks(plan: Plan, launch: Launch, code: Code) -> float:
    """On one multiprocessor. Registers come in eights, and each block costs 1 KiB more of shared memory."""
    device, (registers, _, shared_bytes, _) = plan.selection.device, code.resources
    by_registers = REGISTERS // (-(-registers // 8) * 8 * plan.selection.threads)
    by_shared_memory = (device.shared_bytes + 1024) // (shared_bytes + 1024)
    return min(by_registers, by_shared_memory, launch.grid[0] / device.multiprocessors)


def is_decode(case: Case) -> bool:
    return case.m <= 16 and case.batch == 1


def broken(case: Case, plan: Plan, codes: Sequence[Code]) -> Iterator[str]:
    device = plan.selection.device
    for launch, code in zip(plan.launches, codes, strict=True):
        if code.resources.spill_bytes:
            yield f"{launch.config.name} spills {code.resources.spill_bytes} bytes"
        if code.resources.shared_bytes > device.shared_bytes:
            yield f"{launch.config.name} needs {code.resources.shared_bytes} bytes of shared memory"
        if code.wgmma_from_registers:
            yield f"{launch.config.name} feeds wgmma from registers"
    if set(plan.buffers) - {"partials"} and case.m <= UNPACK_ROWS:
        yield "it makes a dense copy at a small M"
    if device.sm and is_decode(case):
        yield from _broken_in_decode(case, plan, *matmul_of(plan, codes))
    if min(case.m, case.n, case.k) >= 1024:
        yield from _broken_at_large_m(plan, *matmul_of(plan, codes))


def _broken_in_decode(case: Case, plan: Plan, launch: Launch, code: Code) -> Iterator[str]:
    selection = plan.selection
    weight = next(operand for operand in selection.operands if operand.name == "rhs")
    blocks, weight_bytes = resident_blocks(plan, launch, code), step_bytes(selection, weight)
    if len(plan.launches) > 2:
        yield f"it takes {len(plan.launches)} launches"
    if selection.block[0] < case.m or weight_bytes // weight.rows % SECTOR:
        yield "it doesn't read each weight once, in whole sectors"
    if blocks * selection.warps < RESIDENT_WARPS:
        yield f"only {blocks * selection.warps:.1f} warps are resident"
    if (in_flight := blocks * weight_bytes * min(selection.stages - 1, launch.sizes.slice_steps)) < BYTES_IN_FLIGHT:
        yield f"only {in_flight:.0f} bytes are in flight"
    if code.has(r"I2F|STS|LDG\."):
        yield "its loop converts integers, stores to shared memory or waits for a load"
    if case.scheme and case.m <= 8:
        count = round(instructions_a_weight(plan, code), 1)
        limit = INT4_INSTRUCTIONS if "int4" in case.scheme else float("inf")
        if selection.device.sm == 90 and case.dtype == torch.bfloat16:
            limit = INSTRUCTIONS[case.scheme]
        if count > limit:
            yield f"its loop has {count} instructions a weight, over {limit}"


def _broken_at_large_m(plan: Plan, launch: Launch, code: Code) -> Iterator[str]:
    selection = plan.selection
    if selection.device.sm == 90:
        is_persistent = launch.grid[0] <= selection.device.multiprocessors and selection.cube_count == "sm"
        if not (code.has(r"[HIQ]GMMA") and code.has("UTMALDG") and is_persistent and selection.swizzle > 1):
            yield "it is not wgmma fed by TMA in a persistent, swizzled grid"
    if selection.device.sm == 80 and not (
        code.has(r"[HI]MMA") and code.has(r"LDGSTS.*\.128") and not code.has(r"LDG\.")
    ):
        yield "it is not mma.sync fed by 16-byte cp.async"
