"""Prints the budgets that need no GPU. It fails if one on machine code breaks; times are shown, not judged."""

import argparse
from collections.abc import Sequence
from dataclasses import replace

import torch
import triton

from benchmarks import code_budgets, host_budgets
from benchmarks.cases import GROUPS, WEIGHTS
from benchmarks.compiling import for_each_kernel, identity, plan_of
from torch_layered_mm.gpu.planner import Plan
from torch_layered_mm.gpu.target.device import GPUS, named_device
from torch_layered_mm.tuning.cases import Case

MAX_COMPILATIONS = 8
HEADER = ("case", "algorithm", "block", "warps", "blocks", "launches", "registers", "spills", "shared", "instr/weight")


def print_table(rows: Sequence[Sequence[object]]) -> None:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(f"{cell!s:{width}}" for cell, width in zip(row, widths, strict=True)).rstrip())


def code_row(case: Case, plan: Plan, codes: Sequence[code_budgets.Code]) -> tuple[object, ...]:
    launch, code = code_budgets.matmul_of(plan, codes)
    registers, spills, shared, warps = code.resources
    counted = code.loop and case.scheme and code_budgets.is_decode(case)
    return (
        case, plan.selection.algorithm.name, "x".join(map(str, plan.selection.block)), warps, launch.grid[0],
        len(plan.launches), registers, spills, shared,
        f"{code_budgets.instructions_a_weight(plan, code):.2f}" if counted else "",
    )  # fmt: skip


def machine_code(gpus: Sequence[str], shown: str, groups: Sequence[str] = tuple(GROUPS)) -> list[str]:
    cases = dict.fromkeys(case for group in groups for case in GROUPS[group])
    plans = {(gpu, case): plan_of(case, named_device(gpu)) for gpu in gpus for case in cases}
    twins = {
        (gpu, case): plan_of(replace(case, m=256, top_k=0), plan.selection.device, str(plan.strategy))
        for (gpu, case), plan in plans.items()
        if case.top_k and plan.selection.device.sm
    }
    compiled = for_each_kernel(code_budgets.inspect, [*plans.values(), *twins.values()])
    rows, failures = {}, []
    for (gpu, case), plan in plans.items():
        kernels = tuple(identity(launch, plan.selection.device) for launch in plan.launches)
        codes = [compiled[kernel] for kernel in kernels]
        failures += [f"{gpu}, {case}: {fault}" for fault in code_budgets.broken(case, plan, codes)]
        if twin := twins.get((gpu, case)):
            ours, theirs = (
                x.loop.total() for x in (codes[-1], compiled[identity(twin.launches[0], twin.selection.device)])
            )
            if not 0 < ours <= code_budgets.GROUPED_LOOP * theirs:
                failures.append(f"{gpu}, {case}: its K loop has {ours} instructions, and mm's has {theirs}")
        if gpu == shown:
            rows.setdefault(kernels, code_row(case, plan, codes))
    print(
        f"{len(plans)} plans on {', '.join(gpus)} share {len(compiled)} kernels. The first case of each, on {shown}:\n"
    )
    print_table([HEADER, *rows.values()])

    print(f"\nKernels for M from 1 to 300 on {shown}, at most {MAX_COMPILATIONS}:")
    for scheme in (None, "int4-g128"):
        counts = [host_budgets.compilations(n, k, scheme, named_device(shown)) for n, k in WEIGHTS]
        print(f"  {scheme or 'bfloat16'}: {counts}")
        failures += [f"{scheme}: {count} kernels as M varies" for count in counts if count > MAX_COMPILATIONS]
    return failures


def times() -> None:
    rows: list[tuple[object, ...]] = [("CPU time on this machine", "ours", "beside", "ratio", "budget")]

    def add(title: str, seconds: tuple[float, float], budget: float) -> None:
        ratio = seconds[0] / seconds[1]
        rows.append(
            (
                title,
                *(f"{value * 1e6:.1f} us" for value in seconds),
                f"{ratio:.2f}",
                f"{budget}" + " OVER" * (ratio > budget),
            )
        )

    for case in (
        Case(1, 4096, 4096),
        Case(8, 4096, 4096),
        Case(1, 4096, 4096, scheme="int4-g128"),
        Case(256, 4096, 4096),
    ):
        add(f"{case}, beside a bare launch", host_budgets.host_time(case), 1.5)
    add("a new M, beside a repeated call", host_budgets.new_m_time(Case(1, 1024, 1024, scheme="int4-g128")), 2)
    print()
    print_table(rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", nargs="+", choices=GPUS, default=list(GPUS))
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS), metavar="GROUP")
    parser.add_argument("--no-times", action="store_true")
    options = parser.parse_args()
    print(f"torch {torch.__version__}, Triton {triton.__version__}")
    failures = machine_code(options.gpus, "h100" if "h100" in options.gpus else options.gpus[0], options.groups)
    if not options.no_times:
        times()
    print("\n" + "\n".join(failures or ["Every budget on machine code holds."]))
    return int(bool(failures))


if __name__ == "__main__":
    raise SystemExit(main())
