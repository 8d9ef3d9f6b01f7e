"""The activations on float32 vectors, good to a few units in the last place."""

import functools
import math
from collections.abc import Callable, Sequence

from .builder import F32, I32, Value

# log(erfc(z) / t) + z² as a polynomial in t = 1 / (1 + z / 2), highest power first. A Chebyshev fit, within 2e-8.
_LOG_ERFC = (
    -0.154999482, 1.04974384, -2.99050705, 4.54304682, -3.84535896, 1.8549406,
    -0.792236591, 0.248343745, 0.35053701, 1.00207909, -1.26558902,
)  # fmt: skip
_LN2_HIGH = 0.693359375  # so few bits that its product with an exponent is exact


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    return functools.reduce(lambda total, term: x.b.fma(total, x, term), coefficients[1:], x.b.like(x, coefficients[0]))


def exp_of_negative(x: Value) -> Value:
    """For x up to 0. It is 0 where the result would be subnormal, and at NaN."""
    b = x.b
    exponent = b.math("rint", x * math.log2(math.e))
    rest = b.fma(exponent, _LN2_HIGH - math.log(2), b.fma(exponent, -_LN2_HIGH, x))
    power = ((exponent.to(I32) + 127) << 23).view(F32)
    return b.select(exponent >= -126, _polynomial(rest, [1 / math.factorial(n) for n in range(7, -1, -1)]) * power, 0)


def sigmoid(x: Value) -> Value:
    small = exp_of_negative(0 - x.b.math("fabs", x))
    return x.b.select(x < 0, small, 1) / (1 + small)


def _gelu(x: Value) -> Value:
    z = x.b.math("fabs", x) * math.sqrt(0.5)
    t = 1 / x.b.fma(z, 0.5, 1)
    tail = 0.5 * t * exp_of_negative(x.b.fma(x * -0.5, x, _polynomial(t, _LOG_ERFC)))
    return x * x.b.select(x < 0, tail, 1 - tail)


def _gelu_tanh(x: Value) -> Value:
    return x * sigmoid(x * x.b.fma(x * x, 0.044715, 1) * (2 * math.sqrt(2 / math.pi)))


def _swiglu(y: Value) -> Value:
    gate, up = y.pick(range(0, y.count, 2)), y.pick(range(1, y.count, 2))
    return gate * sigmoid(gate) * up


ON_VECTORS: dict[str | None, Callable[[Value], Value]] = {
    None: lambda y: y,
    "relu": lambda y: y.b.select(y < 0, 0, y),  # keeps NaN
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": lambda y: y * sigmoid(y),
    "swiglu": _swiglu,
}
