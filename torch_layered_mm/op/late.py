"""Registrations that wait for a part of PyTorch to be imported.

DTensor and the flop counter take a second or more to import, and import Triton. Most programs use neither.
"""

import importlib.abc
import importlib.machinery
import sys
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any


def after_import(module: str, register: Callable[[], None]) -> None:
    """Calls `register` now if the module is imported, else as the last step of its import."""

    def register_or_warn() -> None:
        try:
            register()
        except Exception as error:  # which must not break that module's import. The feature fails where it is used
            warnings.warn(f"torch_layered_mm can't work with this {module}: {error}", stacklevel=2)

    if module in sys.modules:
        register_or_warn()
    else:
        sys.meta_path.insert(0, _Watcher(module, register_or_warn))


class _Watcher(importlib.abc.MetaPathFinder):
    """Finds nothing itself. It stays on `sys.meta_path`, which another thread's import may be walking."""

    def __init__(self, module: str, register: Callable[[], None]) -> None:
        self.module, self.register = module, register

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != self.module or target is not None:  # a target means a reload
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if (spec := finder.find_spec(name, path)) is not None:
                spec.loader = _Loader(spec.loader, self.register)
                return spec
        return None


class _Loader(importlib.abc.Loader):
    def __init__(self, loader: Any, register: Callable[[], None]) -> None:
        self.loader, self.register = loader, register

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        self.register()
