"""The operator in PyTorch operations, on any device. An operand is unpacked or widened a slab at a time."""

import itertools
import math
import operator
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..call.activations import ACTIVATIONS
from ..call.call import Call, CheckedCall
from ..call.checks import check
from ..quant.operand import Operand
from ..quant.windows import SLAB, Window, broadcast, spans, windows

_LINE = 4096  # a slab's most values along the axis that is contiguous in memory


def is_linear(call: Call, checked: CheckedCall, in_own_dtype: bool) -> bool:
    """Whether a call is a plain `F.linear`: in float32, or `in_own_dtype` in its own."""
    lhs, (alpha, bias, activation, residual, _) = call.lhs.data, call.epilogue
    is_bare = alpha is None and residual is None and activation is None and call.lhs.is_dense and call.rhs.is_dense
    is_layer = call.rhs.data.dim() == 2 and (bias is None or bias.shape == (checked.n,)) and checked.k > 0
    dtypes = {x.dtype for x in call.given().values()} | {checked.out_dtype}
    has_dtype = dtypes == {lhs.dtype if in_own_dtype else torch.float32}
    rounds_once = bias is None or not in_own_dtype or (lhs.dim() > 1 and lhs.is_contiguous())
    return is_bare and is_layer and has_dtype and rounds_once and not checked.strategy.batch_invariant


