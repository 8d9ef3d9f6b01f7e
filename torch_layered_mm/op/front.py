"""`mm`: the operator with Python's types."""

import torch
from torch import Tensor

from ..errors import InvalidConfigError, InvalidInputError
from ..plan.strategy import Strategy
from ..quant.formats import FLOATS, INTEGERS
from ..quant.scheme import Scheme
from .library import MM


def mm(
    lhs: Tensor,
    rhs: Tensor,
    bias: Tensor | None = None,
    lhs_scale: Tensor | None = None,
    rhs_scale: Tensor | None = None,
    lhs_zero: Tensor | None = None,
    rhs_zero: Tensor | None = None,
    alpha: Tensor | float | None = None,
    residual: Tensor | None = None,
    *,
    lhs_scheme: Scheme | str | None = None,
    rhs_scheme: Scheme | str | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    strategy: Strategy | str | None = None,
) -> Tensor:
    """Returns `activation(alpha * (lhs @ rhs) + bias) + residual`, with `torch.matmul`'s shapes.

    It is `torch.ops.layered.mm`, and also takes a number for `alpha` and `Scheme` and `Strategy` objects.
    An operand is dense, a `QuantizedTensor`, or packed codes with their scheme, scale and zero.
    """
    # The dispatcher would refuse a wrong type too, but not with a LayeredError.
    for name, operand in (("lhs", lhs), ("rhs", rhs)):
        if not isinstance(operand, Tensor):
            raise _wrong_type(name, operand, "a tensor")
    for name, term in (
        ("bias", bias), ("lhs_scale", lhs_scale), ("rhs_scale", rhs_scale),
        ("lhs_zero", lhs_zero), ("rhs_zero", rhs_zero), ("residual", residual),
    ):  # fmt: skip
        if term is not None and not isinstance(term, Tensor):
            raise _wrong_type(name, term, "a tensor")
    if activation is not None and not isinstance(activation, str):
        raise _wrong_type("activation", activation, "a string")
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise _wrong_type("out_dtype", out_dtype, "a torch.dtype")
    if isinstance(strategy, Strategy):
        strategy = str(strategy)
    elif strategy is not None and not isinstance(strategy, str):
        raise InvalidConfigError(f"strategy is a {type(strategy).__name__}; expected a string or a Strategy")

    if alpha is not None and not isinstance(alpha, Tensor):
        dense = [x.dtype for x, scheme in ((lhs, lhs_scheme), (rhs, rhs_scheme)) if scheme is None]
        alpha = _alpha_tensor(alpha, dense, out_dtype, lhs.device)
    return MM(
        lhs, rhs, bias, lhs_scale, rhs_scale, lhs_zero, rhs_zero, alpha, residual,
        lhs_scheme=_scheme_text("lhs_scheme", lhs_scheme), rhs_scheme=_scheme_text("rhs_scheme", rhs_scheme),
        activation=activation, out_dtype=out_dtype, strategy=strategy,
    )  # fmt: skip


def _alpha_tensor(
    alpha: float, dense: list[torch.dtype], out_dtype: torch.dtype | None, device: torch.device
) -> Tensor:
    """The number in the precision of the sum, filled on the device so that a CUDA graph can capture it."""
    if not isinstance(alpha, (int, float, torch.SymInt, torch.SymFloat)):
        raise _wrong_type("alpha", alpha, "a tensor or a real number")
    integer_out = len(dense) == 2 and dense[0] in INTEGERS and dense[1] in INTEGERS and out_dtype not in FLOATS
    if not integer_out:
        dtype = torch.float64 if torch.float64 in dense else torch.float32
    elif isinstance(alpha, (int, torch.SymInt)):
        dtype = torch.int64
    else:
        raise InvalidInputError(f"alpha is {alpha}; expected an integer for an integer output, or a float out_dtype")
    return torch.full((), alpha, dtype=dtype, device=device)


def _scheme_text(name: str, scheme: Scheme | str | None) -> str | None:
    if scheme is None or isinstance(scheme, str):
        return scheme
    if not isinstance(scheme, Scheme):
        raise _wrong_type(name, scheme, "a string or a Scheme")
    return str(scheme)


def _wrong_type(name: str, value: object, expected: str) -> InvalidInputError:
    return InvalidInputError(f"{name} is a {type(value).__name__}; expected {expected}")
