"""Puts replayers in the place of modules' `forward`, and takes them out again."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .replayer import REPLAYED, Replayer

_SLOT = "__getstate__"  # of a replayed module, which has its `Replacements` there


class Replacements:
    """Methods that one module has in place of its own. A copy or a pickle of the module has none of them."""

    def __init__(self, module: nn.Module, title: str) -> None:
        self.module, self.title = module, title
        self.replayer = Replayer(module, self.original("forward"))
        self._before = {name: value for name, value in vars(module).items() if name in ("forward", "generate")}
        self._ours: dict[str, Any] = {}

    def original(self, name: str) -> Callable[..., Any]:
        """The class's method is looked up on each call, since it may be replaced too."""
        module = self.module
        return vars(module).get(name) or (lambda *args, **kwargs: getattr(type(module), name)(module, *args, **kwargs))

    def put(self, name: str, function: Callable[..., Any]) -> None:
        original = self.original(name)

        @functools.wraps(getattr(self.module, name), updated=())
        def method(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self._ours:
                return original(*args, **kwargs)
            return function(*args, **kwargs)

        method.replays = function  # type: ignore[attr-defined]
        self._ours |= {name: method, _SLOT: self}
        vars(self.module).update(self._ours)

    def remove(self) -> None:
        """A method that someone has wrapped since stays, and passes its calls on."""
        own = self._without_ours(vars(self.module))
        for name in self._ours.keys() - own.keys():
            vars(self.module).pop(name, None)
        vars(self.module).update(own)
        self._ours, self.replayer = {}, Replayer(self.module, self.replayer.eager)

    def __call__(self) -> Any:
        return self._without_ours(type(self.module).__getstate__(self.module))

    def _without_ours(self, state: dict[str, Any]) -> dict[str, Any]:
        ours = {name for name, value in self._ours.items() if state.get(name) is value}
        return {
            name: self._before[name] if name in ours else x
            for name, x in state.items()
            if name in self._before or name not in ours
        }


def replacements_of(module: nn.Module) -> Replacements | None:
    found = vars(module).get(_SLOT)
    return found if isinstance(found, Replacements) else None


class Handle:
    """What `replay` returns. Printing it says what has been replayed, and why the rest hasn't."""

    def __init__(self, replacements: list[Replacements], refusal: str = "") -> None:
        self._replacements, self._refusal = replacements, refusal

    @property
    def replayed(self) -> int:
        """The number of calls that a tape has served."""
        return sum(each.replayer.calls[REPLAYED] for each in self._replacements)

    def remove(self) -> None:
        """Gives the model its own methods back, and frees the tapes."""
        for each in self._replacements:
            each.remove()
        self._replacements, self._refusal = [], "it has been removed"

    def __repr__(self) -> str:
        if not self._replacements:
            return f"Nothing is replayed: {self._refusal}."
        return "\n".join(line for each in self._replacements for line in _lines(each.title, each.replayer))


def _lines(title: str, replayer: Replayer) -> list[str]:
    calls, tapes = Counter(replayer.calls), replayer.tapes
    lines = [f"{title}: {calls.pop(REPLAYED, 0)} calls replayed, from {len(tapes)} tape(s)"]
    if tapes:
        slow = Counter(tapes[-1].in_pytorch)
        names = ", ".join(f"{name} ({count})" for name, count in slow.most_common())
        lines.append(
            f"  the last has {tapes[-1].steps} steps, " + (f"of which PyTorch runs {names}" if slow else "all native")
        )
    return lines + [f"  {count} eager: {reason}" for reason, count in calls.most_common()]
