"""Makes a call's plan a function of its tensors, and says which calls may share it."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..call.call import Call
from ..call.checks import check
from ..call.strategy import Strategy
from ..problem.describe import describe, outer_sums
from ..problem.rows import class_of
from ..quant.scheme import Scheme
from .lower.quantize import quantize_launch
from .runtime import devices
from .tuning.choice import allows_tf32, choose_plan, plan_call


def facts_of(tensors: Sequence[Tensor], backend: str, m: int | None = None) -> Hashable:
    """All that a plan, or its legality, depends on besides the tensors' layouts."""
    lhs = tensors[0]
    m = math.prod(lhs.shape[:-1]) if m is None else m
    facts: list[Any] = [devices.context(lhs.device, backend), m and class_of(m)]
    for tensor in tensors:
        facts += tensor.device, tensor.data_ptr() & 15
    if lhs.dtype is torch.float32 or (tensors[1:] and tensors[1].dtype is torch.float32):
        facts.append(allows_tf32())
    return tuple(facts)


def prepare(call: Call, backend: str, any_rows: bool) -> Callable[[Sequence[Any]], Tensor] | None:
    """With `any_rows`, for every M of this one's class; None if its plan can't be that general."""
    checked = check(call)
    launcher = devices.launcher_for(call.lhs.data.device, backend)
    if not any_rows:
        return launcher.bind(plan_call(call, checked, launcher.device), checked.out_shape)
    problem = describe(call, checked)
    if problem.batch or problem.is_empty or checked.strategy.multi_row:
        return None
    plan = choose_plan(replace(problem, m=class_of(problem.m)), checked.strategy, launcher.device)
    copies_lhs = any(copy.side == "lhs" for copy in plan.selection.copies)
    follows_m = all(launch.any_rows or launch.entry == "unpack" for launch in plan.launches)
    return launcher.bind(plan, checked.out_shape, any_rows=True) if follows_m and not copies_lhs else None


def prepare_grouped(call: Call, backend: str) -> Callable[[Sequence[Any]], Tensor]:
    """For every number of ids in this one's class."""
    checked, launcher = check(call), devices.launcher_for(call.lhs.data.device, backend)
    problem = replace(describe(call, checked), m=checked.m and class_of(checked.m))
    return launcher.bind(choose_plan(problem, checked.strategy, launcher.device), checked.out_shape, any_rows=True)


def prepare_outer_sums(
    lhs: Tensor, rhs: Tensor, experts: int, out_dtype: torch.dtype, strategy: str | None, backend: str
) -> Callable[[Sequence[Any]], Tensor]:
    """A function of the two sorted operands and each expert's first row, for every number of rows in this class."""
    launcher, problem = devices.launcher_for(lhs.device, backend), outer_sums(lhs, rhs, experts, out_dtype)
    plan = choose_plan(replace(problem, k=class_of(problem.k)), Strategy.parse(strategy), launcher.device)
    return launcher.bind(plan, problem.shape("out"))


def prepare_encoder(
    rows: Tensor, scheme: Scheme, scale_dtype: torch.dtype, symmetric_range: bool, backend: str
) -> Callable[..., bool]:
    """If `has_any_rows`, for all such matrices of this width."""
    launcher, any_rows = devices.launcher_for(rows.device, backend), has_any_rows(rows)
    if any_rows:
        rows = rows.new_empty(2, rows.shape[1], device="meta")
    launch = quantize_launch(rows, scheme, scale_dtype, symmetric_range)
    steps = launcher.steps([launch], ("x", "codes", "scale"), any_rows=any_rows)

    def encode(*tensors: Tensor) -> bool:
        launcher.run(steps, (None, *tensors), tensors[0].shape[0])
        return True

    return encode


def has_any_rows(rows: Tensor) -> bool:
    return rows.is_contiguous() and not rows.data_ptr() & 15


def encoder_key(rows: Tensor, backend: str) -> Hashable:
    layout = rows.shape[1] if has_any_rows(rows) else (rows.shape, rows.stride(), rows.data_ptr() & 15)
    return devices.context(rows.device, backend), rows.dtype, layout
