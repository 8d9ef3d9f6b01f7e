"""Finds a checkpoint's files, in a folder or on the Hub, and reads its JSON and its safetensors."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ..errors import InvalidInputError

MAX_JSON_BYTES = 64 * 2**20  # the shard indices of the largest public models are about a fifth of this
WEIGHTS = "model.safetensors"
INDEX = WEIGHTS + ".index.json"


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


class Repository:
    """A local folder, or else a model on the Hub, whose files are downloaded as they are asked for."""

    def __init__(self, name: str | os.PathLike[str], **hub_options: Any) -> None:
        if not isinstance(name, str | os.PathLike):
            raise InvalidInputError(f"name_or_folder is a {type(name).__name__}; expected a string or a path")
        self.name, self._hub_options = os.fspath(name), hub_options
        self._folder = Path(name) if os.path.isdir(name) else None
        is_path = not isinstance(name, str) or os.path.isabs(name) or name.startswith(".") or os.path.exists(name)
        if self._folder is None and is_path:
            raise InvalidInputError(f"{self.name} is not a folder; expected one with a config.json, or a Hub name")

    def find(self, file: str) -> Path | None:
        if self._folder is not None:
            return self._folder / file if os.path.isfile(self._folder / file) else None
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, file, **self._hub_options))
        except errors.EntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise InvalidInputError(
                f"{self.name} is no folder, and the Hub did not give its {file}: {error}"
            ) from error

    def json(self, file: str) -> dict[str, Any] | None:
        path = self.find(file)
        return None if path is None else read_json(path)

    def tensors(self) -> "TensorFiles":
        path = self.find(WEIGHTS)
        if path is not None:
            return TensorFiles([path])
        index = self.find(INDEX)
        if index is not None:
            return self._shards(index)
        # AutoGPTQ names its one file after its settings.
        paths = list(self._folder.glob("*.safetensors")) if self._folder else []
        if len(paths) != 1:
            raise InvalidInputError(f"{self.name} has neither {WEIGHTS} nor {INDEX}; expected weights in safetensors")
        return TensorFiles(paths)

    def _shards(self, index: Path) -> "TensorFiles":
        places = read_json(index).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
            raise InvalidInputError(f"{index}: expected a weight_map from tensor names to file names")
        paths: dict[str, Path] = {}
        for name, file in places.items():
            if os.path.isabs(file) or ".." in Path(file).parts:
                raise InvalidInputError(f"{index} puts {name} in {file}; expected a file inside the checkpoint")
            if (path := paths.get(file) or self.find(file)) is None:
                raise InvalidInputError(f"{index} puts {name} in {file}, but that shard is missing")
            paths[file] = path
        tensors = TensorFiles(paths.values())
        for name, file in places.items():
            if name not in tensors.entries:
                raise InvalidInputError(f"{paths[file]}: tensor {name} is missing; {index.name} expects it there")
        return tensors


class Entry(NamedTuple):
    path: Path
    dtype: str  # as safetensors spells it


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
                    entries = {name: Entry(path, file.get_slice(name).get_dtype()) for name in file.keys()}  # noqa: SIM118
                    self.metadata.update(file.metadata() or {})
            except (SafetensorError, OSError) as error:
                raise InvalidInputError(f"{path} is truncated or damaged: {_first_cut(path) or error}") from None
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


def _first_cut(path: Path) -> str | None:
    """Names the first tensor that a short file lacks, if its header is whole."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, MAX_JSON_BYTES)))
        size = path.stat().st_size - 8 - length
        ends = [(entry["data_offsets"][1], name) for name, entry in header.items() if name != "__metadata__"]
        end, name = min(pair for pair in ends if pair[0] > size)
    except (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return None
    return f"it ends {end - size} bytes before the end of tensor {name}"
