"""Writing into a `QuantizedTensor`: a write changes the values that it would in a dense tensor, or is refused."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .. import torch_private
from ..errors import InvalidInputError
from ..quant.dtypes import FLOATS
from ..quant.part_table import PARTS
from ..quant.parts import Parts, refusal, same_values, shares_memory
from ..torch_private import DisableTorchFunctionSubclass, is_tracing
from .arithmetic import rounded_like
from .subclass import FUNCTIONS, OPERATORS, QuantizedTensor, ViewFacts, handles, parts_of

aten = torch.ops.aten

# For each living view whose parts had to be copied, the storage of the codes that it was made from.
_snapshot_bases = WeakIdKeyDictionary()


def note_views(
    base: QuantizedTensor, views: Sequence[QuantizedTensor], pieces: Sequence[Parts], make: Callable[[Tensor], Any]
) -> None:
    """`make` gives the same views of a dense tensor."""
    try:
        dense = make(_dense_twin(base))
    except RuntimeError:  # its strides allow no such view, so `reshape` would copy
        for view in views:
            vars(view).update(parts_of(view).map(torch.clone).tensors)
        return
    for view, parts, twin in zip(views, pieces, [dense] if isinstance(dense, Tensor) else dense, strict=True):
        view._view = ViewFacts(twin.stride(), parts.shared, parts.is_snapshot)
        if parts.is_snapshot and not shares_memory(view.codes, base.codes):
            inherited = _snapshot_bases.get(base.codes.untyped_storage())
            _snapshot_bases[view.codes.untyped_storage()] = inherited or weakref.ref(base.codes.untyped_storage())


def _dense_twin(x: QuantizedTensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride() if x._view is None else x._view.strides, device="meta")


@handles(FUNCTIONS, Tensor.contiguous)
def _contiguous(x: QuantizedTensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
    """A copy wherever a dense tensor would give one."""
    with DisableTorchFunctionSubclass():
        return x if is_tracing() or x._view is None or _dense_twin(x).is_contiguous() else x.clone()


@handles(OPERATORS, aten.copy_.default)
def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(target, QuantizedTensor):
        return target.copy_(source.dequantize(), non_blocking)
    if not isinstance(source, QuantizedTensor):
        source = rounded_like(target, source.to(target.dtype).expand(target.shape))
    pairs = [(getattr(target, name), getattr(source, name)) for name in PARTS]
    same_scheme = (target._along_free, target.k_dim) == (source._along_free, source.k_dim)  # presets are spelled out
    if not same_scheme or not all(_holds(into, part) for into, part in pairs):
        raise InvalidInputError(f"copy_: the source is {_layout(source)}; expected {_layout(target)}, as the target")
    changes = [(into, part) for name, (into, part) in zip(PARTS, pairs, strict=True) if _changes(target, name, part)]
    # Every source is read before any target is written, in case they overlap.
    for into, part in [(into, part.clone() if shares_memory(into, part) else part) for into, part in changes]:
        into.copy_(part, non_blocking)
        torch.autograd.graph.increment_version(into)  # below autograd, nothing else does
    return target


def _changes(target: QuantizedTensor, name: str, source: Tensor | None) -> bool:
    """Whether a part has to be written. It is refused if that would change other values, or miss some."""
    into, view = getattr(target, name), target._view
    if into is None or is_tracing():
        return into is not None
    repeats = any(size > 1 and stride == 0 for size, stride in zip(into.shape, into.stride(), strict=True))
    if view is not None and view.is_snapshot:
        reason = "the target is a reshaped copy of its base's parts"
    elif any(base() is into.untyped_storage() for base in _snapshot_bases.values()):
        reason = "a reshaped view holds a copy of the target's parts, and would go stale"
    elif repeats or (view is not None and name in view.shared):
        reason = f"the source has another {name}, and the target shares its {name} with other values"
    else:
        return True
    if source is not None and same_values(into, source.to(into.device)):
        return False
    raise refusal(f"copy_: {reason}")


def _holds(target: Tensor | None, source: Tensor | None) -> bool:
    if target is None or source is None:
        return target is source
    widens = target.dtype in FLOATS[:2] and source.dtype in FLOATS and source.itemsize < target.itemsize
    return target.shape == source.shape and (target.dtype == source.dtype or widens)


def _layout(x: QuantizedTensor) -> str:
    parts = ", ".join(f"{name} {part.dtype} {tuple(part.shape)}" for name, part in parts_of(x).tensors.items())
    return f"{x.scheme} along dim {x.k_dim} with {parts}"


@handles(FUNCTIONS, Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(target: Tensor, source: Tensor) -> None:
    """PyTorch would replace the wrapper's shape and dtype, and keep the old parts."""
    if not isinstance(target, QuantizedTensor):
        raise refusal("`.data =` can't turn a dense tensor into a quantized one")
    if not isinstance(source, QuantizedTensor):
        source = rounded_like(target, source)
    with DisableTorchFunctionSubclass():
        target.data = source
    vars(target).update({name: getattr(source, name) for name in (*PARTS, "k_dim", "_along_k", "_along_free", "_view")})


def _can_take_data(target: Tensor, source: Tensor) -> bool:
    """`dense.data = quantized` asks no subclass but this, and would leave the dense tensor without memory."""
    if isinstance(source, QuantizedTensor) and not isinstance(target, QuantizedTensor):
        raise refusal("`.data =` can't make a dense tensor a quantized one. Assign `nn.Parameter(quantized)` instead")
    return torch_private.can_take_data.decompose(target, source)


# Only a call with a subclass has that dispatch key. Callers in Python, such as `Module.to`, just want the answer.
_library = torch.library.Library("aten", "IMPL")
if torch_private.are_present(torch_private.can_take_data):
    _library.impl(torch_private.can_take_data, _can_take_data, "PythonTLSSnapshot")
handles(FUNCTIONS, torch_private.has_compatible_shallow_copy_type)(lambda target, source: type(target) is type(source))
