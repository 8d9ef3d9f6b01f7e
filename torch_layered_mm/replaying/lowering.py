"""The kernels for a step of ATen's, where there are any. A function takes the result, and then the arguments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .attending import draft_attention
from .kernels import pointwise, reductions
from .kernels.nest import FLOATS
from .launches import Launch, float_bits, over_rows
from .products import product
from .steps import Place, Step

aten = torch.ops.aten
Launches = Sequence[Launch | None]

MAX_RANKED = 2**12  # a row's length times k
_DTYPES = {*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool}
_COSTLY = {*pointwise.POLYNOMIALS, "cos", "sin"}
_OF_MEMORY = ("dtype", "memory_format", "layout", "device", "pin_memory", "non_blocking")  # the result shows these
_LOWERINGS: dict[str, Callable[..., Launches]] = {}


def lower(step: Step) -> list[Launch]:
    """Nothing if PyTorch must run it."""
    places, out = [*step.places, *filter(None, step.results)], [*filter(None, step.results), *step.writes]
    if step.expected is not None or not out or not all(x.size for x in places):
        return []
    name = step.operator.overloadpacket.__name__
    if step.operator.namespace == "layered" or name in ("mm", "addmm", "bmm"):
        return product(name, step)
    name = name.removesuffix("_")
    if name not in _LOWERINGS or "out" in step.kwargs or not _DTYPES.issuperset(x.dtype for x in places):
        return []
    if len(out) != 1 + (name == "topk"):
        return []
    options = {key: value for key, value in step.kwargs.items() if key not in _OF_MEMORY}
    launches = _LOWERINGS[name](*out, *step.args, **options)
    return [*filter(None, launches)] if all(launches) else []


def _lowers(*names: str) -> Callable[[Callable[..., Launches]], Callable[..., Launches]]:
    def register(function: Callable[..., Launches]) -> Callable[..., Launches]:
        _LOWERINGS.update(dict.fromkeys(names, function))
        return function

    return register


def _map(function: str, out: Place, *arguments: Any) -> Launches:
    tensors = [x.expanded(out.shape) for x in arguments if type(x) is Place]
    numbers = [x for x in arguments if type(x) is not Place]
    if not all(type(x) is float or (type(x) in (int, bool) and abs(x) < 2**31) for x in numbers):
        return []
    dtypes = {x.dtype for x in tensors}
    has_floats = not dtypes.isdisjoint(FLOATS) or float in map(type, numbers)
    if function in pointwise.COMPARISONS:  # PyTorch first rounds or wraps both sides to one dtype
        is_native, in_floats = (
            out.dtype == torch.bool and dtypes <= {torch.float32, torch.int64, torch.bool},
            has_floats,
        )
    else:
        in_floats = out.dtype in FLOATS
        is_native = in_floats or not has_floats
        is_native &= function in pointwise.ON_ANY or function in (
            pointwise.ON_FLOATS if in_floats else pointwise.ON_INTEGERS
        )
        if function != "copy" and out.dtype != torch.float32:  # it would round a wider operand first
            is_native &= dtypes <= {out.dtype, torch.bool} or out.dtype == torch.int64
    if not is_native:
        return []
    kernel = pointwise.pointwise, function, in_floats, tuple(type(x) is not Place for x in arguments)
    extras = [float_bits(x) if in_floats else int(x) for x in numbers]
    return [over_rows(kernel, [out, *tensors], extras, 8 if function in _COSTLY else 1, keeps=0)]


def _plainly(function: str, out: Place, *arguments: Any, **options: Any) -> Launches:
    """With an `alpha` or a `rounding_mode`, it is another function."""
    is_plain = all(value == {"alpha": 1}.get(name) for name, value in options.items())
    return _map(function, out, *arguments) if is_plain and len(arguments) <= 2 + (function == "where") else []


_SAME = {*pointwise.ON_ANY, *pointwise.ON_FLOATS, *pointwise.ON_INTEGERS, *pointwise.COMPARISONS}
_LOWERINGS |= {name: functools.partial(_plainly, name) for name in _SAME - {"square", "cube", "gelu_tanh"}}
_lowers("clone", "_to_copy")(lambda out, x: _map("copy", out, x))
_lowers("copy", "fill")(lambda out, _, x, *rest: _map("copy", out, x))
_lowers("zero", "zeros_like", "new_zeros", "empty_like", "new_empty")(lambda out, *rest: _map("copy", out, 0))
_lowers("ones_like", "new_ones")(lambda out, *rest: _map("copy", out, 1))
_lowers("rsub")(lambda out, x, y, *rest, **options: _plainly("sub", out, y, x, *rest, **options))
_lowers("reciprocal")(lambda out, x: _map("div", out, 1, x))
_lowers("masked_fill")(lambda out, x, mask, value: _map("where", out, mask, value, x))
_lowers("bitwise_not")(lambda out, x: _map("eq", out, x, 0) if x.dtype == torch.bool else [])
_lowers("gelu")(lambda out, x, approximate="none": _map("gelu" if approximate == "none" else "gelu_tanh", out, x))


@_lowers("pow")
def _power(out: Place, x: Any, exponent: Any) -> Launches:
    function = {2: "square", 3: "cube", 0.5: "sqrt", -0.5: "rsqrt"}.get(exponent)
    return _map(function, out, x) if function and type(x) is Place and x.dtype == out.dtype else []


@_lowers("cat")
def _cat(out: Place, pieces: Sequence[Place], dim: int = 0) -> Launches:
    launches: list[Launch | None] = []
    start = 0
    for piece in pieces:
        launches += _map("copy", out.resized(dim, piece.shape[dim], start), piece) or [None]
        start += piece.shape[dim]
    return launches


@_lowers("stack")
def _stack(out: Place, pieces: Sequence[Place], dim: int = 0) -> Launches:
    at = dim % len(out.shape)
    wider = [
        x._replace(shape=(*x.shape[:at], 1, *x.shape[at:]), strides=(*x.strides[:at], 0, *x.strides[at:]))
        for x in pieces
    ]
    return _cat(out, wider, at)


def _by_index(whole: Place, part: Place, dim: int, index: Place, side: int) -> Launches:
    """`part` has the dimensions of the index in place of the whole's `dim`. With `side` 1, it is the result."""
    if not whole.shape or index.dtype not in (torch.int64, torch.int32):
        return []
    dim %= len(whole.shape)
    before, after = whole.strides[:dim], whole.strides[dim + 1 :]
    first = whole._replace(shape=part.shape, strides=(*before, *[0] * len(index.shape), *after))
    indices = index._replace(shape=part.shape, strides=(*[0] * dim, *index.strides, *[0] * len(after)))
    if len(first.strides) != len(part.shape):
        return []
    places = [*((part, first) if side else (first, part)), indices]
    if not after or not all(x.strides[-1] for x in places[:2]):  # each element is a row of its own
        places = [x._replace(shape=(*x.shape, 1), strides=(*x.strides, int(x is not indices))) for x in places]
    extras = whole.shape[dim], whole.strides[dim] * whole.dtype.itemsize
    return _may_give_up(over_rows((pointwise.indexed, side), places, extras))


