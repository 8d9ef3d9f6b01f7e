"""What a `QuantizedTensor` does besides products: copies, moves, views, cuts and joins, all on the packed parts."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import InvalidInputError
from ..quant.dtypes import FLOAT8S, FLOATS
from ..quant.joining import concatenated
from ..quant.levels import in_one_level
from ..quant.parts import Parts, other_dim, refusal
from ..torch_private import DisableTorchFunctionSubclass, is_in_onnx_export, is_tracing, to_copy, unsafe_view
from .subclass import FUNCTIONS, OPERATORS, QuantizedTensor, handles, parts_of, wrap
from .writes import note_views

aten = torch.ops.aten


def _tracking(*pieces: Parts) -> contextlib.AbstractContextManager[Any]:
    """Handlers run below autograd, where a trainable scale would lose its history without a word."""
    trainable = any(part.requires_grad for parts in pieces for part in parts.tensors.values())
    return torch.overrides.enable_reentrant_dispatch() if trainable else contextlib.nullcontext()


def _view(*operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a function from parts to parts, or to a list of them, as a view."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        for operator in operators:
            handles(OPERATORS, operator)(functools.partial(_make_view, operator, function))
        return function

    return register


def _make_view(operator: Any, function: Callable[..., Any], x: QuantizedTensor, *args: Any, **kwargs: Any) -> Any:
    parts = parts_of(x) if x._view is None else parts_of(x)._replace(shared=x._view.shared)
    # Tracked by autograd, the parts' views share their version counters, which tell of a write.
    with _tracking(parts) if is_tracing() else torch.overrides.enable_reentrant_dispatch():
        result = function(parts, *args, **kwargs)
    pieces = result if isinstance(result, list) else [result]
    # A view shares its base's version counter, so it is an inference tensor only if the base is one.
    differs = x.is_inference() != torch.is_inference_mode_enabled()
    with torch.inference_mode(x.is_inference()) if differs else contextlib.nullcontext():
        views = [wrap(piece, x.dtype) for piece in pieces]
    if not is_tracing():
        note_views(x, views, pieces, lambda dense: operator(dense, *args, **kwargs))
    return views if isinstance(result, list) else views[0]


def _axis(parts: Parts, dim: int, extra: int = 0) -> int:
    rank = parts.rank + extra
    if not -rank <= dim < rank:
        raise IndexError(f"dim is {dim}; expected one from {-rank} to {rank - 1}")
    return dim % rank


_view(aten.detach.default)(lambda parts: parts.map(Tensor.detach))
_view(aten.alias.default)(lambda parts: parts)
_view(aten.t.default)(lambda parts: _transpose(parts, 0, -1))


@handles(OPERATORS, aten.dequantize.self)
def _dequantize(x: QuantizedTensor) -> Tensor:
    return parts_of(x).dense(x.dtype)


@handles(FUNCTIONS, aten.dequantize.self, torch.dequantize)
def _dequantize_frozen(x: QuantizedTensor) -> Tensor:
    """The wrapper may require grad, as `nn.Parameter` makes it by default, but codes have no gradient."""
    with DisableTorchFunctionSubclass():
        if is_tracing():
            return aten.dequantize.self(x.detach())
        return parts_of(x).dense(x.dtype)


def _register_transpose(function: Any, operator: Callable[[Tensor], Tensor], ranks: tuple[int, ...] = (2,)) -> None:
    """`x @ w.T` transposes on every call, and for a matrix or a stack of them this skips the dispatcher."""

    @handles(FUNCTIONS, function)
    def transpose(x: QuantizedTensor) -> Tensor:
        with DisableTorchFunctionSubclass():
            if x.dim() not in ranks or is_tracing():
                return operator(x)
            tensors = {name: part.mT if part.dim() > 1 else part for name, part in x._tensors().items()}
            result = QuantizedTensor(tensors, x._along_k, other_dim(x.k_dim), x.dtype, _transposed(x.shape))
            facts = x._facts()
            result._view = facts._replace(strides=_transposed(facts.strides))
            return result


def _transposed(sizes: Sequence[int]) -> tuple[int, ...]:
    return (*sizes[:-2], sizes[-1], sizes[-2])


_register_transpose(Tensor.t, lambda x: x.t())
_register_transpose(Tensor.T.__get__, lambda x: x.T)  # type: ignore[attr-defined]
_register_transpose(Tensor.mT.__get__, lambda x: x.mT, (2, 3))  # type: ignore[attr-defined]


@_view(aten.transpose.int)
def _transpose(parts: Parts, first: int, second: int) -> Parts:
    dims = list(range(parts.rank))
    first, second = _axis(parts, first), _axis(parts, second)
    dims[first], dims[second] = second, first
    return _permute(parts, dims)


@_view(aten.permute.default)
def _permute(parts: Parts, dims: Sequence[int]) -> Parts:
    dims = [_axis(parts, dim) for dim in dims]
    same = list(range(parts.rank))
    if sorted(dims) != same:
        raise InvalidInputError(f"dims is {dims}; expected a permutation of {parts.rank} dimensions")
    if sorted(dims[-2:]) != same[-2:]:
        raise refusal("its last two dimensions can't trade places with a batch dimension")
    if dims[:-2] != same[:-2]:
        blocks = parts.blocks
        moved = [*dims[:-2], *same[-2:]]
        parts = parts.map_axes(lambda _, part: part.permute(moved)).with_blocks([blocks[dim] for dim in moved])
    return parts if dims[-2:] == same[-2:] else parts.transposed()


@_view(aten.slice.Tensor)
def _slice(parts: Parts, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Parts:
    if step != 1:
        raise refusal(f"a slice has step {step}, and only 1 keeps words and groups whole")
    axis = _axis(parts, dim)
    start, end, _ = slice(start, end).indices(parts.shape[axis])
    return parts.narrowed(axis, start, max(start, end))


@_view(aten.split_with_sizes.default)
def _split_with_sizes(parts: Parts, sizes: Sequence[int], dim: int = 0) -> list[Parts]:
    axis = _axis(parts, dim)
    if sum(sizes) != parts.shape[axis] or min(sizes) < 0:
        raise InvalidInputError(f"split sizes are {sizes}; expected them to add up to {parts.shape[axis]}")
    return [parts.narrowed(axis, *cuts) for cuts in itertools.pairwise([0, *itertools.accumulate(sizes)])]


@_view(aten.split.Tensor)
def _split(parts: Parts, size: int, dim: int = 0) -> list[Parts]:
    length = parts.shape[_axis(parts, dim)]
    return [_slice(parts, dim, start, start + size) for start in range(0, length, size)] if length else [parts]


@_view(aten.select.int)
def _select(parts: Parts, dim: int, index: int) -> Parts:
    axis = _axis(parts, dim)
    size = parts.shape[axis]
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of bounds for dimension {axis} with size {size}")
    if axis == parts.k_axis or parts.per_unit(axis) > 1 or (axis >= parts.rank - 2 and parts.rank > 2):
        raise refusal(f"one position of dim {axis} is no quantized tensor")
    return parts.selected(axis, index % size)


@_view(aten.unbind.int)
def _unbind(parts: Parts, dim: int = 0) -> list[Parts]:
    return [_select(parts, dim, index) for index in range(parts.shape[_axis(parts, dim)])]


def _reshaping(operator: Any) -> None:
    """Registers an operator that may change the batch dimensions only."""

    @_view(operator)
    def reshape(parts: Parts, *args: Any, **kwargs: Any) -> Parts:
        shape = operator(torch.empty(parts.shape, device="meta"), *args, **kwargs).shape
        if shape == parts.shape:
            return parts
        if parts.rank == 1 and shape[-2:] == (1, *parts.shape):  # as Gemma 4 reshapes a row of its embedding
            parts = parts.map_axes(lambda _, part: part[None]).with_blocks(parts.blocks)
        if parts.rank < 2 or shape[-2:] != parts.shape[-2:]:
            raise refusal(f"going from shape {parts.shape} to {tuple(shape)} changes the last two dimensions")
        method = Tensor.expand if operator is aten.expand.default else Tensor.reshape
        return parts.rebatched(lambda part: method(part, (*shape[:-2], *part.shape[-2:])))


for _operator in (aten.view.default, unsafe_view, aten.expand.default, aten.unsqueeze.default):
    _reshaping(_operator)
for _operator in (aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims):
    _reshaping(_operator)


@handles(OPERATORS, aten.index_select.default)
def _index_select(x: QuantizedTensor, dim: int, index: Tensor) -> Tensor:
    if isinstance(index, QuantizedTensor):
        raise refusal("it can't be an index")
    parts = parts_of(x)
    axis, index = _axis(parts, dim), index.reshape(-1)
    if axis == parts.packed_axis:
        with _tracking(parts):
            parts = in_one_level(parts)
    if index.shape[0] % parts.per_unit(axis):
        raise refusal(f"{index.shape[0]} positions of dim {axis} are not whole words of {parts.per_unit(axis)} values")
    if axis == parts.k_axis and parts.order is not None:
        index = parts.order.argsort().index_select(0, index)
        parts = parts.with_tensors(order=None)
    with _tracking(parts):
        return wrap(parts.gathered(axis, index), x.dtype)


@handles(FUNCTIONS, torch.nn.functional.embedding)
def _embedding(input: Tensor, weight: Tensor, *args: Any, max_norm: float | None = None, **training: Any) -> Tensor:
    """Decodes only the rows that are looked up, so that an embedding can share a quantized output layer's weight."""
    if max_norm is not None:
        raise refusal("max_norm would rewrite its rows")
    if not torch.compiler.is_dynamo_compiling() and is_in_onnx_export() and _has_float8(weight):
        return torch.nn.functional.embedding(input, weight.dequantize())  # ONNX's Gather takes no such part
    return weight.index_select(0, input.reshape(-1)).dequantize().view(*input.shape, weight.shape[1])


