"""The epilogue: activation(alpha * sum + bias) + residual, one cast, and the write."""

import triton
import triton.language as tl

from . import views
from .batch import Block


@triton.jit
def write(
    total: tl.tensor,
    alpha: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    block: Block,
    sizes: tl.tuple,
    strides: tl.tuple,
    EPILOGUE: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = total.shape[0]
    COLS: tl.constexpr = total.shape[1]
    if PIECES > 1:
        first, second = tl.split(tl.permute(tl.reshape(total, ROWS, 2, COLS // 2), 0, 2, 1))
        later = Block(block.batch, block.split, block.m, block.n + COLS // 2)
        write(first, alpha, bias, residual, out, block, sizes, strides, EPILOGUE, PIECES // 2)
        write(second, alpha, bias, residual, out, later, sizes, strides, EPILOGUE, PIECES // 2)
    else:
        start, end = (block.m, block.n), (sizes.m, sizes.n)
        y = total.to(EPILOGUE.dtype)
        if EPILOGUE.alpha is not None:
            y *= _term(alpha, y, block, start, end, strides, EPILOGUE.alpha)
        if EPILOGUE.bias is not None:
            y += _term(bias, y, block, start, end, strides, EPILOGUE.bias)
        y = activate(y, EPILOGUE.activation)
        start, end = (block.m, block.n // EPILOGUE.sums_per_output), (sizes.m, sizes.n // EPILOGUE.sums_per_output)
        if EPILOGUE.residual is not None:
            y += _term(residual, y, block, start, end, strides, EPILOGUE.residual)

        if EPILOGUE.descriptor is not None:
            out.store([start[0], start[1]], y.to(EPILOGUE.descriptor))
        elif EPILOGUE.function is None:
            views.store(views.matrix(out, strides, block.batch, EPILOGUE.out), start, end, y, EPILOGUE.out)
        else:
            rows = start[0] + tl.arange(0, y.shape[0])[:, None]
            cols = start[1] + tl.arange(0, y.shape[1])[None, :]
            EPILOGUE.function(out, block.batch, rows, cols, (rows < end[0]) & (cols < end[1]), y)


@triton.jit
def write_zeros(
    out: tl.tensor,
    block: Block,
    sizes: tl.tuple,
    strides: tl.tuple,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    SUMS: tl.constexpr = EPILOGUE.sums_per_output
    view, zeros = views.matrix(out, strides, block.batch, EPILOGUE.out), tl.zeros((ROWS, COLS // SUMS), EPILOGUE.dtype)
    views.store(view, (block.m, block.n // SUMS), (sizes.m, sizes.n // SUMS), zeros, EPILOGUE.out)


@triton.jit
def activate(y: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        y = tl.where(y < 0, 0, y)  # `maximum` would drop a NaN
    elif ACTIVATION == "gelu":
        y *= _normal_cdf(y)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), and 1.5957... is 2 * sqrt(2 / pi).
        y = _times_sigmoid(y, 1.5957691216057308 * (y + 0.044715 * y * y * y))
    elif ACTIVATION == "silu":
        y = _times_sigmoid(y, y)
    elif ACTIVATION == "swiglu":
        gate, up = tl.split(tl.reshape(y, y.shape[0], y.shape[1] // 2, 2))
        y = _times_sigmoid(gate, gate) * up
    return y


@triton.jit
def _normal_cdf(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        return 0.5 * (1 + tl.erf(x * 0.7071067811865476))
    else:
        # A minimax fit of log2 of the tail, which falls all the way to -inf. The result is off by at most 6e-8,
        # float32's own rounding, for a third of the instructions of `erf`.
        a = tl.abs(x)
        p = ((-1.25225756e-06 * a + 2.13343592e-05) * a - 1.0550044e-04) * a - 3.17463855e-04
        p = (((p * a + 7.27696111e-03) * a - 5.2625481e-02) * a - 0.459172875) * a - 1.15110826
        tail = tl.exp2(p * a - 1)
        return tl.where(x < 0, tail, 1 - tail)


@triton.jit
def _times_sigmoid(y: tl.tensor, x: tl.tensor) -> tl.tensor:
    return y / (1 + tl.exp(-x))


@triton.jit
def _term(
    base: tl.tensor, y: tl.tensor, block: Block, start: tl.tuple, end: tl.tuple, strides: tl.tuple, VIEW: tl.constexpr
) -> tl.tensor:
    view = views.matrix(base, strides, block.batch, VIEW)
    return views.load(view, start, end, y.shape[0], y.shape[1], VIEW).to(y.dtype)
