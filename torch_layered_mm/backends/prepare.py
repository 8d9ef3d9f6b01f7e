"""From a call to the function that runs it. A repeated call costs a look-up, a guard, the allocation and the launch."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..call.call import KEYWORDS, PRODUCTS, call_of
from ..call.checks import check, check_extents
from ..cpu import prepare as cpu
from ..cpu.processor import REFERENCE, Processor, host
from ..gpu import prepare as gpu
from ..integers import block_count
from ..problem.problem import MAX_EXTENT
from ..problem.signature import Card, Signature, guard_of, signature_of
from ..quant.dtypes import FLOAT8S, HALVES
from ..quant.scheme import Scheme
from ..quant.storage import check_storage
from . import cache
from .cache import Prepared
from .choice import CPU_BACKENDS, current_backend

_processor = host


def find(
    work: str,
    tensors: Sequence[Any],
    options: tuple[Any, ...],
    transposed: bool = False,
    admits: Callable[[Sequence[Any], tuple[Any, ...]], bool] | None = None,
) -> Any:
    """The function of `tensors` that runs a call. With `transposed`, the parts of a product's rhs are (N, K).

    A caller that has not come through the dispatcher gives `admits`, and gets None where that is false. It is asked
    only on a miss, so it may depend on no more than the guards and the key do.
    """
    given, lhs, backend = [x for x in tensors if x is not None], tensors[0], current_backend()
    try:
        card = gpu.card_of(work, tensors, given, backend) if lhs.is_cuda or backend not in CPU_BACKENDS else None
        # The key tells a model's layers apart, and the guard checks all the rest.
        key = (
            work, backend, card, options, transposed, admits, admits and torch.is_grad_enabled(), lhs.dim(), lhs.dtype,
            tensors[1].shape if work in PRODUCTS else lhs.shape[-1:], *map(type, tensors),
        )  # fmt: skip
        for guard, prepared in cache.guards(key, ()):
            if guard(given):
                return prepared
        if admits and not admits(given, options):
            return None
        machine = card or current_processor(lhs.device)
        signature = signature_of(work, backend, machine, tensors, options, transposed)
    except (RuntimeError, TypeError, AttributeError):  # such as a sparse tensor, or what is no tensor at all
        if admits:
            return None
        _check(work, tensors, options, transposed)
        raise

    for name, x in zip(PRODUCTS.get(work, itertools.repeat("x")), tensors, strict=False):
        check_storage(name, x)

    def prepare_if_valid(signature: Signature) -> Prepared:
        _check(work, tensors, options, transposed)  # so that an error gives this call's own sizes
        return prepare(signature)

    prepared = cache.prepared(signature, prepare_if_valid)
    cache.add_guard(key, guard_of(signature, tensors), prepared)
    return prepared


def execute(
    work: str,
    *tensors: Any,
    lhs_scheme: str | None = None,
    rhs_scheme: str | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    strategy: str | None = None,
) -> Tensor:
    """The implementation of `mm` and of `gather_mm`, on every device. It takes the schema's arguments."""
    return find(work, tensors, (lhs_scheme, rhs_scheme, activation, out_dtype, strategy))(tensors)


def prepare(signature: Signature) -> Prepared:
    """It gets no tensor, so a plan can't depend on what the signature lacks."""
    on_card = isinstance(signature.machine, Card)
    if signature.work == "virtual":
        return gpu.prepare_virtual(signature)
    if signature.work == "quantize":
        return _quantizer(signature, gpu.prepare_encoder if on_card else cpu.prepare_encoder)
    if signature.work == "outer_sums":
        return gpu.prepare_outer_sums(signature) if on_card else functools.partial(_outer_sums, *signature.options)
    if signature.work == "gather_mm" and not signature.with_rows:
        return functools.partial(_with_own_rows, signature)
    if not on_card:
        return cpu.prepare(signature)
    return gpu.prepare(signature) or functools.partial(_planned_for_its_rows, signature)


@contextlib.contextmanager
def on_processor(processor: Processor) -> Iterator[None]:
    """Plans every thread's CPU calls for another processor, such as this one with fewer instructions."""
    global _processor
    previous, _processor = _processor, lambda: processor  # type: ignore[assignment]
    cache.forget_plans()
    try:
        yield
    finally:
        _processor = previous
        cache.forget_plans()


def current_processor(device: torch.device) -> Processor:
    """What serves tensors that Triton doesn't."""
    if device.type != "cpu":
        return Processor(device.type, objection=f"there are no kernels for {device.type} tensors")
    return REFERENCE if current_backend() == "reference" else _processor()


def _check(work: str, tensors: Sequence[Any], options: tuple[Any, ...], transposed: bool) -> None:
    if work in PRODUCTS:
        call = call_of(work, *tensors, **dict(zip(KEYWORDS, options, strict=True)))
        check(call._replace(rhs=call.rhs.map(lambda x: x.mT if x.dim() > 1 else x)) if transposed else call)
    elif work == "quantize" and tensors[0].dim():
        check_extents(math.prod(tensors[0].shape[-2:-1]), 1, tensors[0].shape[-1], math.prod(tensors[0].shape[:-2]))


def _planned_for_its_rows(signature: Signature, tensors: Sequence[Any]) -> Tensor:
    """For a class of M whose plan holds for one M only."""
    return cache.prepared(signature._replace(rows=math.prod(signature.leading_sizes(tensors))), prepare)(tensors)


def _with_own_rows(signature: Signature, tensors: Sequence[Any]) -> Tensor:
    call: Any = signature.call(tensors)
    call = call._replace(lhs=call.lhs.with_own_rows(), ids=call.ids.contiguous())
    return execute(signature.work, *call.tensors, **call.keywords)


def _outer_sums(shape: tuple[int, ...], out_dtype: torch.dtype, strategy: str | None, tensors: Sequence[Any]) -> Tensor:
    (left, right, starts), (_, m, n) = tensors, shape
    out, bounds = left.new_zeros(shape, dtype=out_dtype), starts.tolist()
    for expert, rows in enumerate(map(slice, bounds, bounds[1:])):
        if rows.start < rows.stop:
            out[expert] = execute("mm", left[rows, :m].T, right[rows, :n], out_dtype=out_dtype, strategy=strategy)
    return out


def _quantizer(signature: Signature, prepare_encoder: Callable[..., Any]) -> Prepared:
    """It gives the codes and the scales along the last axis, from one kernel; or None where there is no kernel."""
    (x,), (text, scale_dtype, _) = signature.stand_ins(), signature.options
    scheme, floats, k = Scheme.parse(text), (torch.float32, *HALVES), x.dim() and x.shape[-1]
    has_dtypes = x.dtype in floats and scale_dtype in floats and scheme.format.dtype in (torch.int8, *FLOAT8S)
    has_kernel = signature.backend != "reference" and has_dtypes and scheme.scales_each_row
    if not has_kernel or not 0 < x.numel() <= MAX_EXTENT // 2 or not k:
        return lambda tensors: None
    encode, groups = prepare_encoder(signature, x.reshape(-1, k), scheme), block_count(k, scheme.block[1])

    def quantize(tensors: Sequence[Any]) -> tuple[Tensor, Tensor] | None:
        (x,) = tensors
        if encode is None or not 0 < x.numel() <= MAX_EXTENT // 2:
            return None
        codes, scale = x.new_empty(x.shape, dtype=torch.uint8), x.new_empty(groups, *x.shape[:-1], dtype=scale_dtype)
        encode(x if signature.with_rows else x.reshape(-1, k), codes, scale)
        return codes, scale.movedim(0, -1)

    return quantize