def _has_float8(x: Any) -> bool:
    return x.codes.dtype in FLOAT8S or x.scale.dtype in FLOAT8S


@handles(OPERATORS, aten.cat.default)
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    pieces = [parts_of(x) for x in tensors if isinstance(x, QuantizedTensor)]
    if len(pieces) != len(tensors):
        raise refusal("it can't be joined with a dense tensor")
    with _tracking(*pieces):
        joined = concatenated(pieces, _axis(pieces[0], dim))
    return wrap(joined, functools.reduce(torch.promote_types, [x.dtype for x in tensors]))


@handles(OPERATORS, aten.stack.default)
def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return _cat([x.unsqueeze(dim) for x in tensors], dim)


def _copying(operator: Any, copy: Callable[..., Tensor]) -> None:
    """Registers an operator that makes new parts. A dtype is only the logical one, and the parts keep their strides."""

    @handles(OPERATORS, operator)
    def handler(x: QuantizedTensor, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
        if dtype not in (None, *FLOATS) or options.pop("layout", None) not in (None, torch.strided):
            raise refusal(f"it stands for strided floats of 16 bits or more, and can't become {dtype or 'sparse'}")
        options.pop("memory_format", None)
        parts = parts_of(x)
        with _tracking(parts):
            return wrap(parts.map(lambda part: copy(part, **options)), dtype or x.dtype)


_copying(aten.clone.default, torch.clone)
_copying(to_copy, to_copy)
_copying(aten.empty_like.default, torch.empty_like)


@handles(FUNCTIONS, Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__)
@handles(FUNCTIONS, Tensor.apply_, Tensor.map_, Tensor.map2_)
def _export_values(x: Tensor, *args: Any, **kwargs: Any) -> None:
    raise refusal("its values are not in memory")


@handles(FUNCTIONS, Tensor.share_memory_)
def _share_memory(x: QuantizedTensor) -> Tensor:
    parts_of(x).map(Tensor.share_memory_)
    return x


handles(FUNCTIONS, Tensor.storage)(lambda x: x.codes.storage())  # by which libraries tell tied weights
handles(FUNCTIONS, Tensor.is_shared)(lambda x: x.codes.is_shared())
handles(FUNCTIONS, Tensor.is_pinned)(lambda x: x.codes.is_pinned())
handles(FUNCTIONS, Tensor.pin_memory)(lambda x: wrap(parts_of(x).map(Tensor.pin_memory), x.dtype))
