"""Which backend a call runs on: the thread's own choice, else `LAYERED_MM_BACKEND`, else `auto`."""

import contextlib
import os
import threading
from collections.abc import Iterator

import torch

from ..errors import InvalidInputError, UnavailableError

BACKENDS = ("auto", "reference", "triton", "interpreter")
CPU_BACKENDS = ("auto", "reference")  # those that use Triton only for CUDA tensors, if at all
VARIABLE = "LAYERED_MM_BACKEND"
# `os.environ` raises two exceptions to find that a variable is unset, which takes a tenth of a small layer's call.
_ENVIRONMENT, _KEY = os.environ._data, os.environ.encodekey(VARIABLE)  # type: ignore[attr-defined]


class _Choice(threading.local):
    name: str | None = None


_choice = _Choice()


def current_backend() -> str:
    return _choice.name or (_KEY in _ENVIRONMENT and _checked(VARIABLE, os.environ[VARIABLE] or "auto")) or "auto"


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Runs this thread's calls on another backend.

    Args:
        name: `auto`, `reference` (PyTorch's operations), `triton` (compiled kernels) or `interpreter` (Triton's).
    """
    if torch.compiler.is_dynamo_compiling():  # Dynamo then runs the block eagerly, or says why it can't
        raise UnavailableError(
            "backend() can't be traced, since calls read it as they run; put it around the compiled call"
        )
    previous, _choice.name = _choice.name, _checked("backend", name)
    try:
        yield
    finally:
        _choice.name = previous


def _checked(source: str, name: str) -> str:
    if name not in BACKENDS:
        raise InvalidInputError(f"{source} is {name!r}; expected one of {', '.join(BACKENDS)}")
    return name
