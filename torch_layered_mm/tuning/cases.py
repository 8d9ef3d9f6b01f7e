"""A product to tune, check or time, and random tensors for it."""

import math
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..call.activations import is_exact
from ..call.call import Call, Epilogue
from ..call.checks import check
from ..cpu import reference
from ..errors import InvalidInputError
from ..problem.problem import MAX_EXTENT
from ..quant.dtypes import FLOAT8S, FLOATS, dtype_name
from ..quant.operand import Operand
from ..quant.scales import SCALE_KINDS, as_sub_scale, round_scale_up
from ..quant.scheme import PRESETS, Scheme


@dataclass(frozen=True)
class Case:
    """x @ weight.T as a linear layer lays it out. `scheme` is the weight's, and `lhs_scheme` the activations'.

    With `top_k` it is a grouped product: each of M tokens takes that many of `batch` experts.
    """

    m: int
    n: int
    k: int
    dtype: torch.dtype = torch.bfloat16
    scheme: str | None = None
    lhs_scheme: str | None = None
    batch: int = 1
    bias: bool = False
    activation: str | None = None
    scale_dtype: torch.dtype | None = None
    zero_dtype: torch.dtype = torch.uint8
    top_k: int = 0
    shares_rows: bool = True  # a token's experts take one row, as in a layer's first product
    is_skewed: bool = False  # expert e is as likely as 1 / (e + 1)

    def __str__(self) -> str:
        shape = "x".join(map(str, ((self.batch,) if self.batch > 1 else ()) + (self.m, self.n, self.k)))
        lhs = self.lhs_scheme or dtype_name(self.dtype)
        routing = f"top-{self.top_k}{' skewed' * self.is_skewed}" if self.top_k else None
        words = shape, routing, lhs, self.scheme, "bias" if self.bias else None, self.activation
        return " ".join(filter(None, words))

    @property
    def flops(self) -> int:
        return 2 * (self.top_k or self.batch) * self.m * self.n * self.k


def parse_shape(text: str) -> dict[str, Any]:
    """Reads `MxNxK` or `BxMxNxK` into a case's fields."""
    if not re.fullmatch(r"[0-9]{1,10}(x[0-9]{1,10}){2,3}", text.lower()):
        raise InvalidInputError(f"shape is {text!r}; expected MxNxK or BxMxNxK, such as 16x4096x4096")
    sizes = [int(size) for size in reversed(text.lower().split("x"))]
    if max(sizes) > MAX_EXTENT or math.prod(sorted(sizes)[1:]) >= 2**56:
        raise InvalidInputError(
            f"shape is {text}; expected sizes of at most {MAX_EXTENT}, and tensors that could exist"
        )
    return dict(zip(("k", "n", "m", "batch"), sizes, strict=False))


def make_call(case: Case, device: torch.device | str, exact: bool = False) -> Call:
    """Random operands. With `exact` they are small integers, for which every order of summation agrees."""
    batch = (case.batch,) if case.batch != 1 or case.top_k else ()
    rows = (case.m, 1 if case.shares_rows else case.top_k) if case.top_k else (*batch, case.m)
    lhs = _operand(case, rows, case.lhs_scheme, device, exact)
    rhs = _operand(case, (*batch, case.n), case.scheme, device, exact).map(lambda part: part.mT)
    float_dtype = case.dtype if case.dtype in FLOATS else torch.bfloat16
    is_integer = not (case.dtype.is_floating_point or case.scheme or case.lhs_scheme)
    bias_shape = (case.batch, case.n) if case.top_k else (case.n,)
    bias = _values(bias_shape, torch.int32 if is_integer else float_dtype, device, exact) if case.bias else None
    out_dtype = float_dtype if case.lhs_scheme and case.scheme else None
    return Call(
        lhs, rhs, Epilogue(bias=bias, activation=case.activation, out_dtype=out_dtype), None, _ids(case, device)
    )


