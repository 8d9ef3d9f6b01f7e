"""A GGUF file's keys. One that nothing reads is refused, unless it is known to leave the result alone."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from ....checkpoints.gguf.files import GgufFiles
from ....checkpoints.settings import REQUIRED, Settings
from ....errors import InvalidInputError

Config = dict[str, Any]  # the fields of a transformers config

# They describe the file, its tokenizer, and how it was made. The last is a publisher's.
_DESCRIPTIONS = ("general.", "tokenizer.", "quantize.", "split.", "imatrix.", "training.", "mradermacher.")
_OF_NO_EFFECT = {
    # The tensors' shapes say the same, and are checked.
    "vocab_size", "expert_feed_forward_length", "expert_shared_feed_forward_length",
    # These models have no LayerNorm, and text has the same position in every section.
    "attention.layer_norm_epsilon", "rope.dimension_sections",
    # They matter only to a kind of scaling that reads them.
    "rope.scaling.finetuned", "rope.scaling.original_context_length", "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow", "rope.scaling.yarn_truncate",
    # llama.cpp reads it for Grok only.
    "rope.scaling.yarn_attn_factor",
}  # fmt: skip
# Features that the models lack, each with the values that turn it off.
_WHEN_OFF: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.rope_pattern": (True,),
    "attention.sliding_window": (0,),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_gating_func": (1,),  # softmax
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_weights_scale": (0, 1),
    "nextn_predict_layers": (0,),
    "pooling_type": (0, 1, 2, 3),  # the caller pools the hidden states. 4 is a reranker's head
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
    "rope.scaling.yarn_log_multiplier": (0,),
    "tensor_data_layout": ("Meta AI original pth",),
}


class Keys(Settings):
    """Those of one architecture, without its name. It remembers which were read."""

    def __init__(self, files: GgufFiles, architecture: str) -> None:
        prefix, values, where = f"{architecture}.", files.metadata, metadata_of(files).where
        if foreign := [key for key in values if not key.startswith((prefix, *_DESCRIPTIONS))]:
            raise _unknown(f"{where}.{foreign[0]}")
        own = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
        super().__init__(own, f"{where}.{architecture}")
        self.files, self._unread = files, own.keys() - _OF_NO_EFFECT

    def get(self, key: str, accepts: Callable[[Any], bool], expected: str, default: Any = REQUIRED) -> Any:
        self._unread.discard(key)
        return super().get(key, accepts, expected, default)

    def count(self, key: str, default: Any = REQUIRED, least: int = 1) -> int:
        def accepts(value: Any) -> bool:
            return type(_alike(value)) is int and least <= _alike(value) < 2**31

        return _alike(self.get(key, accepts, f"one count of {least} or more for all layers", default))

    def counts(self, key: str, layers: int, default: Any = REQUIRED) -> list[int]:
        def accepts(value: Any) -> bool:
            each = value if isinstance(value, list) else [value] * layers
            return len(each) == layers and all(type(x) is int and 0 < x < 2**31 for x in each)

        value = self.get(key, accepts, f"a count, or one for each of {layers} layers", default)
        return value if isinstance(value, list) else [value] * layers

    def flags(self, key: str, layers: int, period: Any = REQUIRED) -> list[bool]:
        """The key is a flag for each layer, or a period whose last layer has none. With 0, all have one."""

        def accepts(pattern: Any) -> bool:
            if isinstance(pattern, list):
                return len(pattern) == layers and set(pattern) <= {False, True}
            return type(pattern) is int and pattern >= 0

        pattern = self.get(key, accepts, f"a period, or {layers} flags", period)
        if isinstance(pattern, list):
            return [bool(flag) for flag in pattern]
        return [not pattern or (at + 1) % pattern > 0 for at in range(layers)]

    def number(self, key: str, default: Any = REQUIRED, may_be_zero: bool = False) -> float:
        def accepts(value: Any) -> bool:
            return type(value) in (int, float) and (0 < value < math.inf or (may_be_zero and value == 0))

        return self.get(key, accepts, "a positive number", default)

    def only(self, key: str, *allowed: Any) -> None:
        expected = f"{' or '.join(map(repr, allowed))}, as nothing else is supported"
        self.get(key, lambda value: _alike(value) in allowed, expected, None)

    def shape(self, name: str) -> tuple[int, ...]:
        """Of a tensor, for the sizes that no key gives."""
        if name not in self.files.entries:
            raise missing(self.files, name)
        return self.files.entries[name].shape

    def wrong(self, key: str, expected: str) -> InvalidInputError:
        return InvalidInputError(f"{self.where}.{key} is {self.values.get(key, 'missing')!s:.100}; expected {expected}")

    def refuse_the_rest(self, of_no_effect: Iterable[str]) -> None:
        for key in sorted(self._unread.difference(of_no_effect)):
            if key not in _WHEN_OFF:
                raise _unknown(f"{self.where}.{key}")
            self.only(key, *_WHEN_OFF[key])


def metadata_of(files: GgufFiles) -> Settings:
    return Settings(files.metadata, f"{files.where()}: metadata")


def missing(files: GgufFiles, name: str) -> InvalidInputError:
    return InvalidInputError(f"{files.where()}: tensor {name} is missing; its metadata expects it")


def _alike(value: Any) -> Any:
    """A list with one value for every layer stands for that value."""
    return value[0] if isinstance(value, list) and len(set(value)) == 1 else value


def _unknown(where: str) -> InvalidInputError:
    return InvalidInputError(f"{where} is not supported, and may change what the model computes; expected no such key")
