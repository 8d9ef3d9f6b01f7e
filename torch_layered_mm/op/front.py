"""`mm` and `gather_mm`: the operators with Python's types."""

from typing import Any

import torch
from torch import Tensor

from ..call.call import KEYWORDS, PRODUCTS, SCHEME_ARGUMENTS, SIDES, TENSORS, Arguments, Call
from ..call.strategy import Strategy
from ..errors import InvalidConfigError, InvalidInputError
from ..quant.dtypes import FLOATS, INTEGERS, wide
from ..quant.scheme import Scheme
from .shortcut import shortcut

_ALPHA = {work: names.index("alpha") for work, names in PRODUCTS.items()}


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
    lhs_high_codes: Tensor | None = None,
    rhs_high_codes: Tensor | None = None,
    lhs_sub_scale: Tensor | None = None,
    rhs_sub_scale: Tensor | None = None,
    *,
    lhs_scheme: Scheme | str | None = None,
    rhs_scheme: Scheme | str | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    strategy: Strategy | str | None = None,
) -> Tensor:
    """Returns `activation(alpha * (lhs @ rhs) + bias) + residual`, with `torch.matmul`'s shapes.

    It is `torch.ops.layered.mm`, and also takes a number for `alpha` and `Scheme` and `Strategy` objects.

    Args:
        lhs: (*batch, M, K) or (K,). It is dense, a `QuantizedTensor`, or packed codes that come with a scheme.
        rhs: (*batch, K, N) or (K,), of the same three kinds. A layer's weight is given as `weight.T`.
        bias: added before the activation. It broadcasts to the product's shape.
        lhs_scale, rhs_scale: one for each block of packed codes, as (*batch, M, groups) and (*batch, groups, N).
        lhs_zero, rhs_zero: the zero points of `uint` codes. They broadcast to the scale's shape.
        alpha: multiplies the product, to whose shape it broadcasts.
        residual: added after the activation. It broadcasts to the output's shape.
        lhs_high_codes, rhs_high_codes: the upper bits of 3-, 5- and 6-bit codes, packed as the codes are.
        lhs_sub_scale, rhs_sub_scale: a two-level scheme's small integers, one for each run along the packed axis.
        lhs_scheme, rhs_scheme: how packed codes are decoded, such as `int4-g128`.
        activation: `relu`, `gelu`, `gelu_tanh`, `silu` or `swiglu`, which pairs neighbouring columns and so halves N.
        out_dtype: by default that of a dense float operand, int32 for integers of up to 32 bits, else bfloat16.
        strategy: an algorithm and its options, such as `auto:precision=int8`. What it leaves out is inferred.
    """
    later = lhs_high_codes, rhs_high_codes, lhs_sub_scale, rhs_sub_scale
    return _run(
        "mm",
        (lhs, rhs, bias, lhs_scale, rhs_scale, lhs_zero, rhs_zero, alpha, residual, *later),
        (lhs_scheme, rhs_scheme, activation, out_dtype, strategy),
    )


def gather_mm(
    lhs: Tensor,
    rhs: Tensor,
    ids: Tensor,
    bias: Tensor | None = None,
    lhs_scale: Tensor | None = None,
    rhs_scale: Tensor | None = None,
    lhs_zero: Tensor | None = None,
    rhs_zero: Tensor | None = None,
    alpha: Tensor | float | None = None,
    lhs_high_codes: Tensor | None = None,
    rhs_high_codes: Tensor | None = None,
    lhs_sub_scale: Tensor | None = None,
    rhs_sub_scale: Tensor | None = None,
    *,
    lhs_scheme: Scheme | str | None = None,
    rhs_scheme: Scheme | str | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    strategy: Strategy | str | None = None,
) -> Tensor:
    """Multiplies each row by its own expert: `out[i] = activation(alpha[e] * (lhs[i] @ rhs[e]) + bias[e])`.

    It is `torch.ops.layered.gather_mm` with Python's types, and returns (*ids.shape, N).

    Args:
        lhs: (*ids.shape, K), or with 1 for the last axis of `ids`, so that a token's experts share its row.
        rhs: (E, K, N), dense or quantized. Weights that are stored as (E, N, K) are given as `weight.mT`.
        ids: int32 or int64, the `e` of each row. One outside [0, E) gives a row of zeros.
        bias, alpha: they broadcast to (E, N).
        lhs_scale, rhs_scale, lhs_zero, rhs_zero: as in `mm`.
        lhs_high_codes, rhs_high_codes, lhs_sub_scale, rhs_sub_scale: as in `mm`.
        lhs_scheme, rhs_scheme, activation, out_dtype, strategy: as in `mm`.
    """
    if ids is None:
        raise _wrong_type("ids", ids, "a tensor")
    later = lhs_high_codes, rhs_high_codes, lhs_sub_scale, rhs_sub_scale
    return _run(
        "gather_mm",
        (lhs, rhs, ids, bias, lhs_scale, rhs_scale, lhs_zero, rhs_zero, alpha, *later),
        (lhs_scheme, rhs_scheme, activation, out_dtype, strategy),
    )


