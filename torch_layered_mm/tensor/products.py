"""Every product with a `QuantizedTensor` becomes one call of the operator."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import torch_private
from ..call.call import Call
from ..errors import InvalidInputError
from ..op.front import mm
from ..op.library import GATHER_MM, MM
from ..op.sharding import transposed_weight
from ..op.shortcut import shortcut
from ..quant.dtypes import FLOATS, wide
from ..torch_private import DisableTorchFunctionSubclass, is_exporting, is_tracing
from .subclass import FUNCTIONS, OPERATORS, QuantizedTensor, handles
from .unwrapping import out_dtype_of, unwrap_in_stored_order

aten = torch.ops.aten
_USUAL = frozenset(("bias", "activation", "strategy"))


@handles(FUNCTIONS, torch.ops.layered.mm, MM)
def _product(*args: Any, **kwargs: Any) -> Tensor:
    if len(args) <= 3 and _USUAL.issuperset(kwargs) and (result := _usual_product(*args, **kwargs)) is not None:
        return result
    if is_exporting():  # it loses track of a wrapper's parts here, so the wrapper goes into its graph
        with DisableTorchFunctionSubclass():
            return MM(*args, **kwargs)
    return _unwrapped_product(*args, **kwargs)


def _usual_product(lhs: Any, rhs: Any, bias: Any = None, activation: Any = None, strategy: Any = None) -> Tensor | None:
    return shortcut(lhs, rhs, bias, activation, strategy, False)


@handles(OPERATORS, MM)
def _unwrapped_product(*args: Any, **kwargs: Any) -> Tensor:
    return _run_unwrapped(Call.of(*args, **kwargs))


@handles(FUNCTIONS, torch.ops.layered.gather_mm, GATHER_MM)
def _grouped_product(*args: Any, **kwargs: Any) -> Tensor:
    if is_exporting():
        with DisableTorchFunctionSubclass():
            return GATHER_MM(*args, **kwargs)
    return _unwrapped_grouped_product(*args, **kwargs)


@handles(OPERATORS, GATHER_MM)
def _unwrapped_grouped_product(*args: Any, **kwargs: Any) -> Tensor:
    return _run_unwrapped(Call.grouped(*args, **kwargs))


@handles(FUNCTIONS, torch_private.grouped_mm)
@handles(OPERATORS, torch_private.grouped_mm_operator)
def _grouped_mm(lhs: Tensor, rhs: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Tensor:
    """`F.grouped_mm`. An offset that falls ends an empty group, and the rows past the last are zeros."""
    if lhs.dim() == rhs.dim() == 3 and offs is None and len(lhs) == len(rhs):
        return _product(lhs, rhs, None if bias is None else bias.unsqueeze(-2), out_dtype=out_dtype)
    if (lhs.dim(), rhs.dim()) != (2, 3) or offs is None or offs.shape != rhs.shape[:1] or offs.is_floating_point():
        raise InvalidInputError(
            f"grouped_mm: the operands have shapes {tuple(lhs.shape)} and {tuple(rhs.shape)}; with a QuantizedTensor, "
            "expected (rows, K) and (groups, K, N) with integer offs of (groups,), or two batches and no offs"
        )
    rows = torch.arange(lhs.shape[0], dtype=offs.dtype, device=offs.device)
    return _grouped_product(
        lhs, rhs, torch.searchsorted(offs.cummax(0).values, rows, right=True), bias, out_dtype=out_dtype
    )


def _run_unwrapped(wrapped: Call) -> Tensor:
    call, unsorted = unwrap_in_stored_order(wrapped)
    result = call.run()
    for dim, order in unsorted:
        result = result.index_select(dim, order.argsort())
    return result


@handles(FUNCTIONS, F.linear)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result = shortcut(input, weight, bias, None, None, True)
    return linear(input, weight, bias) if result is None else result


@handles(OPERATORS, aten.linear.default)
def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    strategy: str | None = None,
) -> Tensor:
    """`activation(input @ weight.T + bias)`, for any kind of weight. A layer's usual call transposes no wrapper."""
    if isinstance(weight, QuantizedTensor) and not is_tracing() and _is_plain(weight) and weight.codes.dim() == 2:
        codes, scale, zero = weight.codes.t(), weight.scale.t(), None if weight.zero is None else weight.zero.t()
        options: dict[str, Any] = {"rhs_scheme": weight._along_k, "activation": activation, "strategy": strategy}
        if not isinstance(input, QuantizedTensor):
            if input.dtype in FLOATS:
                return MM(input, codes, bias, None, scale, None, zero, weight.global_scale, **options)
        elif _is_plain(input) and input.global_scale is None:
            options.update(lhs_scheme=input._along_k, out_dtype=out_dtype_of(input))
            return MM(input.codes, codes, bias, input.scale, scale, input.zero, zero, weight.global_scale, **options)
    if weight.dim() > 2:
        raise InvalidInputError(f"weight has {weight.dim()} dimensions; expected 1 or 2")
    return MM(input, transposed_weight(weight), bias, activation=activation, strategy=strategy)


