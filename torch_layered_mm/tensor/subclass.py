"""`QuantizedTensor`: packed codes and their scales, with the shape and dtype of the values that they stand for."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..call.call import Places
from ..call.checks import logical_shape
from ..errors import InvalidInputError
from ..quant.dtypes import FLOAT8S, FLOATS, wide
from ..quant.part_table import FACTORS, PARTS
from ..quant.parts import Parts
from ..quant.scales import as_stored
from ..quant.scheme import Scheme
from ..quant.storage import check_storage
from ..torch_private import DisableTorchFunctionSubclass, is_tracing, make_wrapper_subclass, written_by
from ..version import __version__
from .aliases import UNPACKED, Family, ViewFacts, dense_view, is_stale, settle, stale_among

# A pickled state has the lowest version that holds it: 2 adds `float8`, and 3 these parts.
_OF_VERSION_3 = ("high_codes", "sub_scale")

_ABSENT = dict.fromkeys(PARTS)

Handler = TypeVar("Handler", bound=Callable[..., Any])

# A handler takes its function's arguments. Those in FUNCTIONS run above autograd; those in OPERATORS, below it.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
OPERATORS: dict[Any, Callable[..., Any]] = {}
ANY_OTHER = "any other"  # its handler takes the operator first


def handles(table: dict[Any, Callable[..., Any]], *functions: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        table.update(dict.fromkeys(functions, handler))
        return handler

    return register


class QuantizedTensor(Tensor):
    """A frozen tensor that stays packed. Make one with `quantize` or `from_parts`.

    Its attributes are the parts that `from_parts` takes, `scheme` and `k_dim`. Products with it call
    `torch.ops.layered.mm`. Other arithmetic gives a dense result from its values. It becomes dense itself, in place,
    when it is asked to train or is given other values.
    """

    __module__ = "torch_layered_mm"  # pickles and exported programs store this path

    codes: Tensor
    high_codes: Tensor | None
    sub_scale: Tensor | None
    scale: Tensor
    zero: Tensor | None
    global_scale: Tensor | None
    order: Tensor | None
    k_dim: int
    # The scheme when K is contracted, and when the free axis is. As strings, they are ready for the operator.
    _along_k: str
    _along_free: str
    _view: ViewFacts | None = None

    @staticmethod
    def __new__(cls: Any, *fields: Any, requires_grad: bool = False) -> Any:
        if len(fields) == 1:  # accelerate moves a parameter by calling its type as it would `nn.Parameter`
            return torch.nn.Parameter(fields[0], requires_grad)
        tensors, scheme, k_dim, dtype, shape = fields
        # The strides describe no memory, so they are always the contiguous ones.
        self: QuantizedTensor = make_wrapper_subclass(cls, shape, dtype=dtype, device=tensors["codes"].device)
        vars(self).update(_ABSENT, **tensors)
        self._along_k, self._along_free = _scheme_texts(scheme)
        self.k_dim = k_dim
        return self

    def __init__(self, *fields: Any, requires_grad: bool = False) -> None:
        pass

    @staticmethod
    def from_parts(
        codes: Tensor,
        scale: Tensor,
        scheme: Scheme | str,
        *,
        dim: int = -1,
        zero: Tensor | None = None,
        global_scale: Tensor | float | None = None,
        order: Tensor | None = None,
        high_codes: Tensor | None = None,
        sub_scale: Tensor | None = None,
        dtype: torch.dtype,
    ) -> "QuantizedTensor":
        """Wraps existing data without copying it.

        Args:
            codes, scale, zero: the parts, shaped as the operator's lhs if `dim` is -1, and as its rhs if it is -2.
            high_codes, sub_scale: likewise, for 3, 5 or 6 bits and for two levels of scales.
            scheme: how the codes are decoded.
            dim: the axis that the scheme calls K.
            global_scale: multiplies every value. It may vary along any axis but K.
            order: stored position j of K holds logical position `order[j]`.
            dtype: of the values that it stands for.
        """
        if isinstance(global_scale, int | float) and isinstance(codes, Tensor):
            global_scale = torch.full((), global_scale, dtype=torch.float32, device=codes.device)
        tensors = {"codes": codes, "scale": scale, "zero": zero, "global_scale": global_scale, "order": order}
        return from_tensors(tensors | {"high_codes": high_codes, "sub_scale": sub_scale}, scheme, dim, dtype)

    @property
    def scheme(self) -> Scheme:
        return Scheme.parse(self._along_k)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes that are really stored."""
        return sum(part.numel() * part.itemsize for part in self._tensors().values())

    def dequantize(self) -> Tensor:
        """The values as a new dense tensor of the logical shape and dtype."""
        return torch.ops.aten.dequantize.self(self)  # one node to a tracer

    def _tensors(self) -> dict[str, Tensor]:
        if self._view is not None and is_stale(self):
            raise InvalidInputError("a write through another view has made this QuantizedTensor dense; use that view")
        own = self.__dict__
        return {name: own[name] for name in PARTS if own[name] is not None}

    def _facts(self) -> ViewFacts:
        """What its views inherit."""
        if self._view is None:
            self._view = ViewFacts(Family(parts_of(self), self.dtype, self.is_inference()), self.stride())
        return self._view._replace(parameter=self) if "_is_param" in vars(self) else self._view

    def _unwrap_into(self, tensors: list[Any], places: Places, k_dim: int) -> str | None:
        """Puts its parts among an operator's tensors, and gives its scheme. None if it needs more than that."""
        parts, alpha, rank = places
        if self.k_dim != k_dim or self.order is not None or (rank and self.codes.dim() != rank):
            return None
        if self._view is not None and self._view.family.dense is not None:
            return None
        tensors[parts[0][1]] = None
        for name, position in parts:
            if tensors[position] is not None:
                return None
            tensors[position] = getattr(self, name)
        if (factor := self.global_scale) is not None:
            given = tensors[alpha]
            if (factor.dim() and rank != 3) or not (given is None or (type(given) is Tensor and given.dtype in FLOATS)):
                return None
            tensors[alpha] = with_alpha(factor.squeeze(k_dim) if factor.dim() else factor, given)
        return self._along_k

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        extras = "".join(f", {name}=..." for name in self._tensors() if name not in ("codes", "scale"))
        return (
            f"QuantizedTensor({self._along_k}, shape={tuple(self.shape)}, dim={self.k_dim}, dtype={self.dtype}, "
            f"device='{self.device}', nbytes={self.nbytes}{extras})"
        )

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, int, torch.dtype]]:
        with DisableTorchFunctionSubclass():  # a compiled call asks each weight three times
            return list(self._tensors()), (self._along_k, self.k_dim, self.dtype)

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Any], context: Any, shape: Any, strides: Any) -> "QuantizedTensor":
        scheme, k_dim, dtype = context
        shape = Parts(tensors, Scheme.parse(scheme), k_dim).shape if shape is None else shape
        return QuantizedTensor(dict(tensors), scheme, k_dim, dtype, tuple(shape))

    def _stable_hash_for_caching(self) -> str:
        """What the compiler's disk cache knows of this tensor. The version is there because unwrapping is traced."""
        names, context = self.__tensor_flatten__()
        tensors = [self, *(getattr(self, name) for name in names)]
        layouts = [(x.shape, x.stride(), x.storage_offset(), x.dtype, x.device, x.requires_grad) for x in tensors]
        return repr((__version__, names, context, layouts))

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("_along_k", "_along_free", "_view")}
        # `pickle` can't read float8 back, and `torch.save` refuses one storage under two dtypes.
        float8 = {name: state[name].dtype for name in PARTS if getattr(state[name], "dtype", None) in FLOAT8S}
        state |= {name: state[name].detach().view(torch.uint8).clone() for name in float8}
        version = 3 if any(state[name] is not None for name in _OF_VERSION_3) else 2 if float8 else 1
        return {**state, "scheme": self._along_k, "format_version": version, **({"float8": float8} if float8 else {})}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (version := state.pop("format_version", None)) not in (1, 2, 3):
            raise InvalidInputError(
                f"a stored QuantizedTensor has format version {version!r}; this release reads versions 1 to 3"
            )
        self._along_k, self._along_free = _scheme_texts(state.pop("scheme"))
        for name, dtype in state.pop("float8", {}).items():
            state[name] = state[name].view(dtype)
        vars(self).update(_ABSENT, **state)

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedTensor":
        if is_stale(self):
            settle([self])
            return copy.deepcopy(self, memo)
        state = copy.deepcopy({name: value for name, value in vars(self).items() if name != "_view"}, memo)
        result = wrap(parts_of(self), self.dtype)
        vars(result).update(state)
        memo[id(self)] = result
        return result  # type: ignore[return-value]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, is_eager = kwargs or {}, not torch.compiler.is_compiling()
        if is_eager and UNPACKED and any(True for _ in stale_among((args, [*kwargs.values()]))):
            settle((args, [*kwargs.values()]))
            is_dequantize = function is torch.ops.aten.dequantize.self  # which casts a plain tensor to float32
            return args[0].clone() if is_dequantize else function(*args, **kwargs)
        if function in FUNCTIONS:
            if is_tracing() and torch.is_grad_enabled():
                _refuse_trainable_parts([*args, *kwargs.values()])
            result = FUNCTIONS[function](*args, **kwargs)
        else:
            with DisableTorchFunctionSubclass():
                result = function(*args, **kwargs)
        if is_eager and UNPACKED:
            settle((args, [*kwargs.values()]))
        return result

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if UNPACKED and any(True for _ in stale_among((args, [*kwargs.values()]))):  # as inside a DTensor
            result = operator(*map(dense_view, args), **{name: dense_view(x) for name, x in kwargs.items()})
            return next((x for x in written_by(operator, args, kwargs) if isinstance(result, Tensor)), result)
        if operator in OPERATORS:
            return OPERATORS[operator](*args, **kwargs)
        result = operator.decompose(*args, **kwargs)  # composite operators arrive whole under inference_mode
        return OPERATORS[ANY_OTHER](operator, args, kwargs) if result is NotImplemented else result


