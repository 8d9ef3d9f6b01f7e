"""Every product with a `QuantizedTensor` becomes one call of the operator."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import torch_private
from ..call.call import KEYWORDS, PRODUCTS, TENSORS, Call, Places, call_of
from ..errors import InvalidInputError
from ..op.front import mm
from ..op.library import MM
from ..op.sharding import transposed_weight
from ..op.shortcut import layer_shortcut, shortcut
from ..quant.dtypes import FLOATS, wide
from ..torch_private import DisableTorchFunctionSubclass, is_exporting, is_tracing
from .subclass import FUNCTIONS, OPERATORS, QuantizedTensor, handles
from .unwrapping import out_dtype_of, unwrap

aten = torch.ops.aten
_LHS, _RHS = Places.of("lhs", TENSORS, None), Places.of("rhs", TENSORS, 2)


def _register_product(work: str) -> Callable[..., Tensor]:
    packet, names = getattr(torch.ops.layered, work), PRODUCTS[work]

    @handles(OPERATORS, packet.default)
    def unwrapped(*args: Any, **kwargs: Any) -> Tensor:
        return _run_unwrapped(call_of(work, *args, **kwargs))

    @handles(FUNCTIONS, packet, packet.default)
    def product(*args: Any, **kwargs: Any) -> Tensor:
        if not torch.compiler.is_compiling() and len(args) <= len(names):
            rest = dict(kwargs)
            tensors = [*args, *[rest.pop(name, None) for name in names[len(args) :]]]
            options = tuple([rest.pop(name, None) for name in KEYWORDS])
            if not rest and (result := shortcut(work, tensors, options)) is not None:
                return result
        if is_exporting():  # it loses track of a wrapper's parts here, so the wrapper goes into its graph
            with DisableTorchFunctionSubclass():
                return packet.default(*args, **kwargs)
        return unwrapped(*args, **kwargs)

    return product


_product, _grouped_product = map(_register_product, PRODUCTS)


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
    call, unsorted = unwrap(wrapped)
    result = call.run()
    for dim, order in unsorted:
        result = result.index_select(dim, order.argsort())
    return result


@handles(FUNCTIONS, F.linear)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result = layer_shortcut(input, weight, bias)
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
    if isinstance(weight, QuantizedTensor) and not is_tracing():
        tensors: list[Any] = [input, weight, bias, *[None] * (len(TENSORS) - 3)]
        options: dict[str, Any] = {"rhs_scheme": weight._unwrap_into(tensors, _RHS, -1)}
        if isinstance(input, QuantizedTensor):
            options |= {"lhs_scheme": input._unwrap_into(tensors, _LHS, -1), "out_dtype": out_dtype_of(input)}
        if all(options.values()) and ("lhs_scheme" in options or input.dtype in FLOATS):
            for _, position in _RHS.parts:
                tensors[position] = None if tensors[position] is None else tensors[position].t()
            return MM(*tensors, **options, activation=activation, strategy=strategy)
    if weight.dim() > 2:
        raise InvalidInputError(f"weight has {weight.dim()} dimensions; expected 1 or 2")
    return MM(input, transposed_weight(weight), bias, activation=activation, strategy=strategy)


@handles(FUNCTIONS, torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.linalg.matmul)
@handles(OPERATORS, aten.matmul.default)
def _matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    return _into(out, _product(input, other))


@handles(FUNCTIONS, Tensor.__rmatmul__)
def _reflected_matmul(rhs: Tensor, lhs: Tensor) -> Tensor:
    return _product(lhs, rhs)


def _register_fixed_rank(name: str, lhs_rank: int, rhs_rank: int, with_term: str | None) -> None:
    """`mm` and its kin are `matmul` without broadcasting; `addmm` and its kin add a term."""

    def checked(operands: tuple[Tensor, ...], named: dict[str, Any]) -> tuple[Tensor, Tensor]:
        lhs, rhs = list(operands) + [named[key] for key in _OPERAND_NAMES if key in named]
        if (lhs.dim(), rhs.dim()) != (lhs_rank, rhs_rank) or lhs.shape[:-2] != rhs.shape[:-2]:
            raise InvalidInputError(
                f"{name}: the operands have shapes {tuple(lhs.shape)} and {tuple(rhs.shape)}; expected "
                f"{lhs_rank} and {rhs_rank} dimensions, and the same batch"
            )
        return lhs, rhs

    def product(*operands: Tensor, out: Any = None, out_dtype: Any = None, **named: Tensor) -> Tensor:
        lhs, rhs = checked(operands, named)
        return _into(out, _product(lhs, rhs, out_dtype=out_dtype))

    def added(input: Tensor, *operands: Tensor, beta: Any = 1, alpha: Any = 1, out: Any = None, **named: Any) -> Tensor:
        lhs, rhs = checked(operands, named)
        bias = None if beta == 0 else input if beta == 1 else input.to(wide(input.dtype)) * beta
        return _into(out, mm(lhs, rhs, bias, alpha=None if alpha == 1 else alpha, out_dtype=named.get("out_dtype")))

    for function, handler in ((name, product), (with_term, added)):
        if function is not None:
            handles(FUNCTIONS, getattr(torch, function), getattr(Tensor, function))(handler)
            handles(OPERATORS, getattr(aten, function).default)(handler)
    if with_term is not None:
        handles(FUNCTIONS, getattr(Tensor, f"{with_term}_"))(
            lambda x, *args, **named: x.copy_(added(x, *args, **named))
        )


_OPERAND_NAMES = ("input", "mat", "mat1", "batch1", "mat2", "batch2", "vec", "tensor")
_register_fixed_rank("mm", 2, 2, "addmm")
_register_fixed_rank("bmm", 3, 3, "baddbmm")
_register_fixed_rank("mv", 2, 1, "addmv")
_register_fixed_rank("dot", 1, 1, None)


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    if out is None:
        return result
    if (out.dtype, out.device) != (result.dtype, result.device):
        raise InvalidInputError(f"out is {out.dtype} on {out.device}; expected {result.dtype} on {result.device}")
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
