"""The one table of cases that the tuner, the budgets and the GPU report share, and the tensors for a case."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..backends.cpu import reference
from ..call.call import Call
from ..call.checks import check
from ..errors import InvalidInputError
from ..quant.dtypes import FLOAT8S, FLOATS, dtype_name
from ..quant.packing import pack
from ..quant.scheme import PRESETS, Scheme


@dataclass(frozen=True)
class Case:
    """x @ weight.T as a linear layer lays it out. `scheme` is the weight's, and `lhs_scheme` the activations'."""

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

    def __str__(self) -> str:
        shape = "x".join(map(str, ((self.batch,) if self.batch > 1 else ()) + (self.m, self.n, self.k)))
        lhs = self.lhs_scheme or dtype_name(self.dtype)
        return " ".join(filter(None, (shape, lhs, self.scheme, "bias" * self.bias, self.activation)))

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k


def parse_shape(text: str) -> dict[str, Any]:
    """Reads `MxNxK` or `BxMxNxK` into a case's fields."""
    if not re.fullmatch(r"[0-9]{1,10}(x[0-9]{1,10}){2,3}", text.lower()):
        raise InvalidInputError(f"shape is {text!r}; expected MxNxK or BxMxNxK, such as 16x4096x4096")
    return dict(zip(("k", "n", "m", "batch"), map(int, reversed(text.lower().split("x"))), strict=False))


LLAMA_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
WEIGHTS = (*LLAMA_8B, (8192, 8192), (8192, 28672))  # N and K; the last two are Llama 3 70B's
LARGEST = ((28672, 4096), (8192, 8192), (8192, 28672))
DECODE_SCHEMES = (
    "uint4-g128",
    "int4-g32",
    "int8-channel",
    "int8-g128",
    "e4m3-channel",
    "int2-g128",
    "mxfp4",
    "nvfp4",
    "nf4-g64",
)


def _cases(tokens: tuple[int, ...], weights: tuple[tuple[int, int], ...] = WEIGHTS, **fields: Any) -> list[Case]:
    return [Case(m, n, k, **fields) for n, k in weights for m in tokens]


def _codes(scheme: str, lhs_scheme: str) -> list[Case]:
    return _cases((1024, 4096), scheme=scheme, lhs_scheme=lhs_scheme, scale_dtype=torch.float32)


# Most important first.
GROUPS = {
    "int4 decode": _cases((1, 8, 16), scheme="int4-g128"),
    "bf16 large": _cases((1024, 4096)),
    "int4 prefill": _cases((32, 64, 128, 256, 512, 1024, 2048, 4096), scheme="int4-g128"),
    "bf16 decode": _cases((1, 8, 16)),
    "other decode": [case for scheme in DECODE_SCHEMES for case in _cases((1, 16), LARGEST, scheme=scheme)]
    + _cases((1, 16), LARGEST, scheme="int4-g128", dtype=torch.float16),
    "epilogue": _cases((4096,), bias=True, activation="gelu") + _cases((4096,), bias=True, activation="swiglu"),
    "fp8": _codes("e4m3-channel", "e4m3-channel") + _codes("e4m3-b128x128", "e4m3-g128"),
    "int8": _cases((1024, 4096), dtype=torch.int8) + _codes("int8-channel", "int8-channel"),
    "squares": [Case(size, size, size) for size in (512, 1024, 2048, 4096, 8192)],
    "batched": [Case(1, 4096, 4096, batch=16), Case(4096, 1, 4096, batch=16), Case(4096, 4096, 1, batch=4)],
}


def make_call(case: Case, device: torch.device | str, exact: bool = False) -> Call:
    """Random operands. With `exact` they are small integers, for which every order of summation agrees."""
    lhs = _operand(case, case.m, case.lhs_scheme, device, exact)
    rhs = [None if part is None else part.mT for part in _operand(case, case.n, case.scheme, device, exact)]
    float_dtype = case.dtype if case.dtype in FLOATS else torch.bfloat16
    is_integer = not (case.dtype.is_floating_point or case.scheme or case.lhs_scheme)
    bias = _values((case.n,), torch.int32 if is_integer else float_dtype, device, exact) if case.bias else None
    return Call(
        lhs[0], rhs[0], bias, lhs[1], rhs[1], lhs[2], rhs[2],  # type: ignore[arg-type]
        lhs_scheme=case.lhs_scheme, rhs_scheme=case.scheme, activation=case.activation,
        out_dtype=float_dtype if case.lhs_scheme and case.scheme else None,
    )  # fmt: skip


def expected(call: Call) -> Tensor:
    """The result by PyTorch's own operations, on the call's device."""
    if call.lhs.is_cpu or call.lhs_scheme or call.rhs_scheme or call.lhs.is_floating_point():
        return reference.run(call, check(call))
    # CUDA has no integer matmul, and these sums are exact in float64.
    as_floats = {
        name: getattr(call, name).double() for name in ("lhs", "rhs", "bias") if getattr(call, name) is not None
    }
    return expected(call._replace(**as_floats)).to(check(call).out_dtype)


def is_right(got: Tensor, want: Tensor, activation: str | None) -> bool:
    """For exact operands. Only a smooth activation may differ, by its last place."""
    if activation in (None, "relu"):
        return torch.equal(got, want)
    return torch.allclose(got, want, rtol=max(2 * torch.finfo(want.dtype).eps, 1e-5), atol=1e-3)


def _values(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str, exact: bool) -> Tensor:
    if dtype.is_floating_point and not exact:
        return torch.randn(shape, device=device, dtype=torch.bfloat16 if dtype in FLOAT8S else dtype).to(dtype)
    limit = 2 if exact else 127
    return torch.randint(-limit * dtype.is_signed, limit + 1, shape, device=device, dtype=torch.int8).to(dtype)


def _operand(
    case: Case, rows: int, name: str | None, device: torch.device | str, exact: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    shape = (*((case.batch,) if case.batch != 1 else ()), rows, case.k)
    if name is None:
        return _values(shape, case.dtype, device, exact), None, None
    scheme = Scheme.parse(name)
    format, packed = scheme.format, -2 if scheme.mn else -1
    if shape[packed] % scheme.num_quants(torch.uint8):
        raise InvalidInputError(
            f"shape: {shape[packed]} values of {scheme} don't fill whole bytes; "
            f"expected a multiple of {8 // format.bits}"
        )
    if format.bits == 8 and format.dtype:
        codes = _values(shape, format.dtype, device, exact).view(torch.uint8)
    else:
        codes = torch.randint(0, 2**format.bits, shape, device=device, dtype=torch.uint8)
        if exact and format.name == "nf4":
            codes = torch.where(codes > 10, 15, (codes > 5) * 7).to(torch.uint8)  # its only integers: 1, 0 and -1
    codes = pack(codes.mT.contiguous().mT if scheme.mn else codes, format.bits, packed)

    *batch, free, groups = scheme.scale_shape(shape)
    exponents = torch.randint(0, 2, (*batch, groups, free), device=device).mT - (0 if exact else 7)
    float_dtype = case.dtype if case.dtype in FLOATS else torch.bfloat16
    dtype = case.scale_dtype or (PRESETS[scheme.preset][2] if scheme.preset else float_dtype)
    scale = (exponents + 127 if dtype == torch.uint8 else 2.0**exponents).to(dtype)
    zero = torch.randint_like(scale, 0, 2**format.bits, dtype=torch.uint8) if format.has_zero else None
    return codes, scale, zero
