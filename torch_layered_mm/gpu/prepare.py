"""From a signature to a function of a GPU call's tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..call.checks import check
from ..call.strategy import Strategy
from ..problem.describe import describe, outer_sums
from ..problem.problem import ALIGNMENT
from ..problem.rows import class_of
from ..problem.signature import Card, Signature, count_rows
from ..quant.scheme import Scheme
from .explain import explain
from .lower.quantize import quantize_launch
from .runtime import devices
from .tuning.choice import choose_plan
from .virtual import virtual_problem

Run = Callable[[Sequence[Any]], Any]


def card_of(work: str, tensors: Sequence[Any], given: Sequence[Tensor], backend: str) -> Card:
    device, m = given[0].device, count_rows(work, tensors)
    has_float32 = given[0].dtype is torch.float32 or (work != "quantize" and given[1].dtype is torch.float32)
    addresses = tuple([x.data_ptr() & ALIGNMENT - 1 for x in given])
    tf32 = has_float32 and devices.allows_tf32()
    return Card(device, devices.context(device, backend), tf32, m and class_of(m), addresses)


def prepare(signature: Signature) -> Run | None:
    """For every M that the signature stands for; None if they can't share a plan."""
    card, is_grouped = signature.machine, signature.work == "gather_mm"
    launcher = devices.launcher_for(card.device, signature.backend)
    checked = check(call := signature.call(signature.stand_ins(2 if is_grouped else signature.rows or card.m)))
    problem = describe(call, checked)
    layouts = problem.layouts()
    aligned = {
        name: layouts[name]._replace(alignment=math.gcd(address, ALIGNMENT))
        for name, address in zip(call.given(), card.addresses, strict=True)
        if name != "ids"
    }
    problem = problem.with_layouts(aligned, m=card.m if is_grouped else problem.m)
    is_for_a_class = signature.with_rows and signature.rows is None and not is_grouped and not problem.is_empty
    if is_for_a_class and checked.strategy.multi_row:
        return None
    plan = choose_plan(problem, checked.strategy, launcher.device, card.allows_tf32)
    follows_m = all(x.entry == "unpack" or (x.any_rows and x.size_divisors.m == 1) for x in plan.launches)
    if is_for_a_class and (not follows_m or any(copy.side == "lhs" for copy in plan.selection.copies)):
        return None
    return launcher.bind(plan, checked.out_shape, any_rows=bool(signature.with_rows))


def prepare_outer_sums(signature: Signature) -> Run:
    """A function of the two sorted and padded operands, and of each expert's first row."""
    card, (shape, out_dtype, strategy) = signature.machine, signature.options
    left, right, _ = signature.stand_ins(card.m)
    problem = outer_sums(left[:, : shape[1]], right[:, : shape[2]], shape[0], out_dtype)
    launcher = devices.launcher_for(card.device, signature.backend)
    return launcher.bind(choose_plan(problem, Strategy.parse(strategy), launcher.device, card.allows_tf32), shape)


def prepare_encoder(signature: Signature, x: Tensor, scheme: Scheme) -> Callable[..., None]:
    """It fills contiguous codes, and scales of (groups, rows), from rows that lie as those of `x` do."""
    card, k = signature.machine, x.shape[1]
    launcher = devices.launcher_for(card.device, signature.backend)
    launch = quantize_launch(x, math.gcd(*card.addresses, ALIGNMENT), scheme, *signature.options[1:])
    steps = launcher.steps([launch], ("x", "codes", "scale"), any_rows=bool(signature.with_rows))
    return lambda *tensors: launcher.run(steps, (None, *tensors), tensors[0].numel() // k)


def prepare_virtual(signature: Signature) -> Run:
    """A function of the arguments of the caller's three functions, which returns the plan's explanation."""
    card, (parts, types, sizes, activation, strategy) = signature.machine, signature.options
    launcher, names = devices.launcher_for(card.device, signature.backend), ("lhs", "rhs", "out")
    problem = virtual_problem(parts, sizes, activation, strategy)
    plan = choose_plan(problem, strategy, launcher.device, card.allows_tf32)
    steps = launcher.steps(plan.launches, (*names, *plan.buffers), dict(zip(names, types, strict=True)))
    explained = explain(plan)

    def run(arguments: Sequence[Any]) -> Any:
        buffers = (torch.empty(count, dtype=dtype, device=card.device) for count, dtype, _ in plan.buffers.values())
        launcher.run(steps, (None, *arguments, *buffers))
        return explained

    return run
