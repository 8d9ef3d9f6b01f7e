"""The operator in PyTorch operations. An operand that must be unpacked or widened is converted a slab at a time."""

import functools
import itertools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ...call.call import Call, CheckedCall, Operand
from ...quant.decode import dequantize, values_shape
from ...quant.windows import SLAB, Window, broadcast, spans, windows

_LINE = 4096  # a slab's most values along the axis that is contiguous in memory

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "swiglu": lambda y: F.silu(y[..., 0::2]) * y[..., 1::2],
}


def prepare(call: Call, signature: CheckedCall, in_own_dtype: bool) -> Callable[[Call, CheckedCall], Tensor]:
    """`run`, or a shorter way for calls that are a plain `F.linear`: in float32, or `in_own_dtype` in theirs."""
    is_bare = not any(term is not None for term in (call.alpha, call.residual, call.activation))
    dtypes = {x.dtype for x in call.tensors if x is not None} | {signature.out_dtype}
    is_layer = call.rhs.dim() == 2 and (call.bias is None or call.bias.shape == (signature.n,)) and signature.k > 0
    is_dense = call.lhs_scheme is None and call.rhs_scheme is None
    has_dtype = dtypes == {call.lhs.dtype if in_own_dtype else torch.float32}
    is_fused = (
        call.bias is None or not in_own_dtype or (call.lhs.dim() > 1 and call.lhs.is_contiguous())
    )  # one rounding
    is_plain = is_bare and is_fused and is_layer and is_dense and has_dtype and not signature.strategy.batch_invariant
    return _linear if is_plain else run


def _linear(call: Call, signature: CheckedCall) -> Tensor:
    if torch.is_autocast_enabled("cpu") or (signature.out_dtype == torch.float32 and _narrows_float32()):
        return run(call, signature)
    return F.linear(call.lhs, call.rhs.t(), call.bias).contiguous()


def run(call: Call, signature: CheckedCall) -> Tensor:
    """Computes a checked call."""
    if torch.is_autocast_enabled("cpu"):
        with torch.autocast("cpu", enabled=False):
            return run(call, signature)
    if 0 in signature.out_shape:
        return call.lhs.new_empty(signature.out_shape, dtype=signature.out_dtype)
    return finish(_product(call, signature), call, signature)


def finish(sums: Tensor, call: Call, signature: CheckedCall) -> Tensor:
    """The output, from the product's sums, which it overwrites."""
    return _epilogue(sums.reshape(signature.product_shape), call, signature).to(signature.out_dtype).contiguous()