torch.serialization.add_safe_globals([QuantizedTensor])


def parts_of(x: QuantizedTensor) -> Parts:
    return Parts(x._tensors(), x.scheme, x.k_dim)


def wrap(parts: Parts, dtype: torch.dtype) -> QuantizedTensor:
    return QuantizedTensor(parts.tensors, str(parts.scheme), parts.k_dim, dtype, parts.shape)


def with_alpha(factor: Tensor, alpha: Tensor | None) -> Tensor:
    """The alpha that applies a global scale too."""
    if alpha is None:
        return factor
    check_storage("alpha", alpha)
    dtype = wide(alpha.dtype, factor.dtype)
    return alpha.to(dtype) * factor.to(dtype)


def checked_dim(dim: int, rank: int) -> int:
    """`dim` as -1 or -2."""
    allowed = [-1, -2, rank - 1, rank - 2] if rank > 1 else [-1, 0]
    if not isinstance(dim, int) or dim not in allowed:
        raise InvalidInputError(f"dim is {dim}; expected one of the last two of {rank} dimensions")
    return dim if dim < 0 else dim - rank


def _refuse_trainable_parts(arguments: list[Any]) -> None:
    """A compiled graph differentiates wrappers, not their parts, so such a gradient would be lost without a word."""
    for x in arguments:
        for name in FACTORS if isinstance(x, QuantizedTensor) else ():
            if getattr(x, name) is not None and getattr(x, name).requires_grad:
                raise InvalidInputError(
                    f"the {name} of a QuantizedTensor requires grad under torch.compile; expected a frozen one. To "
                    "train it there, give the codes, the scale and the scheme to the operator as arguments of their own"
                )


