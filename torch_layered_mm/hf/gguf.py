"""A GGUF file's tensors on their way into a model, still packed."""

import functools
import re
from typing import Any

import torch
from torch import Tensor

from ..checkpoints.gguf import KINDS, from_gguf
from ..checkpoints.gguf_files import GgufFiles
from ..errors import InvalidInputError
from .experts import joined
from .gguf_config import ROPE_TENSORS
from .source import Lazy, Source

_STACKS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}


class Gguf(Source):
    def __init__(self, files: GgufFiles) -> None:
        super().__init__(files.where)
        self.files, self.architecture = files, files.metadata["general.architecture"]

    def prepare(self, model: Any) -> None:
        import gguf

        super().prepare(model)
        architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture)
        names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
        entries, left = self.files.entries, set(self.files.entries) - set(ROPE_TENSORS)
        for key in (key for key in self.shapes if key not in model.all_tied_weights_keys):
            stored = self._stacks_for(key) or [names.get_name(key, (".weight", ".bias")) or key]
            for name in stored:
                self._check(
                    name,
                    (
                        *self.shapes[key][:-2],
                        *(size // len(stored) for size in self.shapes[key][-2:-1]),
                        self.shapes[key][-1],
                    ),
                )
            left.difference_update(stored)
            if all(entries[name].kind in KINDS for name in stored) and self.can_stay_packed(key):
                self.element_sizes[key] = max(self._element_size(entries[name].kind) for name in stored)
            self.state_dict[key] = Lazy(functools.partial(self._weight, key, stored))
        for name in sorted(left):
            raise InvalidInputError(
                f"{self.where([name])}: tensor {name} has no place in {type(model).__name__}; expected none"
            )

    def _element_size(self, kind: str) -> float:
        block = torch.zeros(1, KINDS[kind].size, dtype=torch.uint8, device="cpu")
        return from_gguf(block, kind, dtype=self.model.config.dtype).nbytes / KINDS[kind].values

    def _stacks_for(self, key: str) -> list[str]:
        found = re.search(r"layers\.(\d+)\.\w+\.experts\.(\w+)$", key)
        if found is None:
            return []
        whole = f"blk.{found[1]}.ffn_{found[2].removesuffix('_proj')}_exps.weight"
        return (
            [whole]
            if whole in self.files.entries
            else [f"blk.{found[1]}.ffn_{part}_exps.weight" for part in _STACKS[found[2]]]
        )

    def _check(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self.files.entries:
            raise InvalidInputError(f"{self.where()}: tensor {name} is missing; its metadata expects it")
        given = self.files.entries[name].shape
        if given != shape and (1, *given) != shape:  # ggml drops a leading 1
            raise InvalidInputError(
                f"{self.where([name])}: tensor {name} has shape {given}; its metadata expects {shape}"
            )

    def _weight(self, key: str, stored: list[str]) -> Tensor:
        pieces = [self._read(name, key) for name in stored]
        return pieces[0] if len(pieces) == 1 else joined(f"{self.where(stored)}: {key}", pieces)

    def _read(self, name: str, key: str) -> Tensor:
        data, kind, config = self.files.read(name), self.files.entries[name].kind, self.model.config
        data = data[None] if data.dim() < len(self.shapes[key]) else data
        if self.architecture == "llama" and (found := re.search(r"\.attn_([qk])\.", name)):
            # ggml's rotary pairs are neighbours, and transformers' are half a head apart.
            heads = config.num_attention_heads if found[1] == "q" else config.num_key_value_heads
            data = data.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)
        if kind in KINDS:
            packed = from_gguf(data, kind, dtype=config.dtype)
            if self.can_stay_packed(key):
                return packed
            data = packed.dequantize()
        is_offset = self.architecture.startswith("gemma") and name.endswith("norm.weight")  # which adds 1 as it runs
        return data.float() - 1 if is_offset else data.to(config.dtype) if data.dim() > 2 else data
