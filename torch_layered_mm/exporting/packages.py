"""What an AOTInductor package has in place of a CPU call that no kernel takes as it is. None keeps the operator."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..backends import current_backend
from ..call.call import Call, Epilogue, call_of
from ..call.checks import check
from ..native.direct import for_cpp
from ..native.products import product_of
from ..quant.encode import encode
from ..quant.operand import Operand
from ..quant.scales import SCALE_KINDS, as_stored
from ..tensor.quantization import BY_ROWS, recipe_of
from . import plain

KERNEL = object()  # the call stays, and Inductor lowers it


def _product(work: str, *tensors: Any, **options: Any) -> Any:
    call = call_of(work, *tensors, **options)
    if not _holds_kernels(call.lhs.data):
        return None
    checked = check(call)
    scales = {name: x for name in ("lhs_scale", "rhs_scale") if (x := call.tensor(name)) is not None}
    if any(SCALE_KINDS[x.dtype].stored_as != x.dtype for x in scales.values()):  # Inductor lowers no call with such
        return call.with_arguments(**{name: as_stored(x) for name, x in scales.items()}).run()
    if _has_kernel(work, call):
        return KERNEL
    if checked.sum_dtype == torch.float32 and not (call.lhs.is_dense and call.rhs.is_dense):
        is_swapped = call.rhs.is_dense and call.ids is None  # the kernels take a weight on the right
        lhs, rhs = (call.rows_by_k(side) for side in (("rhs", "lhs") if is_swapped else ("lhs", "rhs")))
        strategy = call.strategy
        if not lhs.is_dense:  # as in an eager call, it is decoded first and not rounded again
            lhs, strategy = Operand(plain.values(lhs, torch.float32)), "auto:precision=ieee"
        if call.ids is not None:
            rows = Operand(lhs.data.view(*call.lhs.data.shape[:-1], -1))
            simpler = Call(rows, call.rhs, call.epilogue._replace(out_dtype=checked.out_dtype), strategy, call.ids)
            if _has_kernel(work, simpler):
                return simpler.run()
        elif _has_kernel(work, bare := Call(lhs, rhs.map(lambda x: x.mT), Epilogue(out_dtype=torch.float32), strategy)):
            return plain.finish(bare.run().mT if is_swapped else bare.run(), call, checked)
    return None if checked.strategy.batch_invariant else plain.product(call, checked)


def _holds_kernels(x: Tensor) -> bool:
    return x.is_cpu and current_backend() == "auto" and for_cpp() is not None


def _has_kernel(work: str, call: Call) -> bool:
    product = (processor := for_cpp()) and product_of(work, call.tensors, [*call.keywords.values()], processor)
    return product is not None and (product.is_fastest or call.ids is not None)


def _quantize(x: Tensor, scheme: str, *, check: bool = True, **options: Any) -> list[Tensor] | None:
    """Inductor compiles the encoder. One that checks its values raises this library's errors, and so needs it."""
    if check or options.get("search") or not _holds_kernels(x):
        return None
    return list(encode(x, recipe_of(x, scheme, check, **options)).tensors.values())


FORMS = {
    "mm": functools.partial(_product, "mm"),
    "gather_mm": functools.partial(_product, "gather_mm"),
    "quantize": _quantize,
    "_quantize_by_rows": functools.partial(_quantize, **BY_ROWS),
}