@functools.lru_cache(maxsize=1024)
def _scheme_texts(text: str) -> tuple[str, str]:
    scheme = Scheme.parse(text)
    return str(scheme), str(scheme.transposed())


def from_tensors(given: Mapping[str, Any], scheme: Scheme | str, dim: int, dtype: torch.dtype) -> QuantizedTensor:
    """`from_parts`, with any parts by their names."""
    scheme = Scheme.parse(scheme)
    tensors: dict[str, Any] = {
        name: given.get(name) for name in PARTS if given.get(name) is not None or name == "codes"
    }
    for name, part in tensors.items():
        if not isinstance(part, Tensor) or isinstance(part, QuantizedTensor) or part.layout != torch.strided:
            raise InvalidInputError(f"{name} is a {type(part).__name__}; expected a plain, strided tensor")
        if part.device != (device := tensors["codes"].device):
            raise InvalidInputError(f"{name} is on device {part.device}; expected {device}, as the codes")
    parts = Parts(tensors, scheme, checked_dim(dim, max(tensors["codes"].dim(), 1)))
    logical_shape(parts.operand, parts.k_dim, None)
    if dtype not in FLOATS:
        raise InvalidInputError(f"dtype is {dtype}; expected one of {', '.join(map(str, FLOATS))}")

    # torch.export can't save float4, nor every dtype of scales.
    codes = parts.codes.view(torch.uint8) if parts.codes.dtype == torch.float4_e2m1fn_x2 else parts.codes
    parts = parts.with_tensors(codes=codes, scale=as_stored(parts.scale))
    if parts.order is not None:
        _check_order(parts.order, parts.shape[parts.k_dim])
    if parts.global_scale is not None:
        parts = parts.with_tensors(global_scale=_checked_global_scale(parts.global_scale, parts))
    return wrap(parts, dtype)


def _checked_global_scale(factor: Tensor, parts: Parts) -> Tensor:
    if factor.dtype not in PARTS["global_scale"].dtypes:
        raise InvalidInputError(f"global_scale has dtype {factor.dtype}; expected a float of 16 bits or more")
    if factor.numel() == 1:
        return factor.reshape(()) if factor.dim() else factor
    expected = tuple(1 if axis == parts.k_axis else size for axis, size in enumerate(parts.shape))
    if factor.dim() != parts.rank or any(x not in (1, full) for x, full in zip(factor.shape, expected, strict=True)):
        raise InvalidInputError(
            f"global_scale has shape {tuple(factor.shape)}; expected one element, or {expected} where any dimension "
            "may be 1"
        )
    return factor


def _check_order(order: Tensor, k: int) -> None:
    if order.dtype not in PARTS["order"].dtypes or order.shape != (k,):
        raise InvalidInputError(
            f"order has dtype {order.dtype} and shape {tuple(order.shape)}; expected int32 or int64 and ({k},)"
        )
    has_values = type(order) is Tensor and not order.is_meta
    if has_values and not torch.equal(order.sort().values, torch.arange(k, dtype=order.dtype, device=order.device)):
        raise InvalidInputError(f"order repeats a position or has one out of range; expected a permutation of {k}")
