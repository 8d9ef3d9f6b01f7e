"""Watches one eager call, and writes down its operators. It holds no intermediate result."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..torch_private import DispatchMode, mutates, written_by
from .steps import Place, Recording, Step, mapped

aten, Tag = torch.ops.aten, torch.Tag
MAX_CONSTANT_BYTES = 2**18  # of a result that is kept, if it depends on no tensor

# They read values without an operator that would show it.
_READERS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__, Tensor.data_ptr}
_READERS_OF_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_SPLITS = {torch.tensor_split, Tensor.tensor_split}
_RESIZES = {aten.resize_, aten.resize_as_, aten.set_}


class Recorder(DispatchMode):
    """After a `refusal`, the call simply goes on."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.recording, self.refusal, self.reads = Recording(), "", _Reads(self)
        self._numbers: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._made: set[int] = set()
        self._known: set[int] = set()  # storages whose values depend on no tensor
        self._has_effects = False
        self.recording.inputs = [self.place(x, is_held=False) for x in inputs]

    def place(self, x: Any, is_held: bool = True) -> Any:
        if not isinstance(x, Tensor):
            return x
        if not x.is_cpu or x.layout != torch.strided or x.is_nested or x.is_quantized or x.is_neg() or x.is_conj():
            self.refusal = "it has a tensor that is not a plain one on the CPU"
            return x
        storage, sizes = x.untyped_storage(), self.recording.sizes
        if (number := self._numbers.get(storage)) is None:
            number = self._numbers[storage] = len(sizes)
            sizes.append(storage.nbytes())
            if is_held:
                self.recording.held[number] = storage
        return Place(number, x.dtype, tuple(x.shape), x.stride(), int(x.storage_offset()))

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind is not Tensor for kind in types):
            return NotImplemented  # a subclass comes back as its parts
        if self.refusal:
            return operator(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # composite operators then arrive whole
            with self:
                if (out := operator.decompose(*args, **kwargs)) is not NotImplemented:
                    return out
        if operator is aten.lift_fresh.default and not args[0].untyped_storage().resizable():
            self.refusal = "it makes a tensor of a NumPy array"
        elif operator is aten.lift_fresh.default:  # `torch.tensor(...)`, which each call makes anew
            self._known.add(self.place(args[0]).storage)
            operator = aten.clone.default
        self.refusal = self.refusal or self._objection(operator, args)
        if operator.is_view or Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        written = [x for x in written_by(operator, args, kwargs) if x is not None] if mutates(operator) else []
        step = Step(operator, mapped(args, self.place), {k: mapped(x, self.place) for k, x in kwargs.items()}, ())
        step = step._replace(writes=tuple(map(self.place, written)))
        out = operator(*args, **kwargs)
        if step.writes != tuple(map(self.place, written)):
            self.refusal = f"{operator} resizes a tensor"
        if not self.refusal:
            self._add(step, out)
        return out

    def _objection(self, operator: Any, args: Any) -> str:
        if operator.namespace not in ("aten", "layered"):
            return f"{operator} is another library's operator"
        if operator.overloadpacket in _RESIZES:
            return f"{operator} resizes a tensor"
        if operator is aten.as_strided.default and self.place(args[0]).storage in {
            x.storage for x in self.recording.inputs
        }:
            return "as_strided may reach outside an argument"
        if Tag.data_dependent_output in operator.tags and self._has_effects:
            return "Python reads a tensor's value after the call has changed something"
        by_integers = operator is aten.index.Tensor and all(x is None or x.itemsize > 1 for x in args[1])
        if Tag.dynamic_output_shape in operator.tags and not by_integers:
            return f"the shape of {operator} depends on a tensor's values"
        return ""

    def _add(self, step: Step, out: Any) -> None:
        recording, given = self.recording, {x.storage for x in step.places}
        results = [*out] if isinstance(out, list | tuple) else [out]
        if any(x is not None and not isinstance(x, Tensor) for x in results):
            if self._has_effects:
                self.refusal = "Python reads a tensor's value after the call has changed something"
            elif not given <= self._known:
                recording.steps.append(step._replace(expected=out))
            return
        first = len(recording.sizes)
        places = [self.place(x, is_held=False) for x in results]
        step = step._replace(results=tuple(x if type(x) is Place and x.storage >= first else None for x in places))
        made = {x.storage for x in step.results if x}
        if not made and not step.writes and any(places):  # a view in all but its schema
            return
        self._made |= made
        self._known -= {x.storage for x in step.writes}
        self._has_effects |= not self._made.issuperset(x.storage for x in step.writes)
        self._has_effects |= step.is_random
        if step.is_pure and given <= self._known and len(results) == 1 and recording.sizes[first] <= MAX_CONSTANT_BYTES:
            self._known |= made
            value = self.place(torch.empty_like(out).copy_(out))
            recording.constants.add(value.storage)
            step = Step(aten.clone.default, (value,), {}, step.results)
        recording.steps.append(step)


class _Reads(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder: Any = weakref.proxy(recorder)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = (*args, *(kwargs or {}).values())
        reads = function in _READERS or (function in _SPLITS and any(isinstance(x, Tensor) for x in given[1:]))
        if reads or (function in _READERS_OF_LISTS and any(map(_lists_a_tensor, given))):
            self._recorder.refusal = f"{function.__name__} brings a tensor's values into Python"
        return function(*args, **kwargs or {})


def _lists_a_tensor(x: Any) -> bool:
    return isinstance(x, list | tuple) and any(isinstance(item, Tensor) or _lists_a_tensor(item) for item in x)