_lowers("index_select")(lambda out, x, dim, index: _by_index(x, out, dim, index, 1))
_lowers("embedding")(lambda out, x, index, *rest: _by_index(x, out, 0, index, 1))


@_lowers("index_copy")
def _index_copy(out: Place, x: Place, dim: int, index: Place, source: Place) -> Launches:
    return _by_index(x, source, dim, index, 0) if out == x and index.size == 1 else []  # more could repeat a position


def _may_give_up(launch: Launch | None) -> Launches:
    return [launch and launch._replace(may_give_up=True)]


def _moved_last(x: Place, dim: int) -> Place:
    order = sorted(range(len(x.shape)), key=lambda at: at == dim % len(x.shape))
    return x._replace(shape=tuple(x.shape[at] for at in order), strides=tuple(x.strides[at] for at in order))


def _are_floats(*places: Place) -> bool:
    return all(x.dtype in FLOATS and x.shape for x in places)


def _total(is_mean: bool, out: Place, x: Place, dims: Any = None, keepdim: bool = False) -> Launches:
    if not _are_floats(x) or out.dtype not in (x.dtype, torch.float32) or len(dims or ()) != 1:
        return []
    x, strides = _moved_last(x, dims[0]), _moved_last(out, dims[0]).strides[:-1] if keepdim else out.strides
    if x.shape[-1] > 2**14:  # PyTorch's sums in a tree are more accurate there
        return []
    return [over_rows((reductions.total, is_mean), [out._replace(shape=x.shape, strides=(*strides, 1)), x])]


_lowers("sum")(functools.partial(_total, False))
_lowers("mean")(functools.partial(_total, True))


@_lowers("native_layer_norm")
def _layer_norm(out: Place, x: Place, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Launches:
    if len(shape) != 1 or not _are_floats(x):
        return []
    terms = [term.expanded(x.shape) for term in (weight, bias) if term]
    return [over_rows((reductions.layer_norm, bool(weight), bool(bias)), [out, x, *terms], [float_bits(eps)], 3)]


@_lowers("_softmax")
def _softmax(out: Place, x: Place, dim: int, to_float: bool) -> Launches:
    is_native = _are_floats(x) and x.shape[dim] <= 2**14
    return (
        [over_rows((reductions.softmax,), [_moved_last(out, dim), _moved_last(x, dim)], cost=16)] if is_native else []
    )


@_lowers("topk")
def _top_k(
    values: Place, indices: Place, x: Place, k: int, dim: int = -1, largest: bool = True, is_sorted: bool = True
) -> Launches:
    if not (largest and is_sorted and _are_floats(x)) or x.shape[dim] * k > MAX_RANKED:
        return []
    x = _moved_last(x, dim)
    results = [_moved_last(place, dim)._replace(shape=x.shape) for place in (values, indices)]
    return _may_give_up(over_rows((reductions.top_k,), [*results, x], [k], 4 * k))


@_lowers("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    out: Place,
    q: Place,
    k: Place,
    v: Place,
    dropout: float = 0,
    is_causal: bool = False,
    attn_mask: Any = None,
    scale: Any = None,
) -> Launches:
    draft = None if dropout else draft_attention(out, q, k, v, attn_mask, bool(is_causal), scale)
    return _may_give_up(draft and draft.launch())
