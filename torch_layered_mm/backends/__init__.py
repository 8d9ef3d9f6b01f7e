"""Where a call runs: the choice of backend, the one cache of prepared calls, and the one way to prepare them."""

from .choice import CPU_BACKENDS, backend, current_backend
from .prepare import execute, find

__all__ = ["CPU_BACKENDS", "backend", "current_backend", "execute", "find"]