def _ids(case: Case, device: torch.device | str) -> Tensor | None:
    if not case.top_k:
        return None
    likelihoods = torch.arange(1, case.batch + 1, device=device) ** (-1.0 if case.is_skewed else 0.0)
    return (
        (likelihoods.new_empty(case.m, case.batch).exponential_() / likelihoods).topk(case.top_k, largest=False).indices
    )


def expected(call: Call) -> Tensor:
    """The result by PyTorch's own operations, on the call's device."""
    checked = check(call)
    if call.lhs.data.is_cpu or checked.sum_dtype.is_floating_point:
        return reference.run(call, checked)
    # CUDA has no integer matmul, and these sums are exact in float64.
    return expected(call.with_arguments(**{name: x.double() for name, x in call.given().items()})).to(checked.out_dtype)


def is_right(got: Tensor, want: Tensor, activation: str | None) -> bool:
    """For exact operands. Only a smooth activation may differ, by its last place."""
    if is_exact(activation):
        return torch.equal(got, want)
    return torch.allclose(got, want, rtol=max(2 * torch.finfo(want.dtype).eps, 1e-5), atol=1e-3)


def _values(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str, exact: bool) -> Tensor:
    if dtype.is_floating_point and not exact:
        return torch.randn(shape, device=device, dtype=torch.bfloat16 if dtype in FLOAT8S else dtype).to(dtype)
    limit = 2 if exact else 127
    return torch.randint(-limit * dtype.is_signed, limit + 1, shape, device=device, dtype=torch.int8).to(dtype)


def _operand(case: Case, rows: tuple[int, ...], name: str | None, device: torch.device | str, exact: bool) -> Operand:
    shape = (*rows, case.k)
    if name is None:
        return Operand(_values(shape, case.dtype, device, exact))
    scheme = Scheme.parse(name)
    format, packed = scheme.format, scheme.packed_dim
    if len(scheme.block) > len(shape):
        raise InvalidInputError(
            f"scheme is {scheme}, with blocks for {len(scheme.block)} axes; expected at most {len(shape)}"
        )
    if shape[packed] % (unit := format.per_unit(torch.uint8)):
        raise InvalidInputError(
            f"shape: {shape[packed]} values of {scheme} don't fill whole bytes; expected a multiple of {unit}"
        )
    if format.bits == 8 and format.dtype:
        codes = _values(shape, format.dtype, device, exact).view(torch.uint8)
    else:
        codes = torch.randint(0, 2**format.bits, shape, device=device, dtype=torch.uint8)
        if exact and any(value % 0.5 for value in format.table):
            integers = [code for code, value in enumerate(format.table) if value % 1 == 0]
            codes = codes.new_tensor(integers)[codes.long() % len(integers)]
    parts = format.pack(codes.mT.contiguous().mT if scheme.mn else codes, packed)

    *batch, free, groups = scheme.scale_shape(shape)
    exponents = torch.randint(0, 2, (*batch, groups, free), device=device).mT - (0 if exact else 7)
    float_dtype = case.dtype if case.dtype in FLOATS else torch.bfloat16
    dtype = case.scale_dtype or (PRESETS[scheme.preset][2] if scheme.preset else float_dtype)
    parts["scale"] = round_scale_up(2.0**exponents, SCALE_KINDS[dtype].stored_as).view(dtype)
    if format.sub:
        factors = torch.randint(0, 3 if exact else 16, (2, *scheme.by_sub_blocks().scale_shape(shape)), device=device)
        factors = factors.mT.contiguous().mT if scheme.mn else factors
        factor, of_zero = factors if format.has_zero else (factors[0] - 1, None)
        parts["sub_scale"] = as_sub_scale(factor, of_zero, format.sub_dtype)
    if format.has_offset:
        parts["zero"] = 2 * parts["scale"]
    elif format.has_zero:
        parts["zero"] = torch.randint_like(parts["scale"], 0, 2**format.bits, dtype=case.zero_dtype)
    return Operand(parts.pop("codes"), name, parts)
