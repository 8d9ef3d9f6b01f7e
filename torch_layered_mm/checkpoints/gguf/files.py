"""The tensors and the metadata of a GGUF file, or of the files that one was split into."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import InvalidInputError, UnavailableError
from ..files import Entry, Files
from .blocks import KINDS

FLOAT_KINDS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class GgufFiles(Files):
    """In `metadata`, a long array's length stands in its place."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._spans: dict[str, tuple[int, int]] = {}  # each tensor's offset and bytes
        super().__init__(paths)
        if (count := self.metadata.get("split.count") or 1) != len(self.paths):
            raise InvalidInputError(
                f"{self.where()} is split into {count} files; expected them all, "
                f"named as in model-00001-of-{count:05}.gguf"
            )

    def read(self, name: str) -> Tensor:
        """Floats, or the bytes of each row."""
        (path, kind, shape), (offset, nbytes) = self.entries[name], self._spans[name]
        data = torch.from_numpy(np.fromfile(path, np.uint8, nbytes, offset=offset))
        return data.view(FLOAT_KINDS.get(kind, torch.uint8)).view(*shape[:-1], -1)

    def _open(self, path: Path) -> tuple[dict[str, Any], dict[str, Entry]]:
        try:
            from gguf import GGUFReader
        except ImportError as error:
            raise UnavailableError(f"a GGUF file needs torch-layered-mm[transformers]: {error}") from error
        try:
            reader = GGUFReader(path)
            metadata = {key: x.contents() if len(x.data) == 1 else len(x.data) for key, x in reader.fields.items()}
        except (OSError, ValueError, IndexError, KeyError, OverflowError) as error:
            raise InvalidInputError(
                f"{path} is truncated or damaged, or has a type that the gguf package doesn't know: {error}"
            ) from None
        if reader.byte_order != "I":
            raise InvalidInputError(f"{path} has the other byte order; expected this machine's")
        entries = {}
        for tensor in reader.tensors:
            kind, shape = tensor.tensor_type.name, tuple(reversed(tensor.shape.tolist()))
            if (kind not in KINDS and kind not in FLOAT_KINDS) or not math.prod(shape):
                raise InvalidInputError(
                    f"{path}: tensor {tensor.name} is {kind} of shape {shape}; "
                    f"expected values of {', '.join([*FLOAT_KINDS, *KINDS])}"
                )
            entries[tensor.name] = Entry(path, kind, shape)
            self._spans[tensor.name] = int(tensor.data_offset), int(tensor.n_bytes)
        return metadata, entries