def _is_plain(x: QuantizedTensor) -> bool:
    return x.k_dim == -1 and x.order is None and (x.global_scale is None or x.global_scale.dim() == 0)


@handles(FUNCTIONS, torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.linalg.matmul)
@handles(OPERATORS, aten.matmul.default)
def _matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    _refuse_out(out)
    return _product(input, other)


@handles(FUNCTIONS, Tensor.__rmatmul__)
def _reflected_matmul(rhs: Tensor, lhs: Tensor) -> Tensor:
    return _product(lhs, rhs)


def _register_fixed_rank(name: str, lhs_rank: int, rhs_rank: int, with_term: str | None) -> None:
    """`mm` and its kin are `matmul` without broadcasting; `addmm` and its kin add a term."""

    def checked(operands: tuple[Tensor, ...], named: dict[str, Any], out: Tensor | None) -> tuple[Tensor, Tensor]:
        _refuse_out(out)
        lhs, rhs = list(operands) + [named[key] for key in _OPERAND_NAMES if key in named]
        if (lhs.dim(), rhs.dim()) != (lhs_rank, rhs_rank) or lhs.shape[:-2] != rhs.shape[:-2]:
            raise InvalidInputError(
                f"{name}: the operands have shapes {tuple(lhs.shape)} and {tuple(rhs.shape)}; expected "
                f"{lhs_rank} and {rhs_rank} dimensions, and the same batch"
            )
        return lhs, rhs

    def product(*operands: Tensor, out: Any = None, out_dtype: Any = None, **named: Tensor) -> Tensor:
        lhs, rhs = checked(operands, named, out)
        return _product(lhs, rhs, out_dtype=out_dtype)

    def added(input: Tensor, *operands: Tensor, beta: Any = 1, alpha: Any = 1, out: Any = None, **named: Any) -> Tensor:
        lhs, rhs = checked(operands, named, out)
        bias = None if beta == 0 else input if beta == 1 else input.to(wide(input.dtype)) * beta
        return mm(lhs, rhs, bias, alpha=None if alpha == 1 else alpha, out_dtype=named.get("out_dtype"))

    for function, handler in ((name, product), (with_term, added)):
        if function is not None:
            handles(FUNCTIONS, getattr(torch, function), getattr(Tensor, function))(handler)
            handles(OPERATORS, getattr(aten, function).default)(handler)


_OPERAND_NAMES = ("input", "mat", "mat1", "batch1", "mat2", "batch2", "vec", "tensor")
_register_fixed_rank("mm", 2, 2, "addmm")
_register_fixed_rank("bmm", 3, 3, "baddbmm")
_register_fixed_rank("mv", 2, 1, "addmv")
_register_fixed_rank("dot", 1, 1, None)


def _refuse_out(out: Tensor | None) -> None:
    if out is not None:
        raise InvalidInputError("out is given; a product with a QuantizedTensor expects none, and returns a new tensor")