def linear(lhs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """None where PyTorch's settings would round the operands."""
    is_rounded = _is_autocast(lhs) or (lhs.dtype == torch.float32 and _narrows_float32(lhs))
    return None if is_rounded else F.linear(lhs, weight, bias).contiguous()


def run(call: Call, checked: CheckedCall, in_own_dtype: bool = False) -> Tensor:
    """Computes a checked call. `in_own_dtype` is for each product of a grouped one."""
    if _is_autocast(lhs := call.lhs.data):
        with torch.autocast(lhs.device.type, enabled=False):
            return run(call, checked, in_own_dtype)
    if 0 in checked.out_shape:
        return lhs.new_empty(checked.out_shape, dtype=checked.out_dtype)
    if goes_to_the_cpu(call, checked):
        return run(call.with_arguments(**{name: x.cpu() for name, x in call.given().items()}), checked).to(lhs.device)
    if call.ids is not None:
        return _by_experts(call, call.ids, checked, in_own_dtype)
    return finish(_product(call, checked), call, checked)


def goes_to_the_cpu(call: Call, checked: CheckedCall) -> bool:
    """Other devices may have neither a product of integers nor float64, in which it would be exact."""
    return not checked.sum_dtype.is_floating_point and call.lhs.data.device.type not in ("cpu", "cuda", "meta")


def _is_autocast(x: Tensor) -> bool:
    device = "cpu" if x.is_cpu else x.device.type  # which is slow to ask
    return (x.is_cpu or torch.amp.is_autocast_available(device)) and torch.is_autocast_enabled(device)


def _by_experts(call: Call, ids: Tensor, checked: CheckedCall, in_own_dtype: bool) -> Tensor:
    (experts,), out = checked.batch, ids.new_zeros(checked.out_shape, dtype=checked.out_dtype)
    lhs, rhs = call.lhs.with_own_rows().map(lambda part: part[None].flatten(0, -2)), call.rows_by_k("rhs")
    in_order, order = ids.flatten().sort(stable=True)
    hit, counts = in_order.unique_consecutive(return_counts=True)
    for expert, rows in zip(hit.tolist(), order.split(counts.tolist()), strict=True):
        if not 0 <= expert < experts:
            continue
        alpha, bias = (None if x is None else x.expand(experts, checked.n)[expert] for x in call.epilogue[:2])
        own = Call(
            lhs.map(operator.itemgetter(rows // (checked.m // len(lhs.data)))),
            rhs.matrix(expert).map(Tensor.t),
            call.epilogue._replace(alpha=alpha, bias=bias),
            call.strategy,
        )
        plain = (
            linear(own.lhs.data, own.rhs.data.t(), bias) if is_linear(own, sizes := check(own), in_own_dtype) else None
        )
        out.view(checked.m, -1)[rows] = run(own, sizes) if plain is None else plain
    return out


def finish(sums: Tensor, call: Call, checked: CheckedCall) -> Tensor:
    """The output, from the product's sums, which it overwrites."""
    return _epilogue(sums.reshape(checked.product_shape), call, checked).to(checked.out_dtype).contiguous()


class _Slabs:
    """Gives windows of an operand's values in the dtype of the arithmetic, and keeps the last one."""

    def __init__(self, operand: Operand, rank: int, dtype: torch.dtype, always_copy: bool) -> None:
        self.operand, self.dtype = operand.at_rank(rank), dtype
        self.data, self.shape = self.operand.data, self.operand.shape
        self.copies = always_copy or not operand.is_dense or self.data.dtype != dtype
        self.batched = math.prod(self.shape[:-2]) > 1
        self._last: tuple[Window, Tensor] | None = None

    def read(self, window: Window) -> Tensor:
        window = broadcast(window, self.shape)
        if self._last is None or self._last[0] != window:
            self._last = None  # frees the old slab before the next one is made
            self._last = window, self._convert(window)
        return self._last[1]

    def _convert(self, window: Window) -> Tensor:
        if self.operand.is_dense:
            return self.data[window].to(self.dtype, copy=self.copies)
        return self.operand.dequantize(self.dtype, window)

    def k_step(self) -> int:
        """Slabs are long in the direction of memory, which is the free axis in a backward pass."""
        free, k = self.shape[-2:]
        along_free = self.data.stride(-2) < self.data.stride(-1)
        return min(k, SLAB // min(free, _LINE) if along_free else _LINE)

    def free_step(self, k_step: int) -> int:
        return min(self.shape[-2], SLAB // k_step) if self.copies else self.shape[-2]


def _product(call: Call, checked: CheckedCall) -> Tensor:
    """The sums, as (*batch, M, N)."""
    batch, m, n, k = checked.batch, checked.m, checked.n, checked.k
    if k == 0:
        return call.lhs.data.new_zeros((*batch, m, n), dtype=checked.sum_dtype)
    invariant = bool(checked.strategy.batch_invariant)
    dtype = _arithmetic_dtype(call, checked.sum_dtype)
    lhs = _Slabs(call.rows_by_k("lhs"), len(batch) + 2, dtype, always_copy=False)
    rhs = _Slabs(call.rows_by_k("rhs"), len(batch) + 2, dtype, always_copy=invariant)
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

    multiply = _multiply_each_row if invariant else _multiply
    total = call.lhs.data.new_empty((*batch, m, n), dtype=checked.sum_dtype)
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
    if sum_dtype == torch.int32 and call.lhs.data.itemsize <= 2:
        return torch.float64  # exact for a slab's sums, and unlike integers it goes to BLAS
    return torch.float64 if sum_dtype == torch.float32 and _narrows_float32(call.lhs.data) else sum_dtype


def _narrows_float32(x: Tensor) -> bool:
    """Whether oneDNN would round float32 operands to bfloat16 or TF32 on the CPU."""
    return x.is_cpu and torch.backends.mkldnn.matmul.fp32_precision not in ("none", "ieee")  # type: ignore[attr-defined]


def _multiply(lhs: Tensor, rhs: Tensor) -> Tensor:
    if math.prod(rhs.shape[:-2]) == 1:
        return F.linear(lhs, rhs.reshape(rhs.shape[-2:]))
    return lhs @ rhs.mT


def _multiply_each_row(lhs: Tensor, rhs: Tensor) -> Tensor:
    """BLAS orders a sum by the shapes and the alignment, so every row gets the same call, on a fresh copy."""
    matrix = rhs.reshape(rhs.shape[-2:])
    return _for_each_row(lambda row: torch.mv(matrix, row), lhs)


def _for_each_row(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    rows = [function(row.clone(memory_format=torch.contiguous_format)) for row in tensor.reshape(-1, tensor.shape[-1])]
    return torch.stack(rows).view(*tensor.shape[:-1], -1)


def _epilogue(total: Tensor, call: Call, checked: CheckedCall) -> Tensor:
    dtype = checked.epilogue_dtype
    total = total.to(dtype)
    if call.epilogue.alpha is not None:
        total.mul_(call.epilogue.alpha.to(dtype))
    if call.epilogue.bias is not None:
        total.add_(call.epilogue.bias.to(dtype))
    if call.epilogue.activation is not None:
        activate = ACTIVATIONS[call.epilogue.activation].apply
        if checked.strategy.batch_invariant:  # ATen's vector and scalar code round differently
            total = _for_each_row(activate, total.reshape(-1, checked.n)).view(checked.out_shape)
        else:
            total = activate(total)
    if call.epilogue.residual is not None:
        total.add_(call.epilogue.residual.to(dtype))
    return total
