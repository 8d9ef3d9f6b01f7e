"""Inductor's graphs call the CPU kernels themselves, from Python or from C++. Importing this package arranges that."""

from ..op.late import after_import
from ..torch_private import LOWERINGS
from . import attention  # noqa: F401


def _register() -> None:
    from .lowering import register

    register()


after_import(LOWERINGS, _register)
