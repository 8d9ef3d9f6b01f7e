"""Element-wise operators, in float32 or int64 as PyTorch computes them, and copies by an index."""

import operator
from collections.abc import Callable

from ...cpu.kernels.activations import ON_VECTORS, exp_of_negative, sigmoid
from ...cpu.kernels.builder import F32, I8, I64, Builder, Value, vector
from ...cpu.kernels.numbers import stored_type
from .nest import LANES, Operand, each_row


def _tanh(x: Value) -> Value:
    size, square = x.b.math("fabs", x), x * x
    small = exp_of_negative(size * -2)
    series = size + size * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return x.b.select(
        x.is_nan(), x, x.b.math("copysign", x.b.select(size < 0.25, series, (1 - small) / (1 + small)), x)
    )


def _with_nan(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: x.b.select(x.is_nan(), x, function(x))


ON_ANY: dict[str, Callable[..., Value]] = {
    "copy": lambda x: x,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": lambda x: x * -1,
    "square": lambda x: x * x,
    "cube": lambda x: x * x * x,
    "where": lambda mask, yes, no: mask.b.select(mask > 0, yes, no),
}
ON_FLOATS: dict[str, Callable[..., Value]] = {
    "div": operator.truediv,
    "sqrt": lambda x: x.b.math("sqrt", x),
    "rsqrt": lambda x: 1 / x.b.math("sqrt", x),
    "cos": lambda x: x.b.math("cos", x),
    "sin": lambda x: x.b.math("sin", x),
    "tanh": _tanh,
    "sigmoid": _with_nan(sigmoid),
    **{name: ON_VECTORS[name] for name in ("relu", "gelu", "gelu_tanh", "silu")},
}
ON_INTEGERS: dict[str, Callable[..., Value]] = {
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "minimum": lambda x, y: x.b.minimum(x, y),
    "maximum": lambda x, y: x.b.maximum(x, y),
}
COMPARISONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "eq": Value.equals,
    "ne": lambda x, y: x.equals(y).equals(0),
}
POLYNOMIALS = {"tanh", "sigmoid", "gelu", "gelu_tanh", "silu"}  # long chains, of which four at once keep a core busy
_FUNCTIONS = ON_ANY | ON_FLOATS | ON_INTEGERS | COMPARISONS


def pointwise(
    name: str, function: str, in_floats: bool, numbers: tuple[bool, ...], operands: tuple[Operand, ...]
) -> Builder:
    """The first operand is the result. `numbers` tells which of the arguments are in the array itself."""
    b, kind = Builder(), F32 if in_floats else I64
    with each_row(b, name, operands, 4 * LANES if function in POLYNOMIALS else LANES) as nest:

        def body(index: Value, lanes: int) -> None:
            out, *tensors = nest.rows
            values = [
                nest.extra(sum(numbers[:at]), kind).splat(lanes)
                if is_number
                else tensors.pop(0).load(index, lanes, kind)
                for at, is_number in enumerate(numbers)
            ]
            out.store(index, _FUNCTIONS[function](*values))

        nest.each(body)
    return b


def indexed(name: str, side: int, operands: tuple[Operand, ...]) -> Builder:
    """Copies the second operand to the first. The third has an index for each row of the one at `side`."""
    b = Builder()
    with each_row(b, name, operands) as nest:
        *pair, indices = nest.rows
        number = b.load(stored_type(indices.dtype), indices.address).to(I64)
        is_inside = (number >= 0) & (number < nest.extra(0))
        nest.give_up(is_inside.equals(0))
        pair[side].address += number * nest.extra(1)

        def body(index: Value, lanes: int) -> None:
            target, source = (row.address + index * row.stride for row in pair)
            b.store(target, b.load(vector(I8, lanes * pair[0].dtype.itemsize), source))

        with b.when(is_inside):
            nest.each(body)
    return b
