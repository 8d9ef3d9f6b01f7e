"""The one cache of prepared calls, by their signatures, and the guards that find one without its signature."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..problem.signature import Signature

MAX_CACHED_CALLS = 4096
MAX_GUARDS = 8  # for one key

Prepared = Callable[[Sequence[Any]], Any]
Guard = Callable[[Sequence[Any]], bool]

# Reading a dict is atomic, so only writers lock.
_prepared: dict[Signature, Prepared] = {}
_guarded: dict[Hashable, tuple[tuple[Guard, Prepared], ...]] = {}
_lock = threading.Lock()

guards = _guarded.get


def prepared(signature: Signature, prepare: Callable[[Signature], Prepared]) -> Prepared:
    if (found := _prepared.get(signature)) is None:
        _store(_prepared, signature, found := prepare(signature))
    return found


def add_guard(key: Hashable, guard: Guard, found: Prepared) -> None:
    _store(_guarded, key, (*guards(key, ()), (guard, found))[-MAX_GUARDS:])


def forget_plans() -> None:
    with _lock:
        _prepared.clear()
        _guarded.clear()


def _store(table: dict[Any, Any], key: Hashable, value: Any) -> None:
    with _lock:
        if key not in table and len(table) >= MAX_CACHED_CALLS:
            del table[next(iter(table))]
        table[key] = value
