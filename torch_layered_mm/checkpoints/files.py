"""Reads a checkpoint's JSON and its safetensors."""

import abc
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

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


def weight_map(index: Path) -> dict[str, str]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise InvalidInputError(f"{index}: expected a weight_map from tensor names to file names")
    return places


class Entry(NamedTuple):
    path: Path
    dtype: str  # as its kind of file spells it
    shape: tuple[int, ...]


class Files(abc.ABC):
    """Named tensors, in files of any kind. Opening reads each header once, and nothing else."""

    def __init__(self, paths: Iterable[str | Path]) -> None:
        self.paths = [Path(path) for path in paths]
        self.entries: dict[str, Entry] = {}
        self.metadata: dict[str, Any] = {}  # where the files differ, the first one's
        self.metadata_by_file: dict[Path, dict[str, Any]] = {}
        for path in self.paths:
            metadata, entries = self._open(path)
            if name := min(entries.keys() & self.entries.keys(), default=None):
                raise InvalidInputError(f"{path}: tensor {name} is in {self.entries[name].path} too; expected it once")
            self.metadata, self.metadata_by_file[path] = metadata | self.metadata, metadata
            self.entries |= entries

    @abc.abstractmethod
    def _open(self, path: Path) -> tuple[dict[str, Any], dict[str, Entry]]: ...

    @abc.abstractmethod
    def read(self, name: str) -> Tensor:
        """A copy and never a mapping, so that a model doesn't depend on what becomes of its files."""

    def where(self, names: Iterable[str] = ()) -> str:
        """The files to blame for some tensors."""
        paths = sorted({self.entries[name].path for name in names if name in self.entries}) or self.paths
        return ", ".join(map(str, paths)) if len(paths) <= 2 else str(paths[0].parent)


class SafetensorsFiles(Files):
    def __init__(self, paths: Iterable[str | Path]) -> None:
        self._handles: dict[Path, Any] = {}
        super().__init__(paths)

    def _open(self, path: Path) -> tuple[dict[str, Any], dict[str, Entry]]:
        from safetensors import SafetensorError, safe_open

        try:
            file = self._handles[path] = safe_open(path, "pt", backend="pread")
        except (SafetensorError, OSError) as error:
            raise InvalidInputError(f"{path} is truncated or damaged: {error}") from None
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        return file.metadata() or {}, {
            name: Entry(path, x.get_dtype(), tuple(x.get_shape())) for name, x in slices.items()
        }

    def read(self, name: str) -> Tensor:
        return self._handles[self.entries[name].path].get_tensor(name)
