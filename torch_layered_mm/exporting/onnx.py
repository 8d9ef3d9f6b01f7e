"""The operators in ONNX.

A trace has no values, so a weight stays in the file as it is stored, and nodes of the graph bring it into the form
that ONNX Runtime's operators take. The runtime folds those nodes once, as it loads the model.
"""

import functools
import math
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..call.call import CheckedCall, call_of
from ..call.checks import check
from ..errors import UnavailableError
from ..integers import cdiv
from ..quant import portable
from ..quant.encode import choose_scales
from ..quant.formats import Float, Signed
from ..quant.operand import Operand
from ..quant.scheme import Scheme
from ..tensor.quantization import BY_ROWS, recipe_of
from . import plain

MIN_BLOCK, MAX_BLOCK = 16, 128  # of `MatMulNBits`, whose blocks are powers of two
INT8_ACTIVATIONS = 4  # its `accuracy_level`


def _product(work: str, *tensors: Any, **options: Any) -> Tensor:
    call = call_of(work, *tensors, **options)
    if (checked := check(call)).strategy.batch_invariant:
        warnings.warn("ONNX can't express batch_invariant, so a row's last bits may depend on the others", stacklevel=1)
    return plain.product(call, checked, _multiply)


def _multiply(lhs: Operand, rhs: Operand, checked: CheckedCall) -> Tensor:
    if checked.sum_dtype == torch.float32:
        if _are_whole_rows_of_int8(lhs) and _are_whole_rows_of_int8(rhs) and checked.k < 2**31 // 128**2:
            return _integer_product(lhs, rhs)
        if _block_of(rhs):
            return _by_blocks(lhs, rhs, checked)
        if _block_of(lhs):
            return _by_blocks(rhs, lhs, checked).mT
    return plain.multiply(lhs, rhs, checked)


def _are_whole_rows_of_int8(operand: Operand) -> bool:
    scheme = operand.scheme
    return scheme is not None and scheme.value == "int8" and not scheme.block[-1] and operand.data.itemsize == 1


def _integer_product(lhs: Operand, rhs: Operand) -> Tensor:
    """Both as uint8, since the runtime's products of uint8 by int8 saturate on processors without VNNI."""
    left, right = (x.data.to(torch.uint8) ^ 0x80 for x in (lhs, rhs))
    shape = (*torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-2])
    zero = left.new_full((), 0x80)
    sums = torch.onnx.ops.symbolic("MatMulInteger", (left, right.mT, zero, zero), dtype=torch.int32, shape=shape)

    def steps(x: Any) -> Tensor:
        step = portable.factors(x.parts, x.scheme, torch.float32).step
        return portable.spread(step, x.scheme.blocks(step.dim()), x.shape)

    return sums.float() * steps(lhs) * steps(rhs).mT


def _block_of(weight: Operand) -> int | None:
    """For `MatMulNBits`, which takes one matrix of small integers."""
    scheme = weight.scheme
    if scheme is None or weight.data.dim() != 2 or scheme.format.unit is None:
        return None
    block = math.gcd(portable.finest(scheme).block[-1], MAX_BLOCK)
    return block if block >= MIN_BLOCK and all(isinstance(size, int) and size for size in weight.shape) else None


def _by_blocks(rows: Operand, weight: Operand, checked: CheckedCall) -> Tensor:
    scheme, block, (n, k) = weight.scheme, _block_of(weight), weight.shape
    assert scheme is not None and block is not None and scheme.format.unit is not None
    bits, blocks = 4 if scheme.format.is_integer and scheme.format.bits <= 4 else 8, cdiv(k, block)
    free, group = portable.finest(scheme).block[-2:]
    step, zero, offset = portable.factors(weight.parts, scheme, torch.float32).map(
        lambda x: portable.spread(x, (free, group // block), (n, blocks)).expand(n, blocks)
    )
    codes = F.pad(_unsigned_codes(weight, scheme, bits), (0, (blocks * block - k) * bits // 8)).reshape(n, blocks, -1)

    is_half = rows.data.dtype == weight.others["scale"].dtype == torch.float16 and not scheme.format.has_zero
    x = plain.values(rows, torch.float16 if is_half and not scheme.format.sub else torch.float32)
    level = INT8_ACTIVATIONS if checked.strategy.precision == "int8" and rows.is_dense else 0
    sums = torch.onnx.ops.symbolic(
        "com.microsoft::MatMulNBits",
        (x, codes, (step * scheme.format.unit).to(x.dtype)),
        {"K": k, "N": n, "bits": bits, "block_size": block, "accuracy_level": level},
        dtype=x.dtype,
        shape=(*x.shape[:-1], n),
        version=1,
    ).float()
    if (offset := offset if zero is None else zero * step) is None:
        return sums
    # The operator's own zero points can't hold GPTQ's 16, or a fraction, so it subtracts the middle code.
    rest = 2 ** (bits - 1) * step - offset
    return sums + F.pad(x, (0, blocks * block - k)).unflatten(-1, (blocks, block)).sum(-1) @ rest.T


def _unsigned_codes(weight: Operand, scheme: Scheme, bits: int) -> Tensor:
    """Bytes along K. A signed number is raised by the middle code."""
    format = scheme.format
    assert format.unit is not None
    if format.is_integer and format.bits == bits and weight.data.itemsize == 1 and not scheme.mn:
        codes = weight.data.to(torch.uint8)
        return codes ^ (0x88 if bits == 4 else 0x80) if isinstance(format, Signed) else codes
    numbers = portable.numbers(weight.parts, scheme, torch.float32) / format.unit
    numbers = F.pad(numbers + (0 if format.has_zero else 2 ** (bits - 1)), (0, -weight.shape[1] % (8 // bits)))
    return portable.bytes_of(numbers, Scheme.parse(f"uint{bits}-channel").format)


def _quantize(x: Tensor, scheme: str, *, check: bool = True, **options: Any) -> list[Tensor]:
    recipe = recipe_of(x, scheme, check, **options)
    format = recipe.scheme.format
    has_codes = (format.is_integer or isinstance(format, Float)) and len(format.parts) == 2 + format.has_zero
    if not has_codes or recipe.scale_dtype != torch.float32 or recipe.store != torch.uint8 or recipe.scheme.mn:
        raise UnavailableError(
            f"ONNX has no form for quantizing to {scheme} inside a graph; expected 2, 4 or 8-bit integers or an 8-bit "
            "float, with float32 scales, as an activation_scheme such as int8-channel has"
        )
    parts = choose_scales(x, recipe)
    factors = portable.factors(parts, recipe.scheme, torch.float32)
    step, zero, _ = factors.map(lambda part: portable.spread(part, recipe.scheme.blocks(x.dim()), x.shape))
    numbers = format.round(x.float() / step, zero, recipe.symmetric_range)
    return [portable.bytes_of(numbers if zero is None else numbers + zero, format), *parts.values()]


FORMS = {
    "mm": functools.partial(_product, "mm"),
    "gather_mm": functools.partial(_product, "gather_mm"),
    "quantize": _quantize,
    "_quantize_by_rows": functools.partial(_quantize, **BY_ROWS),
}
