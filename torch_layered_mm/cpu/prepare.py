"""From a signature to a function of a CPU call's tensors: a `Program`, or PyTorch's operations, or some of both."""

import contextlib
import struct
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..call.call import PRODUCTS, TENSORS, Call, CheckedCall
from ..call.checks import check
from ..integers import cdiv
from ..problem.signature import Signature
from ..quant.scheme import Scheme
from ..torch_private import BelowAutograd
from . import notice, planner, reference, threads
from .config import ENCODE_FIELDS, ENCODE_LANES, INPUTS, EncodeConfig, ViewConfig
from .program import Program, constants_of

Run = Callable[[Sequence[Any]], Tensor]

_ROWS = 2  # of the stand-ins, whose strides then hold for any number
_LHS_SCALE = TENSORS.index("lhs_scale")


def prepare(signature: Signature) -> Run:
    checked = check(call := signature.call(signature.stand_ins(_ROWS)))
    in_own_dtype, rhs = signature.machine.multiplies(call.lhs.data.dtype), call.rhs.data
    weight = (rhs.shape[::-1], rhs.stride()[::-1]) if reference.is_linear(call, checked, in_own_dtype) else None

    def in_pytorch(tensors: Sequence[Any]) -> Tensor:
        with BelowAutograd():
            out = weight and reference.linear(tensors[0], tensors[1].as_strided(*weight), *tensors[2:3])
            if isinstance(out, Tensor):
                return out
            sizes = _with_rows(checked, signature.leading_sizes(tensors), call.ids is not None)
            return reference.run(signature.call(tensors), sizes, in_own_dtype)

    try:
        plan = planner.plan(call, checked, signature.machine)
    except planner.NoKernelError:
        is_quantized = not (call.lhs.is_dense and call.rhs.is_dense)
        if signature.machine.is_lost and is_quantized and checked.sum_dtype == torch.float32:
            notice.warn_once(signature.machine.objection)
        return in_pytorch
    if not (plan.rows if signature.with_rows else plan.m in plan.rows):
        return in_pytorch
    is_wrapped = plan.transposed or plan.decodes_lhs  # so that it gets other tensors than the call's
    program = _program(signature, plan, checked, _give_up if is_wrapped else in_pytorch)

    def with_weight_on_the_left(tensors: Sequence[Any]) -> Tensor:
        with BelowAutograd(), contextlib.suppress(planner.NoKernelError):
            own = signature.call(tensors)
            return reference.finish(program(Call(own.rhs, own.lhs).tensors).mT.contiguous(), own, checked)
        return in_pytorch(tensors)

    def with_decoded_lhs(tensors: Sequence[Any]) -> Tensor:
        if prod(signature.leading_sizes(tensors)) in program.counts:
            with BelowAutograd(), contextlib.suppress(planner.NoKernelError):
                lhs = signature.call(tensors).rows_by_k("lhs")
                return program([lhs.dequantize(torch.float32).contiguous(), *tensors[1:]])
        return in_pytorch(tensors)

    def with_scales_in_rows(tensors: Sequence[Any]) -> Tensor:
        return program([x.contiguous() if position == _LHS_SCALE else x for position, x in enumerate(tensors)])

    if is_wrapped:
        return with_weight_on_the_left if plan.transposed else with_decoded_lhs
    return with_scales_in_rows if call.ids is None and _LHS_SCALE in signature.with_rows else program


def bare_program(signature: Signature) -> Program | None:
    """The kernel that takes a call's own tensors, if any does. It is right beyond its `counts` too, only slower."""
    checked = check(call := signature.call(signature.stand_ins(_ROWS)))
    try:
        plan = planner.plan(call, checked, signature.machine)
    except planner.NoKernelError:
        return None
    if plan.transposed or plan.decodes_lhs or (call.ids is not None and not signature.with_rows):
        return None
    return _program(signature, plan, checked, _give_up)


def _give_up(tensors: Sequence[Any]) -> Tensor:
    raise planner.NoKernelError


def _with_rows(checked: CheckedCall, leading: tuple[int, ...], is_grouped: bool) -> CheckedCall:
    """For a call with these leading sizes, in place of the stand-ins'."""
    if not leading and not is_grouped:
        return checked
    batch, m = (checked.batch, prod(leading) * checked.m // _ROWS) if is_grouped else (leading[:-1], leading[-1])
    product_shape, out_shape = (*leading, *checked.product_shape[1:]), (*leading, *checked.out_shape[1:])
    return CheckedCall(batch, m, checked.n, checked.k, product_shape, out_shape, *checked[6:])


def _program(signature: Signature, plan: planner.CpuPlan, checked: CheckedCall, otherwise: Run) -> Program:
    problem, names = plan.problem, PRODUCTS[signature.work]
    slots = tuple(
        names.index(name) if name in names and name in (*problem.layouts(), "ids") else None for name in INPUTS
    )
    shaper, fixed, each = 0, slice(None), problem.m
    out_shape = (*problem.batch, problem.m, problem.n) if plan.transposed else checked.out_shape
    if signature.with_rows:
        shaper, each, out_shape = signature.with_rows[0], problem.m // _ROWS, out_shape[1:]
        kept = signature.stand_ins()[shaper].dim() - 1
        fixed = slice(-kept, None) if kept else slice(0)
    # `plan.rows` is about an expert's share. A token seldom names one twice, so decoding needs only one row's K loop.
    experts = problem.batches if problem.gathers_rows else 1
    counts = range(cdiv((plan.rows.start - 1) * experts + 1, each), (plan.rows.stop - 1) * experts // each + 1)
    return Program(
        plan.kernel, slots, constants_of(problem), shaper, fixed, counts, each, cdiv(each, experts),
        out_shape, problem.out.dtype, plan.in_float32, otherwise,
    )  # fmt: skip


def prepare_encoder(signature: Signature, x: Tensor, scheme: Scheme) -> Callable[..., None] | None:
    """It fills contiguous codes, and scales of (groups, rows), from any number of rows that lie as those of `x` do."""
    (_, scale_dtype, symmetric_range), k, group = signature.options, x.shape[1], scheme.block[1]
    if group % ENCODE_LANES or not signature.machine.instruction_sets or x.stride(1) != 1:
        return None
    from .compiler import compile_encoder

    stored = {"x": x.dtype, "codes": torch.uint8, "scale": scale_dtype}
    views = (ViewConfig(name, dtype, (1, 1), (False, name != "scale")) for name, dtype in stored.items())
    entry = compile_encoder(
        EncodeConfig(
            signature.machine.instruction_sets[0], scheme.format, *scheme.format.range(symmetric_range), *views
        )
    )
    pack, stride, size = struct.Struct(f"={len(ENCODE_FIELDS)}q").pack, x.stride(0) * x.itemsize, scale_dtype.itemsize

    def encode(x: Tensor, codes: Tensor, scale: Tensor) -> None:
        addresses, rows = (x.data_ptr(), codes.data_ptr(), scale.data_ptr()), x.numel() // k
        entry(pack(*addresses, stride, 0, k, 0, size, rows * size, rows, k, group or k, threads.lost))

    return encode