class _Reader:
    """Gives windows of an operand's values in the dtype of the arithmetic, and keeps the last one."""

    def __init__(self, operand: Operand, rank: int, dtype: torch.dtype, always_copy: bool) -> None:
        lead = (None,) * (rank - operand.data.dim())
        self.data = operand.data[lead]
        self.scale, self.zero = (None if part is None else part[lead] for part in (operand.scale, operand.zero))
        self.scheme, self.dtype = operand.scheme, dtype
        self.shape = self.data.shape if self.scheme is None else values_shape(self.data, self.scheme)
        self.copies = always_copy or self.scheme is not None or self.data.dtype != dtype
        self.batched = math.prod(self.shape[:-2]) > 1
        self._last: tuple[Window, Tensor] | None = None

    def read(self, window: Window) -> Tensor:
        window = broadcast(window, self.shape)
        if self._last is None or self._last[0] != window:
            self._last = None  # frees the old slab before the next one is made
            self._last = window, self._convert(window)
        return self._last[1]

    def _convert(self, window: Window) -> Tensor:
        if self.scheme is None or self.scale is None:
            return self.data[window].to(self.dtype, copy=self.copies)
        return dequantize(self.data, self.scale, self.zero, self.scheme, self.dtype, window)

    def k_step(self) -> int:
        """Slabs are long in the direction of memory, which is the free axis in a backward pass."""
        free, k = self.shape[-2:]
        along_free = self.data.stride(-2) < self.data.stride(-1)
        return min(k, SLAB // min(free, _LINE) if along_free else _LINE)

    def free_step(self, k_step: int) -> int:
        return min(self.shape[-2], SLAB // k_step) if self.copies else self.shape[-2]


def _product(call: Call, signature: CheckedCall) -> Tensor:
    """The sums, as (*batch, M, N)."""
    batch, m, n, k = signature.batch, signature.m, signature.n, signature.k
    if k == 0:
        return call.lhs.new_zeros((*batch, m, n), dtype=signature.sum_dtype)
    invariant = bool(signature.strategy.batch_invariant)
    dtype = _arithmetic_dtype(call, signature.sum_dtype)
    lhs = _Reader(call.rows_by_k("lhs"), len(batch) + 2, dtype, always_copy=False)
    rhs = _Reader(call.rows_by_k("rhs"), len(batch) + 2, dtype, always_copy=invariant)
    if not lhs.copies and not rhs.copies:
        return _multiply(lhs.data, rhs.data)

    weight = rhs if invariant else max((rhs, lhs), key=lambda side: (side.copies, math.prod(side.shape)))
    k_step = weight.k_step()
    m_step, n_step = lhs.free_step(k_step), rhs.free_step(k_step)
    matrix = k_step * max(m_step * lhs.copies, n_step * rhs.copies)
    if rhs.batched:
        matrices = 1 if invariant else SLAB // matrix
    else:  # the lhs's batches are only more rows
        matrices = SLAB // (k_step * m_step) if lhs.copies else math.prod(batch)

    multiply = _multiply_by_rows if invariant else _multiply
    total = call.lhs.new_empty((*batch, m, n), dtype=signature.sum_dtype)
    parts = spans(n, n_step), spans(k, k_step), windows(batch, matrices), spans(m, m_step)
    for columns, ks, batches, rows in itertools.product(*parts):
        partial = multiply(lhs.read((*batches, rows, ks)), rhs.read((*batches, columns, ks)))
        if not total.is_floating_point():
            partial = partial.to(torch.int64)  # from an integer the next cast wraps, from a float it is undefined
        target = total[(*batches, rows, columns)]
        if ks.start == 0:
            target.copy_(partial)
        else:
            target.add_(partial.to(total.dtype))
    return total


def _arithmetic_dtype(call: Call, sum_dtype: torch.dtype) -> torch.dtype:
    if sum_dtype == torch.int32 and call.lhs.itemsize <= 2:
        return torch.float64  # exact for a slab's sums, and unlike integers it goes to BLAS
    return torch.float64 if sum_dtype == torch.float32 and _narrows_float32() else sum_dtype


def _narrows_float32() -> bool:
    """Whether oneDNN would round float32 operands to bfloat16 or TF32."""
    return torch.backends.mkldnn.matmul.fp32_precision not in ("none", "ieee")  # type: ignore[attr-defined]


def _multiply(lhs: Tensor, rhs: Tensor) -> Tensor:
    if math.prod(rhs.shape[:-2]) == 1:
        return F.linear(lhs, rhs.reshape(rhs.shape[-2:]))
    return lhs @ rhs.mT


def _multiply_by_rows(lhs: Tensor, rhs: Tensor) -> Tensor:
    """BLAS orders a sum by the shapes and the alignment, so every row gets the same call, on a fresh copy."""
    matrix = rhs.reshape(rhs.shape[-2:])
    return _by_rows(lambda row: torch.mv(matrix, row), lhs)


def _by_rows(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    rows = [function(row.clone(memory_format=torch.contiguous_format)) for row in tensor.reshape(-1, tensor.shape[-1])]
    return torch.stack(rows).view(*tensor.shape[:-1], -1)


def _epilogue(total: Tensor, call: Call, signature: CheckedCall) -> Tensor:
    dtype = signature.epilogue_dtype
    total = total.to(dtype)
    if call.alpha is not None:
        total.mul_(call.alpha.to(dtype))
    if call.bias is not None:
        total.add_(call.bias.to(dtype))
    if call.activation is not None:
        activate = _ACTIVATIONS[call.activation]
        if signature.strategy.batch_invariant:  # ATen's vector and scalar code round differently
            total = _by_rows(activate, total.reshape(-1, signature.n)).view(signature.out_shape)
        else:
            total = activate(total)
    if call.residual is not None:
        total.add_(call.residual.to(dtype))
    return total
