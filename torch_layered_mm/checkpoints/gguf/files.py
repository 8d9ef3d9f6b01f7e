"""The tensors and the metadata of a GGUF file, or of the files that one was split into."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import InvalidInputError, UnavailableError
from ...integers import cdiv
from ..files import Entry, Files
from .blocks import KINDS

FLOAT_KINDS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class GgufFiles(Files):
    def __init__(self, paths: Iterable[Path]) -> None:
        self._spans: dict[str, tuple[int, int]] = {}  # each tensor's offset and bytes
        super().__init__(paths)
        if (count := self.metadata.get("split.count") or 1) != len(self.paths):
            raise InvalidInputError(
                f"{self.where()} is split into {count} files; expected them all, "
                f"named as in model-00001-of-{count:05}.gguf"
            )
        if (count := self.metadata.get("split.tensors.count", len(self.entries))) != len(self.entries):
            raise InvalidInputError(f"{self.where()} holds {len(self.entries)} tensors; its metadata expects {count}")

    def read(self, name: str) -> Tensor:
        """Floats, or the bytes of each row."""
        (path, kind, shape), (offset, nbytes) = self.entries[name], self._spans[name]
        data = torch.from_numpy(np.fromfile(path, np.uint8, nbytes, offset=offset))
        if len(data) != nbytes:
            raise InvalidInputError(f"{path} has been cut short since it was opened, and lacks tensor {name}")
        return data.view(FLOAT_KINDS.get(kind, torch.uint8)).view(*shape[:-1], -1)

    def _open(self, path: Path) -> tuple[dict[str, Any], dict[str, Entry]]:
        try:
            from .header import read_header
        except ImportError as error:
            raise UnavailableError(f"a GGUF file needs torch-layered-mm[transformers]: {error}") from error
        metadata, header = read_header(path)
        entries, offset, alignment = {}, int(header.data_offset), int(header.alignment)
        for tensor in header.tensors:
            kind, shape = tensor.tensor_type.name, tuple(reversed(tensor.shape.tolist()))
            if (kind not in KINDS and kind not in FLOAT_KINDS) or not shape or not math.prod(shape):
                raise InvalidInputError(
                    f"{path}: tensor {tensor.name} is {kind} of shape {shape}; "
                    f"expected values of {', '.join([*FLOAT_KINDS, *KINDS])}"
                )
            if tensor.data_offset != offset:  # each follows the last, so a wrong type or size shows here too
                raise InvalidInputError(
                    f"{path} is damaged: tensor {tensor.name} starts at byte {tensor.data_offset}; "
                    f"expected {offset}, where the one before it ends"
                )
            entries[tensor.name], self._spans[tensor.name] = Entry(path, kind, shape), (offset, tensor.n_bytes)
            offset += cdiv(tensor.n_bytes, alignment) * alignment
        return metadata, entries
