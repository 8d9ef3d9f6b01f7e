"""Operators on whole rows: sums, norms, softmax and the largest few."""

import math
import operator

from ...cpu.kernels.activations import exp_of_negative
from ...cpu.kernels.builder import F32, I64, Builder, Value, vector
from .nest import Nest, Operand, each_row, spread


def larger(x: Value, y: Value) -> Value:
    """It passes over NaN in `y`."""
    return x.b.select(y > x, y, x)


def _count(nest: Nest) -> Value:
    return nest.length.to(F32).splat(1)


def _give_up_unless_finite(nest: Nest, x: Value) -> None:
    nest.give_up(nest.b.reduce("or", (x * 0).is_nan()))


def total(name: str, is_mean: bool, operands: tuple[Operand, ...]) -> Builder:
    b = Builder()
    with each_row(b, name, operands, 32) as nest:  # four vectors hide an addition's latency
        out, x = nest.rows
        result = nest.reduce(0, operator.add, x.load)
        out.store(b.index(0), result / _count(nest) if is_mean else result)
    return b


def layer_norm(name: str, has_weight: bool, has_bias: bool, operands: tuple[Operand, ...]) -> Builder:
    b = Builder()
    with each_row(b, name, operands, 32) as nest:
        out, x, *terms = nest.rows
        mean = nest.reduce(0, operator.add, x.load) / _count(nest)

        def centered(index: Value, lanes: int) -> Value:
            return x.load(index, lanes) - spread(mean, lanes)

        variance = nest.reduce(0, operator.add, lambda *at: centered(*at) * centered(*at)) / _count(nest)
        factor = 1 / b.math("sqrt", variance + nest.extra(0, F32).splat(1))

        def body(index: Value, lanes: int) -> None:
            y = centered(index, lanes) * spread(factor, lanes)
            y = y * terms[0].load(index, lanes) if has_weight else y
            out.store(index, y + terms[-1].load(index, lanes) if has_bias else y)

        nest.each(body)
    return b


def softmax(name: str, operands: tuple[Operand, ...]) -> Builder:
    b = Builder()
    with each_row(b, name, operands) as nest:
        out, x = nest.rows
        top = nest.reduce(-math.inf, larger, x.load)

        def weight(index: Value, lanes: int) -> Value:
            below = x.load(index, lanes) - spread(top, lanes)
            return b.select(below.is_nan(), below, exp_of_negative(below))

        whole = nest.reduce(0, operator.add, weight)
        nest.each(lambda index, lanes: out.store(index, weight(index, lanes) / spread(whole, lanes)))
    return b


def top_k(name: str, operands: tuple[Operand, ...]) -> Builder:
    """By rank, for a router's short rows. PyTorch has its own order among equals, so it gets any that tie."""
    b = Builder()
    with each_row(b, name, operands) as nest:
        values, indices, x = nest.rows
        below = [b.constant(vector(F32, 1), math.inf)]
        _give_up_unless_finite(nest, nest.reduce(0, operator.add, x.load))
        with b.loop(0, nest.extra(0), carried=below) as rank:

            def rest(index: Value, lanes: int) -> Value:
                return b.select(x.load(index, lanes) < spread(below[0], lanes), x.load(index, lanes), -math.inf)

            top = nest.reduce(-math.inf, larger, rest)

            def where_top(index: Value, lanes: int, value: Value) -> Value:
                return b.select(x.load(index, lanes).equals(spread(top, lanes)), value, 0)

            def position(index: Value, lanes: int) -> Value:
                return where_top(
                    index, lanes, index.to(F32).splat(lanes) + b.constant(vector(F32, lanes), [*range(lanes)])
                )

            ties = nest.reduce(
                0, operator.add, lambda at, lanes: where_top(at, lanes, b.constant(vector(F32, lanes), 1))
            )
            nest.give_up(b.reduce("or", ties.equals(1).equals(0)))
            values.store(rank, top)
            indices.store(rank, nest.reduce(0, operator.add, position).to(I64))
            below[0] = top
    return b
