"""A checkpoint's files, which transformers finds in a folder or on the Hub."""

import fnmatch
import os
import re
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME, cached_file

from ..checkpoints.files import SafetensorsFiles, read_json, weight_map
from ..checkpoints.folders import CONFIG, WEIGHTS_KEY
from ..checkpoints.gguf.files import GgufFiles
from ..checkpoints.settings import Settings
from ..errors import InvalidInputError
from .readers.gguf.architectures import has_own_tokenizer
from .readers.gguf.tokenizer import tokenizer_of

_SPLIT = re.compile(r"(.+)-\d{5}-of-(\d{5})\.gguf")

# A model's own weights, what says how they were quantized, and its copies for other runtimes.
_NO_COMPANIONS = (
    "model*.safetensors*", "pytorch_model*", "tf_model*", "flax_model*", "rust_model*", "consolidated*", "*.gguf",
    "*.tflite", "*.onnx*", "quant*config.json", "hf_quant_config.json", ".*", "onnx/*", "openvino/*", "coreml/*",
    "original/*", "checkpoint-*/*",
)  # fmt: skip
_OF_THE_HUB = ("revision", "token", "cache_dir", "local_files_only", "force_download", "proxies")
OPTIONS = ("gguf_file", "subfolder", "variant", *_OF_THE_HUB)


class Repository:
    def __init__(
        self, name: str | os.PathLike[str], variant: str | None = None, gguf_file: str | None = None, **options: Any
    ) -> None:
        if not isinstance(name, str | os.PathLike):
            raise InvalidInputError(f"name_or_folder is a {type(name).__name__}; expected a string or a path")
        self.name, self._variant, self._options = os.path.expanduser(name), variant, options
        if gguf_file is None and self.name.lower().endswith(".gguf") and not os.path.isdir(self.name):
            folder, gguf_file = os.path.split(self.name)
            self.name = folder or "."
        self.gguf_file = self._only_gguf_file() if gguf_file is None else os.fspath(gguf_file)
        if self.gguf_file and variant:
            raise InvalidInputError(f"variant is given with {self.gguf_file}; expected none for a GGUF file")

    def _only_gguf_file(self) -> str | None:
        """That of a folder which holds no other kind of model."""
        folder = Path(self.name, self._options.get("subfolder") or "")
        if any(folder.glob("*.safetensors")) or any(folder.glob("*.bin")):
            return None
        names = sorted({_parts_of(path.name)[0] for path in folder.glob("*.gguf") if "mmproj" not in path.name})
        if len(names) > 1:
            raise InvalidInputError(f"{folder} holds {', '.join(names)}; expected gguf_file= to choose one")
        return names[0] if names else None

    def gguf(self) -> GgufFiles:
        paths = {name: self.find(name) for name in _parts_of(self.gguf_file or "")}
        if name := next((name for name, path in paths.items() if path is None), None):
            raise InvalidInputError(f"{self.name} has no {name}; expected that GGUF file")
        return GgufFiles(path for path in paths.values() if path)

    @property
    def options(self) -> dict[str, Any]:
        return {**self._options, "variant": self._variant}

    def find(self, file: str, required: bool = False) -> Path | None:
        try:
            found = cached_file(self.name, file, _raise_exceptions_for_missing_entries=required, **self._options)
        except (OSError, ValueError) as error:
            raise InvalidInputError(
                f"{self.name} is not a folder, and the Hub did not give its {file}: {error}"
            ) from error
        return None if found is None else Path(found)

    def tokenizer(self) -> Any:
        files = {"gguf_file": _parts_of(self.gguf_file)[0]} if self.gguf_file else {}
        gguf = self.gguf() if self.gguf_file else None
        try:
            if gguf and has_own_tokenizer(gguf):
                return tokenizer_of(gguf)
            return AutoTokenizer.from_pretrained(self.name, **files, **self._options)
        except Exception as error:  # each tokenizer fails in its own way
            raise InvalidInputError(f"{self.name} has no tokenizer that transformers can open: {error}") from error

    def companions(self) -> dict[str, Path]:
        """Every file but the model's own weights and its copies for other runtimes, by its name in the folder."""
        is_local = os.path.isdir(self.name)
        folder = Path(self.name if is_local else snapshot_download(self.name, ignore_patterns=list(_NO_COMPANIONS)))
        weights = getattr(self.tensors(read_json(folder / CONFIG).get(WEIGHTS_KEY)), "paths", ())
        paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
        return {
            name: path
            for name, path in paths.items()
            if path not in weights and not any(fnmatch.fnmatch(name, pattern) for pattern in _NO_COMPANIONS)
        }

    def settings(self, file: str, required: bool = False) -> Settings | None:
        """Read here, since transformers refuses a byte-order mark."""
        path = self.find(file, required)
        return None if path is None else Settings(read_json(path), f"{path}: config")

    def tensors(self, named: str | None = None) -> SafetensorsFiles | None:
        """None for weights in PyTorch's own format. `named` is the file that the config names, if it does."""
        if named is not None:
            if os.path.isabs(named) or ".." in Path(named).parts or (path := self.find(named)) is None:
                raise InvalidInputError(f"{self.name}: its config names the weights {named}; expected a file inside it")
            return self._shards(path) if named.endswith(".json") else SafetensorsFiles([path])
        single, sharded = map(self._with_variant, (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME))
        path, index = self.find(single), self.find(sharded)
        # Saving one file deletes older shards and leaves their index, and saving shards leaves an older file.
        if index and (path is None or has_all_shards(index)):
            return self._shards(index)
        if path:
            return SafetensorsFiles([path])
        if any(self.find(self._with_variant(file)) for file in (WEIGHTS_NAME, WEIGHTS_INDEX_NAME)):
            return None
        # AutoGPTQ names its one file after its settings.
        paths = [*Path(self.name, self._options.get("subfolder") or "").glob("*.safetensors")]
        if len(paths) != 1 or self._variant:
            raise InvalidInputError(f"{self.name} has neither {single} nor {sharded}; expected weights in safetensors")
        return SafetensorsFiles(paths)

    def _with_variant(self, file: str) -> str:
        stem, extension = os.path.splitext(file)
        return f"{stem}.{self._variant}{extension}" if self._variant else file

    def _shards(self, index: Path) -> SafetensorsFiles:
        places = weight_map(index)
        paths: dict[str, Path] = {}
        for name, file in places.items():
            if os.path.isabs(file) or ".." in Path(file).parts:
                raise InvalidInputError(f"{index} puts {name} in {file}; expected a file inside the checkpoint")
            if (path := paths.get(file) or self.find(file)) is None:
                raise InvalidInputError(f"{index} puts {name} in {file}, but that shard is missing")
            paths[file] = path
        tensors = SafetensorsFiles(paths.values())
        for name, file in places.items():
            if name not in tensors.entries:
                raise InvalidInputError(f"{paths[file]}: tensor {name} is missing; {index.name} expects it there")
        return tensors


def _parts_of(file: str) -> list[str]:
    """The names of all the files of a GGUF model, from that of any."""
    if (found := _SPLIT.fullmatch(file)) is None:
        return [file]
    return [f"{found[1]}-{index:05}-of-{found[2]}.gguf" for index in range(1, max(int(found[2]), 1) + 1)]


def has_all_shards(index: Path) -> bool:
    return all((index.parent / file).exists() for file in weight_map(index).values())