def _run(work: str, tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Tensor:
    lhs, at = tensors[0], _ALPHA[work]
    is_plain = type(tensors[at]) in (int, float) and type(lhs) is Tensor and not lhs.is_nested
    if is_plain and lhs.dtype in FLOATS and options[0] is None:
        tensors = (*tensors[:at], lhs.new_full((), tensors[at], dtype=wide(lhs.dtype)), *tensors[at + 1 :])
    if (result := shortcut(work, list(tensors), options)) is not None:
        return result
    return typed_call(**dict(zip((*PRODUCTS[work], *KEYWORDS), (*tensors, *options), strict=True))).run()


def typed_call(*args: Any, ids: Tensor | None = None, **kwargs: Any) -> Call:
    """`mm`'s arguments as the operator's. The dispatcher would refuse a wrong type too, but with no `LayeredError`."""
    given: Any = Arguments(*args, **kwargs)
    for name, tensor in zip(TENSORS, given, strict=False):
        if not isinstance(tensor, Tensor) and name != "alpha" and (tensor is not None or name in SIDES):
            raise _wrong_type(name, tensor, "a tensor")
    if ids is not None and not isinstance(ids, Tensor):
        raise _wrong_type("ids", ids, "a tensor")
    if given.activation is not None and not isinstance(given.activation, str):
        raise _wrong_type("activation", given.activation, "a string")
    if given.out_dtype is not None and not isinstance(given.out_dtype, torch.dtype):
        raise _wrong_type("out_dtype", given.out_dtype, "a torch.dtype")

    alpha, strategy = given.alpha, given.strategy
    if alpha is not None and not isinstance(alpha, Tensor):
        sides = (given.lhs, given.lhs_scheme), (given.rhs, given.rhs_scheme)
        dense = [x.dtype for x, scheme in sides if scheme is None]
        alpha = _alpha_tensor(alpha, dense, given.out_dtype, given.lhs.device)
    if isinstance(strategy, Strategy):
        strategy = str(strategy)
    elif strategy is not None and not isinstance(strategy, str):
        raise InvalidConfigError(f"strategy is a {type(strategy).__name__}; expected a string or a Strategy")
    schemes = {name: _scheme_text(name, getattr(given, name)) for name in SCHEME_ARGUMENTS.values()}
    return Call.of(**{**given._asdict(), **schemes, "alpha": alpha, "strategy": strategy}, ids=ids)


def _alpha_tensor(
    alpha: float, dense: list[torch.dtype], out_dtype: torch.dtype | None, device: torch.device
) -> Tensor:
    """The number in the precision of the sum, filled on the device so that a CUDA graph can capture it."""
    if not isinstance(alpha, (int, float, torch.SymInt, torch.SymFloat)):
        raise _wrong_type("alpha", alpha, "a tensor or a real number")
    integer_out = len(dense) == 2 and dense[0] in INTEGERS and dense[1] in INTEGERS and out_dtype not in FLOATS
    if not integer_out:
        dtype = wide(*dense)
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
