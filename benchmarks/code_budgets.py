"""The budgets on plans and machine code. Each check returns what a case breaks."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from benchmarks.cases import ODD_SCHEMES
from benchmarks.compiling import main_loop
from torch_layered_mm.gpu.lower.launch import Launch
from torch_layered_mm.gpu.planner import Plan
from torch_layered_mm.gpu.runtime import compiling, machine_code
from torch_layered_mm.gpu.select.resources import step_bytes
from torch_layered_mm.gpu.select.unpacking import unpack_rows
from torch_layered_mm.gpu.target.compiler_faults import WGMMA_FROM_REGISTERS as WGMMA_FAULT
from torch_layered_mm.gpu.target.compiler_faults import overlaps_decoding
from torch_layered_mm.gpu.target.device import REGISTERS, Device
from torch_layered_mm.quant.dtypes import FLOAT8S
from torch_layered_mm.tuning.cases import Case

# A regression snapshot, rounded to a tenth: main-loop instructions for each weight on the H100, with bf16 activations
# and M of 8 or less.
INSTRUCTIONS = {
    "int4-g128": 2.7, "uint4-g128": 2.8, "int4-g32": 3.1, "int8-channel": 3.3, "int8-g128": 3.3,
    "e4m3-channel": 3.0, "int2-g128": 3.2, "mxfp4": 3.9, "nvfp4": 3.9, "nf4-g64": 4.7,
}  # fmt: skip
INT4_INSTRUCTIONS = 3.5  # on every NVIDIA card, with either 16-bit float
MOST_INSTRUCTIONS = 5.0  # on the H100, for 3, 5 and 6 bits and for GGUF's types, with either
MISSES = {("uint5-g32", torch.bfloat16, torch.float16, (3, 6)): 5.1}  # of that target: Q5_1, on the oldest Triton
ONE_LAUNCH_ALLOWANCE = 0.2001  # a warp of that form has the same 32 rows, and more addresses
GROUPED_LOOP = 1.05  # times the instructions of `mm`'s K loop with the same strategy
RESIDENT_WARPS = 12
BYTES_IN_FLIGHT = 32 * 1024
SECTOR = 32
WGMMA_FROM_REGISTERS = r"wgmma\.mma_async[^;]*\},\s*\{"  # a second list of registers, after the accumulator's


class Code(NamedTuple):
    resources: machine_code.Resources
    loop: Counter[str]
    wgmma_from_registers: bool
    overlapping_waits: bool  # it waits for all but the last `wgmma`

    def has(self, pattern: str) -> bool:
        return any(re.match(pattern, opcode) for opcode in self.loop)


def inspect(launch: Launch, device: Device) -> Code:
    kernel = compiling.compile_launch(launch, device)
    loop = main_loop(kernel) if device.sm and launch.entry.endswith("matmul") else Counter()
    from_registers = bool(device.sm and re.search(WGMMA_FROM_REGISTERS, kernel.asm["ptx"]))
    overlapping = from_registers and "gsb0, 0x1" in machine_code.cuobjdump(kernel, "--dump-sass")
    return Code(machine_code.resources(kernel), loop, from_registers, overlapping)


def matmul_of(plan: Plan, codes: Sequence[Code]) -> tuple[Launch, Code]:
    return next(pair for pair in zip(plan.launches, codes, strict=True) if pair[0].entry.endswith("matmul"))


def instructions_a_weight(plan: Plan, code: Code) -> float:
    selection = plan.selection
    return code.loop.total() * selection.threads / (selection.block[1] * selection.depth)


def fitting_blocks(plan: Plan, code: Code) -> int:
    """On one multiprocessor. Registers come in eights, and each block costs 1 KiB more of shared memory."""
    device, (registers, _, shared_bytes, _) = plan.selection.device, code.resources
    by_registers = REGISTERS // (-(-registers // 8) * 8 * plan.selection.threads)
    by_shared_memory = (device.shared_bytes + 1024) // (shared_bytes + 1024)
    return min(by_registers, by_shared_memory)


def is_decode(case: Case) -> bool:
    return case.m <= 16 and case.batch == 1


def broken(case: Case, plan: Plan, codes: Sequence[Code]) -> Iterator[str]:
    device = plan.selection.device
    for launch, code in zip(plan.launches, codes, strict=True):
        if code.resources.spill_bytes:
            yield f"{launch.config.name} spills {code.resources.spill_bytes} bytes"
        if code.resources.shared_bytes > device.shared_bytes:
            yield f"{launch.config.name} needs {code.resources.shared_bytes} bytes of shared memory"
        if code.wgmma_from_registers and WGMMA_FAULT.applies(device):
            yield f"{launch.config.name} feeds wgmma from registers"
    if plan.selection.copies and case.m <= unpack_rows(device):
        yield "it makes a dense copy at a small M"
    if case.top_k:
        if len(plan.launches) != (1 if case.m * case.top_k <= 64 else 3) or plan.selection.copies:
            yield f"it takes {len(plan.launches)} launches, or unpacks the experts"
        return
    if device.sm:
        yield from _broken_in_the_grid(case, plan, *matmul_of(plan, codes))
        yield from _broken_in_the_loop(case, plan, matmul_of(plan, codes)[1])
    if device.sm and is_decode(case):
        yield from _broken_in_decode(case, plan, *matmul_of(plan, codes))
    if min(case.m, case.n, case.k) >= 1024:
        yield from _broken_at_large_m(plan, *matmul_of(plan, codes))


def _broken_in_the_grid(case: Case, plan: Plan, launch: Launch, code: Code) -> Iterator[str]:
    selection, programs = plan.selection, launch.grid[0]
    places = selection.device.multiprocessors * fitting_blocks(plan, code)
    if (selection.split_k > 1 or selection.cube_count == "sm") and programs > places:
        yield f"its {programs} blocks exceed the {places} that can be resident"
    if programs <= selection.device.multiprocessors and selection.on_tensor_cores and 32 < case.m <= 256:
        stage = sum(step_bytes(selection, operand) for operand in selection.operands)
        idle = selection.device.shared_bytes - code.resources.shared_bytes
        if selection.stages < min(8, launch.sizes.slice_steps) and idle > 2 * stage + 32 * 1024:
            yield f"it leaves {idle} bytes of shared memory idle"


def _broken_in_the_loop(case: Case, plan: Plan, code: Code) -> Iterator[str]:
    selection, sm = plan.selection, plan.selection.device.sm
    if (
        overlaps_decoding(selection.device)
        and case.scheme == "int4-g128"
        and 64 <= case.m <= 1024
        and not case.lhs_scheme
    ):
        if not code.overlapping_waits or code.has("STS"):
            yield "its decoding doesn't overlap its wgmma"
    if selection.dtypes.lhs in FLOAT8S:
        if sm == 90 and fitting_blocks(plan, code) < 2:
            yield "no second block multiplies while it promotes its sums"
        if sm == 90 and case.scheme == "e4m3-b128x128" and not selection.flatten and code.loop["FMUL"] > 4:
            yield "it multiplies each sum by both scales"
        if sm == 89 and not code.has("FADD|FFMA"):
            yield "its fp8 sums stay in the tensor cores"
    if case.lhs_scheme == "int8-channel" and (selection.dtypes.lhs != torch.int8 or selection.copies):
        yield "it doesn't multiply the codes as int8"


def _broken_in_decode(case: Case, plan: Plan, launch: Launch, code: Code) -> Iterator[str]:
    selection = plan.selection
    weight = next(operand for operand in selection.operands if operand.name == "rhs")
    fitting, weight_bytes = fitting_blocks(plan, code), step_bytes(selection, weight)
    blocks = min(fitting, launch.grid[0] / selection.device.multiprocessors)
    is_one_launch = case.scheme and case.m <= 4
    if len(plan.launches) > (1 if is_one_launch else 2):
        yield f"it takes {len(plan.launches)} launches"
    planes = weight.side.format.planes.values() if weight.side.format else [weight.side.bits]
    if selection.block[0] < case.m or any(selection.depth * bits // 8 % SECTOR for bits in planes):
        yield "it doesn't read each weight once, in whole sectors"
    # The next finer split may double the grid, and one launch has only the weight's rows to fill the card with.
    if 2 * blocks * selection.warps < min(RESIDENT_WARPS, max(fitting, 2) * selection.warps):
        yield f"only {blocks * selection.warps:.1f} warps are resident"
    # In one launch the tokens take as much shared memory as an int4 weight, and 99 KiB can't hold both.
    wanted = BYTES_IN_FLIGHT * (0.75 if is_one_launch and selection.device.shared_bytes < 128 * 1024 else 1)
    if (in_flight := blocks * weight_bytes * min(selection.stages - 1, launch.sizes.slice_steps)) < wanted:
        yield f"only {in_flight:.0f} bytes are in flight"
    if code.has(r"I2F|STS|LDG\."):
        yield "its loop converts integers, stores to shared memory or waits for a load"
    if case.scheme and case.m <= 8:
        count = round(instructions_a_weight(plan, code), 1)
        is_in_halves = case.scale_dtype in (None, case.dtype)
        limit = INT4_INSTRUCTIONS if "int4-" in case.scheme and is_in_halves else float("inf")
        if selection.device.sm == 90 and (case.scale_dtype or case.scheme in ODD_SCHEMES):
            missed = MISSES.get((case.scheme, case.dtype, case.scale_dtype, selection.device.triton))
            limit = min(limit, missed or MOST_INSTRUCTIONS)
        elif selection.device.sm == 90 and case.dtype == torch.bfloat16:
            limit = INSTRUCTIONS[case.scheme] + (ONE_LAUNCH_ALLOWANCE if is_one_launch else 0)
        if count > limit:
            yield f"its loop has {count} instructions a weight, over {limit}"


def _broken_at_large_m(plan: Plan, launch: Launch, code: Code) -> Iterator[str]:
    selection = plan.selection
    # What is decoded on its way to shared memory is read by pointers.
    if selection.device.sm == 90 and (not selection.converts or selection.feeds_wgmma_from_registers):
        is_persistent = selection.cube_count == "sm" or selection.feeds_wgmma_from_registers  # which needs the memory
        if not (code.has(r"[HIQ]GMMA") and code.has("UTMALDG") and is_persistent and selection.swizzle > 1):
            yield "it is not wgmma fed by TMA in a persistent, swizzled grid"
    if selection.device.sm == 80 and not (
        code.has(r"[HI]MMA") and code.has(r"LDGSTS.*\.128") and not code.has(r"LDG\.")
    ):
        yield "it is not mma.sync fed by 16-byte cp.async"
