"""Writing into a `QuantizedTensor`. It changes the values that it would in a dense tensor, and never rounds them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..quant.dtypes import FLOATS
from ..quant.part_table import PARTS
from ..quant.parts import Parts, refusal, same_values, shares_memory
from ..torch_private import DisableTorchFunctionSubclass, is_tracing
from .aliases import ViewFacts, become, dense_view, settle, warn_of_growth
from .subclass import FUNCTIONS, OPERATORS, QuantizedTensor, handles, parts_of

aten = torch.ops.aten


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
    family, _, offset, _, parameter = base._facts()
    for view, parts, twin in zip(views, pieces, [dense] if isinstance(dense, Tensor) else dense, strict=True):
        view._view = ViewFacts(family, twin.stride(), offset + int(twin.storage_offset()), parts.shared, parameter)
        family.has_snapshot |= parts.is_snapshot


def _dense_twin(x: QuantizedTensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride() if x._view is None else x._view.strides, device="meta")


@handles(FUNCTIONS, Tensor.contiguous)
def _contiguous(x: QuantizedTensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
    """A copy wherever a dense tensor would give one."""
    with DisableTorchFunctionSubclass():
        return x if is_tracing() or x._view is None or _dense_twin(x).is_contiguous() else x.clone()


def write(target: QuantizedTensor, values: Tensor) -> None:
    """Below autograd. The values that it holds already change nothing, and any others make its family dense."""
    if is_tracing():
        raise refusal("a compiled graph can't make it dense, which this write would")
    family = target._facts().family
    if family.dense is None:
        if target.is_meta or torch.equal(values, parts_of(target).dense(target.dtype)):
            return
        if _repeats(_dense_twin(target)):
            raise refusal("more than one element of an expanded tensor would be written to one place")
        family.unpack()
    with torch.inference_mode(family.is_inference), torch.no_grad():
        dense_view(target).copy_(values)


@handles(OPERATORS, aten.copy_.default)
def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if isinstance(target, QuantizedTensor) and isinstance(source, QuantizedTensor):
        if copy_parts(target, source, non_blocking):
            return target
    values = source.dequantize() if isinstance(source, QuantizedTensor) else source
    if not isinstance(target, QuantizedTensor):
        return target.copy_(values, non_blocking)
    write(target, values.to(target.device, target.dtype).expand(target.shape))
    return target


def copy_parts(target: QuantizedTensor, source: QuantizedTensor, non_blocking: bool = False) -> bool:
    """False, with nothing written, if the parts differ in kind, or the write would reach other values or miss some."""
    pairs = {name: (getattr(target, name), getattr(source, name)) for name in PARTS}
    same_scheme = (target._along_free, target.k_dim) == (source._along_free, source.k_dim)  # presets are spelled out
    if not same_scheme or not all(_holds(into, part) for into, part in pairs.values()):
        return False
    changes, view = [], None if is_tracing() else target._view
    for name, (into, part) in pairs.items():
        if into is None:
            continue
        repeats = not is_tracing() and _repeats(into)
        if not repeats and not (view and (view.family.has_snapshot or name in view.shared)):
            changes.append((into, part.clone() if shares_memory(into, part) else part))  # in case they overlap
        elif not same_values(into, part.to(into.device)):
            return False
    for into, part in changes:
        into.copy_(part, non_blocking)
        torch.autograd.graph.increment_version(into)  # below autograd, nothing else does
    return True


def _repeats(x: Tensor) -> bool:
    return any(size > 1 and not stride for size, stride in zip(x.shape, x.stride(), strict=True))


def _holds(target: Tensor | None, source: Tensor | None) -> bool:
    if target is None or source is None:
        return target is source
    widens = target.dtype in FLOATS[:2] and source.dtype in FLOATS and source.itemsize < target.itemsize
    return target.shape == source.shape and (target.dtype == source.dtype or widens)


@handles(FUNCTIONS, Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(target: Tensor, source: Tensor) -> None:
    """PyTorch would replace the wrapper's shape and dtype, and keep the old parts."""
    if not isinstance(target, QuantizedTensor):
        raise refusal("`.data =` can't turn a dense tensor into a quantized one")
    with DisableTorchFunctionSubclass():
        if isinstance(source, QuantizedTensor):
            target.data = source
            vars(target).update({name: getattr(source, name) for name in (*PARTS, "k_dim", "_along_k", "_along_free")})
            target._view = source._facts()._replace(parameter=None)
        elif source.dtype not in FLOATS or is_tracing():
            raise refusal(f"`.data =` can't give it {source.dtype}, nor make it dense in a compiled graph")
        elif not _has_values(target, source):
            warn_of_growth(parts_of(target), source.dtype)
            become(target, source)


def _has_values(x: QuantizedTensor, values: Tensor) -> bool:
    is_alike = (x.shape, x.dtype, x.device) == (values.shape, values.dtype, values.device)
    return is_alike and (x.is_meta or torch.equal(parts_of(x).dense(x.dtype), values))


def _register_training(function: Any) -> None:
    @handles(FUNCTIONS, function)
    def set_requires_grad(x: QuantizedTensor, requires_grad: bool = True) -> Any:
        """Codes have no gradient, so a packed tensor is always frozen."""
        with DisableTorchFunctionSubclass():
            if is_tracing():
                return function(x, requires_grad)
            if torch_private.is_being_installed():
                x._view, requires_grad = x._view and x._view._replace(parameter=None), False
            elif requires_grad and isinstance(x, torch.nn.Parameter):
                x._facts().family.unpack()
                settle([x])
            elif requires_grad:
                become(x, parts_of(x).dense(x.dtype).detach())
            return function(x, requires_grad)


_register_training(Tensor.requires_grad_)
_register_training(Tensor.requires_grad.__set__)  # type: ignore[attr-defined]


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
