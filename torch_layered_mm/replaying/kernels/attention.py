"""Attention, a query at a time. Masked positions are skipped, so a cache's unused room costs next to nothing."""

import functools
import math
import operator

from ...cpu.kernels.activations import exp_of_negative
from ...cpu.kernels.builder import F32, I32, Builder, Value, vector
from .nest import LANES, Operand, Row, across, each_row, spread
from .reductions import larger

CHUNK = 512  # positions whose scores are held at once
EXTRAS = ("scale", "positions", "key_stride", "value_stride")


def attention(name: str, depth: int, is_causal: bool, operands: tuple[Operand, ...]) -> Builder:
    """The operands are the result, the query, its head's first key and value, and any mask."""
    b, floats, parts = Builder(), vector(F32, LANES), range(0, depth, LANES)
    with each_row(b, name, operands) as nest:
        out, query, keys, values, *mask = nest.rows
        scale, (count, key_stride, value_stride) = nest.extra(0, F32).splat(LANES), map(nest.extra, (1, 2, 3))
        visible = b.minimum(count, nest.number + 1) if is_causal else count
        q, scores = [query.load(b.index(at), LANES) for at in parts], b.stack(4 * CHUNK)

        def at_position(row: Row, stride: Value, position: Value) -> list[Value]:
            moved = Row(Operand(row.dtype, row.along), row.address + position * stride, stride)
            return [moved.load(b.index(at), LANES) for at in parts]

        def block(position: Value) -> Value:
            return b.minimum(position, count - LANES)  # the last one overlaps the one before

        def has_any(flags: Value) -> Value:
            return b.reduce("or", flags)

        # The largest score so far, the sum of the weights, NaN once a score is, and the weighted values.
        state = [b.constant(floats, value) for value in (-math.inf, 0, 0, *[0] * len(parts))]
        with b.loop(0, visible, CHUNK, state) as first:
            stop, peak = b.minimum(first + CHUNK, visible), [state[0], state[2]]
            with b.loop(first, stop, LANES, peak) as position:
                lanes = block(position).to(I32).splat(LANES) + b.constant(vector(I32, LANES), [*range(LANES)])
                is_own = (lanes >= position.to(I32).splat(LANES)) & (lanes < visible.to(I32).splat(LANES))
                score = [
                    b.select(is_own, mask[0].load(block(position), LANES) if mask else b.constant(floats, 0), -math.inf)
                ]
                with b.when(has_any(score[0].equals(-math.inf).equals(0)), score):
                    rows = (at_position(keys, key_stride, block(position) + lane) for lane in range(LANES))
                    score[0] = b.fma(_sums([_dot(q, row) for row in rows]), scale, score[0])
                b.store(scores + 4 * (position - first), score[0])
                peak[:] = larger(peak[0], score[0]), b.select(score[0].is_nan(), score[0], peak[1])
            top = spread(across(peak[0], larger), LANES)
            shrink = exp_of_negative(state[0] - top)
            sums = [x * shrink for x in (state[1], *state[3:])]
            with b.loop(first, stop, LANES, sums) as position:
                score_at = scores + 4 * (position - first)
                with b.when(has_any(b.load(floats, score_at) > -math.inf), sums):
                    b.store(score_at, weights := exp_of_negative(b.load(floats, score_at) - top))
                    sums[0] += weights
                    with b.loop(0, LANES, carried=sums) as lane:
                        weight = b.load(F32, score_at + 4 * lane).splat(LANES)
                        row = at_position(values, value_stride, block(position) + lane)
                        sums[1:] = [b.fma(weight, x, total) for x, total in zip(row, sums[1:], strict=True)]
            state[:] = top, sums[0], peak[1], *sums[1:]
        whole = spread(across(state[1], operator.add), LANES)
        nest.give_up(has_any((state[2] + state[0] * 0).is_nan()))  # also a query that sees nothing
        sees_nothing, poison = state[0].equals(-math.inf), spread(across(state[2], operator.add), LANES)
        for at, weighted in zip(parts, state[3:], strict=True):  # for a caller that can't turn to PyTorch
            out.store(b.index(at), b.select(sees_nothing, 0, weighted / whole + state[0] * 0) + poison)
    return b


def _dot(left: list[Value], right: list[Value]) -> Value:
    pairs = zip(left[1:], right[1:], strict=True)
    return functools.reduce(lambda total, pair: total.b.fma(*pair, total), pairs, left[0] * right[0])


def _sums(rows: list[Value]) -> Value:
    """Lane i has the sum of row i. Pairs are added within 128 bits first, where shuffles are cheap."""
    for even in ((0, 2, 8, 10, 4, 6, 12, 14), (0, 2, 8, 10, 4, 6, 12, 14), (0, 1, 2, 3, 8, 9, 10, 11)):
        odd = [at + (4 if len(rows) == 2 else 1) for at in even]
        rows = [x.pick(even, y) + x.pick(odd, y) for x, y in zip(rows[::2], rows[1::2], strict=True)]
    return rows[0]
