"""What runs a call on this processor, and why, as titled lines."""

import time
from collections.abc import Iterator

import torch

from ..call.call import Call, CheckedCall
from ..problem.describe import describe
from ..problem.explanation import Section
from ..quant.dtypes import dtype_name
from . import planner
from .config import DEPTH, PANEL, row_count
from .processor import Processor
from .reference import goes_to_the_cpu


def explain(call: Call, checked: CheckedCall, processor: Processor, compile: bool = False) -> list[Section]:
    sections = [("problem", str(describe(call, checked))), ("strategy", str(checked.strategy))]
    try:
        plan = planner.plan(call, checked, processor)
        if plan.m not in plan.rows:
            raise planner.NoKernelError(plan.otherwise)
    except planner.NoKernelError as reason:
        where = " on a copy on the CPU, where integer sums are exact" * goes_to_the_cpu(call, checked)
        return [*sections, ("runs on", f"PyTorch operations{where}"), ("reason", str(reason))]
    sections += _kernel(plan, processor)
    if compile:
        from .compiler import compile_kernel

        tokens = 0 if call.ids is None else checked.m // (call.ids.shape[-1] if call.ids.dim() > 1 else 1)
        start = time.perf_counter()
        compile_kernel(plan.kernel, row_count(max(plan.m, tokens)))
        sections.append(("compiled", f"in {time.perf_counter() - start:.2f} s"))
    return sections


def _kernel(plan: planner.CpuPlan, processor: Processor) -> Iterator[Section]:
    from .kernels.tile import INSTRUCTION_SETS

    weight, rows = plan.kernel.weight, row_count(plan.m)
    tile, isa = weight.tile, INSTRUCTION_SETS[weight.tile.instruction_set]
    multiplicand, side = dtype_name(tile.multiplicand), "lhs" if plan.transposed else "rhs"
    yield "runs on", f"a generated {tile.instruction_set} vector kernel, multiplied as {multiplicand}"
    yield "reason", plan.reason
    yield "device", f"cpu: {processor.name}"
    yield "batch", f"tiles of {isa.columns} columns, on up to {torch.get_num_threads()} thread(s)"
    decoding = "decoded once into a panel" if rows == PANEL else "decoded in registers"
    yield "global", f"K steps of {DEPTH}, {decoding}"
    scaling = ", values scaled" if weight.scale else ""
    if tile.is_integer:
        scaling = f", each sum of {tile.span} products scaled"
    yield f"stage, {side}", f"{tile.format.name} read along {'K' if weight.along_k else 'the free axis'}{scaling}"
    yield "tile", f"{rows or isa.rows} x {isa.columns}, in vectors of {isa.lanes} lanes"
    if plan.transposed:
        yield "epilogue", "applied to a transposed copy of the sums, since the weight is on the left"
    if plan.decodes_lhs:
        yield "extra memory", f"{4 * plan.problem.batches * plan.problem.m * plan.problem.k} bytes for the decoded lhs"
    if not weight.along_k:
        yield "slower", f"the values of {side} are not contiguous along K"
