"""`Watch`: whether anything that a module's Python could read has changed.

That is its attributes and all that they hold, its classes, and the globals and closures of the code that `forward` can
reach. Nearly all of it lies in dicts, and CPython counts the changes to each, so most calls compare only numbers.
"""

import argparse
import contextlib
import functools
import gc
import itertools
import operator
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..tensor.aliases import Family
from ..torch_private import HOOKS, UNREAD_BY_FORWARD, DisableTorchFunctionSubclass, dict_version, global_hooks
from .arguments import VALUES

_OURS = __name__.partition(".")[0]
_FIXED = {"torch", "numpy", "triton", "llvmlite", _OURS, *sys.stdlib_module_names} - {
    "__main__"
}  # code that isn't followed
_HARMLESS_HOOKS = (f"{_OURS}.nn.adapters", "transformers.utils.output_capturing")  # they do nothing but compute
_ABSENT = object()


class Watch:
    def __init__(self, root: nn.Module) -> None:
        self.objection = ""
        self.lasting: dict[int, Any] = {}  # by id
        self._dicts: dict[int, tuple[dict[Any, Any], dict[Any, Any], bool]] = {}  # its copy, and if that is whole
        self._objects: list[Any] = []
        self._lists: list[Any] = []
        self._arrays: list[np.ndarray] = []
        self._cells: list[types.CellType] = []
        self._tensors: list[Tensor] = []
        self._names: set[str] = {"forward", "__call__", "__getattr__", "__getattribute__"}
        self._root = root
        self._walk([root, *global_hooks()])
        if any(global_hooks()):
            self.objection = "there is a global forward hook, which must be called"
        self._watched = [entry[0] for entry in self._dicts.values()]
        self._versions, self._rest, self._items = self._read_versions(), self._read_rest(), [*map(list, self._lists)]
        self.storages = {x.untyped_storage() for x in self._tensors}

    def holds(self) -> bool:
        if (versions := self._read_versions()) != self._versions:
            entries = zip(self._dicts.values(), versions, self._versions, strict=True)
            if not all(_is_as_copied(*entry) for entry, now, then in entries if now != then):
                return False
            self._versions = versions
        try:
            return self._read_rest() == self._rest
        except (ValueError, RuntimeError):  # an emptied cell, or a tensor that has become another kind
            return False

    def _read_versions(self) -> list[int]:
        return [*map(dict_version, self._watched)]

    def _read_rest(self) -> list[Any]:
        """Ids are enough, since `lasting` and `_items` keep their objects."""
        with DisableTorchFunctionSubclass():
            return [
                *map(type, self._objects),
                *map(len, self._lists),
                *map(id, itertools.chain(*self._lists, map(_contents, self._cells))),
                *map(np.ndarray.tobytes, self._arrays),
                *map(Tensor.data_ptr, self._tensors),
                *map(Tensor.stride, self._tensors),
                *map(_kind, self._tensors),
            ]

    def _walk(self, queue: list[Any]) -> None:
        spaces: dict[int, dict[str, Any]] = {}  # of classes and Python's modules, where only some names are read
        while queue:
            for x in queue:
                if id(x) not in self.lasting:
                    self.lasting[id(x)] = x
                    queue += () if type(x) in VALUES else self._inside(x, spaces)
            for space in spaces.values():
                self._watch(space, self._names.intersection(space))
            named = (space[name] for space in spaces.values() for name in self._names.intersection(space))
            queue = [x for x in named if id(x) not in self.lasting]

    def _inside(self, x: Any, spaces: dict[int, dict[str, Any]]) -> Iterator[Any]:
        """Watches one object, and gives those that it holds."""
        if isinstance(x, types.FunctionType):
            yield from self._inside_function(x)
        elif isinstance(x, types.MethodType):
            yield from (x.__func__, x.__self__)
        elif isinstance(x, functools.partial):
            yield from (x.func, x.args, x.keywords)
        elif isinstance(x, staticmethod | classmethod | property):
            yield x.fget if isinstance(x, property) else x.__func__
        elif isinstance(x, types.ModuleType):
            spaces.update({} if _is_fixed(x.__name__) else {id(x): vars(x)})
        elif isinstance(x, type):
            if issubclass(x, nn.Module) or not _is_fixed(x.__module__):
                spaces[id(x)] = gc.get_referents(vars(x))[0]  # the dict behind the proxy
                self._watch(spaces[id(x)])
                yield from x.__bases__
        elif isinstance(x, np.ndarray):
            self._arrays += [x] if x.nbytes <= 2**16 else []  # a larger one is data, and no setting
        else:
            yield from self._inside_object(x)

    def _inside_object(self, x: Any) -> Iterator[Any]:
        if isinstance(x, dict):
            yield from self._watch(x)
        elif isinstance(x, list | set | tuple | frozenset):
            self._lists += [x] if isinstance(x, list | set) else []
            yield from x
        elif isinstance(x, Tensor):
            self._note_tensor(x)
        if _is_open(type(x)):
            self._objects.append(x)
            yield type(x)
            if isinstance(fields := getattr(x, "__dict__", None), dict):
                self._watch(fields)
                yield from (value for name, value in fields.items() if name not in UNREAD_BY_FORWARD)
        if isinstance(x, nn.Module) and x is not self._root:  # the root's hooks run outside its `forward`
            hooks = (hook for name in HOOKS for hook in vars(x).get(name, {}).values())
            if any(getattr(hook, "__module__", None) not in _HARMLESS_HOOKS for hook in hooks):
                self.objection = f"a {type(x).__name__} has a hook, which must be called"

    def _note_tensor(self, x: Tensor) -> None:
        if not x.is_cpu:
            self.objection = f"it has tensors on {x.device.type}, and only the CPU's calls are replayed"
        elif type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and not x.is_nested:
            self._tensors.append(x)

    def _inside_function(self, function: types.FunctionType) -> Iterator[Any]:
        if function.__globals__.get("__name__", "").partition(".")[0] == _OURS:
            if function.__name__ != "generate":  # a `forward` that the module had of its own lies behind ours
                yield getattr(function, "__wrapped__", None)
            return
        cells = []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                yield cell.cell_contents
                cells.append(cell)
        if not _is_fixed(function.__globals__.get("__name__")):
            names = set(_names_in(function.__code__))
            self._names |= names
            self._cells += cells
            yield from self._watch(function.__globals__, names.intersection(function.__globals__))
            yield from function.__defaults__ or ()

    def _watch(self, table: dict[Any, Any], keys: Iterable[Any] | None = None) -> list[Any]:
        """Some keys of it, or all. It gives their values."""
        _, copy, is_whole = self._dicts.get(id(table), (table, {}, False))
        own = dict(dict.items(table)) if keys is None else {key: table[key] for key in keys}
        self._dicts[id(table)] = table, own if keys is None else copy | own, is_whole or keys is None
        return [*own.values()]


_kind = operator.attrgetter("shape", "dtype")
_contents = operator.attrgetter("cell_contents")


def _is_fixed(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _FIXED


def _is_open(kind: type) -> bool:
    """Whether its attributes are watched. A logger's or a lock's change all the time, and mean nothing."""
    is_state = issubclass(kind, nn.Module | types.SimpleNamespace | argparse.Namespace | Tensor) or kind is Family
    return kind not in (Tensor, nn.Parameter) and (is_state or not _is_fixed(kind.__module__))


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _is_as_copied(table: dict[Any, Any], copy: dict[Any, Any], is_whole: bool) -> bool:
    def is_same(now: Any, then: Any) -> bool:
        return now is then or (type(now) is type(then) and type(now) in (*VALUES, types.MethodType) and now == then)

    has_the_keys = not is_whole or [*dict.keys(table)] == [*copy]
    return has_the_keys and all(is_same(dict.get(table, key, _ABSENT), value) for key, value in copy.items())
