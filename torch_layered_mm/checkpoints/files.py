"""Reads a checkpoint's JSON and its safetensors."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ..errors import InvalidInputError

MAX_JSON_BYTES = 64 * 2**20  # the shard indices of the largest public models are about a fifth of this


def read_json(path: Path) -> dict[str, Any]:
    try:
        if (size := path.stat().st_size) > MAX_JSON_BYTES:
            raise ValueError(f"it has {size} bytes, and the limit is {MAX_JSON_BYTES}")
        value = json.loads(path.read_bytes())  # from bytes, `json` skips a byte-order mark
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"{path} can't be read ({error}); expected a JSON object") from None
    if not isinstance(value, dict):
        raise InvalidInputError(f"{path} holds a {type(value).__name__}; expected a JSON object")
    return value


class Entry(NamedTuple):
    path: Path
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]


class TensorSource(Protocol):
    """Named tensors, in files of any kind."""

    entries: dict[str, Entry]
    metadata: dict[str, str]

    def read(self, names: Iterable[str]) -> dict[str, Tensor]: ...

    def where(self, names: Iterable[str] = ()) -> str: ...


class TensorFiles:
    """The tensors of some safetensors files. Opening reads the headers only."""

    def __init__(self, paths: Iterable[str | Path]) -> None:
        from safetensors import SafetensorError, safe_open

        self.paths = [Path(path) for path in paths]
        self.entries: dict[str, Entry] = {}
        self.metadata: dict[str, str] = {}
        for path in self.paths:
            try:
                with safe_open(path, "pt") as file:
                    slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                    entries = {name: Entry(path, x.get_dtype(), tuple(x.get_shape())) for name, x in slices.items()}
                    self.metadata.update(file.metadata() or {})
            except (SafetensorError, OSError) as error:
                raise InvalidInputError(f"{path} is truncated or damaged: {error}") from None
            for name in entries.keys() & self.entries.keys():
                raise InvalidInputError(f"{path}: tensor {name} is in {self.entries[name].path} too; expected it once")
            self.entries.update(entries)

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        """The tensors may be mapped from their files."""
        from safetensors import safe_open

        by_path: dict[Path, list[str]] = {}
        for name in names:
            by_path.setdefault(self.entries[name].path, []).append(name)
        tensors = {}
        for path, listed in by_path.items():
            with safe_open(path, "pt") as file:
                tensors.update({name: file.get_tensor(name) for name in listed})
        return tensors

    def where(self, names: Iterable[str] = ()) -> str:
        """The files to blame for some tensors."""
        paths = sorted({self.entries[name].path for name in names if name in self.entries}) or self.paths
        return ", ".join(map(str, paths)) if len(paths) <= 2 else str(paths[0].parent)
