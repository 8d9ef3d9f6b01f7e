"""What kind of call some arguments make, and how its result is put together from tensors."""

import enum
import functools
import types
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

VALUES = frozenset((type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size, type(...)))
MAX_ITEMS = 10_000
_BY_IDENTITY = (type, enum.Enum, types.BuiltinFunctionType)

Builder = Callable[[Sequence[Any], Sequence[Any]], Any]  # from the tape's outputs and the objects in the arguments


class NotReplayableError(Exception):
    """Says why."""


class Arguments(NamedTuple):
    key: tuple[Any, ...]  # all that they hold, but for the tensors' values
    objects: list[Any]
    tensors: list[Tensor]


def described(*roots: Any) -> Arguments:
    key: list[Any] = []
    objects: list[Any] = []
    seen: dict[int, int] = {}
    tensors, queue = [], [*roots]
    for x in queue:
        kind: Any = type(x)
        if kind in VALUES or isinstance(x, _BY_IDENTITY):
            key += kind, (x or repr(x)) if kind is float else x  # -0.0 equals 0.0
            continue
        if (at := seen.setdefault(id(x), len(objects))) < len(objects):
            key += "again", at
            continue
        objects.append(x)
        if kind is Tensor or kind is nn.Parameter:
            if not x.is_cpu or x.layout != torch.strided or x.is_nested or x.is_neg() or x.is_conj():
                raise NotReplayableError("an argument is not a plain tensor on the CPU")
            key += kind, x.dtype, x.shape, x.stride(), x.requires_grad
            tensors.append(x)
        elif kind is dict:
            key += kind, len(x), *x
            queue += x.values()
        elif kind is list or isinstance(x, tuple):
            key += kind, len(x)
            queue += x
        elif _is_plain(kind):
            fields = [*vars(x).items(), *(x.items() if isinstance(x, dict) else ())]
            key += kind, len(fields), *(name for name, _ in fields)
            queue += (value for _, value in fields)
        else:
            raise NotReplayableError(f"an argument holds a {kind.__name__}, whose state can't be seen")
        if len(queue) > MAX_ITEMS:
            raise NotReplayableError(f"the arguments hold over {MAX_ITEMS} items")
    return Arguments(tuple(key), objects, tensors)


@functools.lru_cache(maxsize=1024)
def _is_plain(kind: Any) -> bool:
    """Whether its attributes, and a dict's items, are all that an instance is."""
    bases = [
        base
        for base in kind.__mro__
        if base is not object and not (issubclass(base, dict) and base.__module__ in ("builtins", "collections"))
    ]
    is_python = all(base.__flags__ & 1 << 9 and not vars(base).get("__slots__") for base in bases)  # heap types
    return is_python and kind.__dictoffset__ != 0 and not issubclass(kind, Tensor | nn.Module)


def builder_of(result: Any, arguments: Arguments, lasting: Container[int], outputs: list[Tensor]) -> Builder:
    """Adds the result's tensors to `outputs`. `lasting` has the ids of the module's own objects."""
    given, started = {id(x): at for at, x in enumerate(arguments.objects)}, set()
    numbers: dict[int, int] = {}

    def of(x: Any) -> Builder:
        kind: Any = type(x)
        if id(x) in given:
            at = given[id(x)]
            return lambda _, objects: objects[at]
        if kind in VALUES or isinstance(x, _BY_IDENTITY) or id(x) in lasting:
            return lambda *_: x
        if kind is Tensor:
            if (number := numbers.setdefault(id(x), len(outputs))) == len(outputs):
                outputs.append(x)
            return lambda tensors, _: tensors[number]
        is_sequence = kind in (list, tuple) or (isinstance(x, tuple) and hasattr(x, "__match_args__"))
        if id(x) in started or not (is_sequence or kind is dict or _is_plain(kind)):
            raise NotReplayableError(f"the result holds a {kind.__name__}, which can't be made again")
        started.add(id(x))
        if is_sequence:
            make, parts = getattr(kind, "_make", kind), [*map(of, x)]
            started.remove(id(x))
            return lambda *made: make([part(*made) for part in parts])
        items = [(key, of(value)) for key, value in x.items()] if isinstance(x, dict) else []
        fields = [] if kind is dict else [(name, of(value)) for name, value in vars(x).items()]
        started.remove(id(x))
        return functools.partial(_object, kind, items, fields)

    return of(result)


def _object(kind: Any, items: list[tuple[Any, Builder]], fields: list[tuple[str, Builder]], *made: Any) -> Any:
    x = kind.__new__(kind)
    for key, part in items:
        x[key] = part(*made)
    for name, part in fields:
        vars(x)[name] = part(*made)
    return x
