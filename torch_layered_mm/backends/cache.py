"""The one cache of prepared calls, for every backend."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

MAX_CACHED_CALLS = 4096

Prepared = Callable[..., Any]

# Reading a dict is atomic, so only writers lock.
_prepared: dict[Hashable, Any] = {}
_lock = threading.Lock()

find = _prepared.get


def remember(key: Hashable, prepared: Any) -> Any:
    with _lock:
        if key not in _prepared and len(_prepared) >= MAX_CACHED_CALLS:
            del _prepared[next(iter(_prepared))]
        _prepared[key] = prepared
    return prepared


def forget_plans() -> None:
    with _lock:
        _prepared.clear()
