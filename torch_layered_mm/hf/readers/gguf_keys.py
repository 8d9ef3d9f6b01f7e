"""A GGUF file's keys. One that nothing reads is refused, unless it is known to leave the result alone."""

import math
from collections.abc import Callable
from typing import Any

from ...checkpoints.settings import REQUIRED, Settings
from ...errors import InvalidInputError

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
}  # fmt: skip
# Features that the models lack, each with the values that turn it off.
_WHEN_OFF: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.rope_pattern": (True,),
    "attention.sliding_window": (0,),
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
    "rope.scaling.yarn_attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
    "rope.scaling.yarn_log_multiplier": (0,),
    "tensor_data_layout": ("Meta AI original pth",),
}


class Keys(Settings):
    """Those of one architecture, without its name. It remembers which were read."""

    def __init__(self, metadata: Settings, architecture: str) -> None:
        prefix, values = f"{architecture}.", metadata.values
        if foreign := [key for key in values if not key.startswith((prefix, *_DESCRIPTIONS))]:
            raise _unknown(f"{metadata.where}.{foreign[0]}")
        own = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
        super().__init__(own, f"{metadata.where}.{architecture}")
        self.architecture, self._unread = architecture, own.keys() - _OF_NO_EFFECT

    def get(self, key: str, accepts: Callable[[Any], bool], expected: str, default: Any = REQUIRED) -> Any:
        self._unread.discard(key)
        return super().get(key, accepts, expected, default)

    def count(self, key: str, default: Any = REQUIRED, least: int = 1) -> int:
        def accepts(value: Any) -> bool:
            return type(_alike(value)) is int and least <= _alike(value) < 2**31

        return _alike(self.get(key, accepts, f"one count of {least} or more for all layers", default))

    def number(self, key: str, default: Any = REQUIRED, may_be_zero: bool = False) -> float:
        def accepts(value: Any) -> bool:
            return type(value) in (int, float) and (0 < value < math.inf or (may_be_zero and value == 0))

        return self.get(key, accepts, "a positive number", default)

    def only(self, key: str, *allowed: Any) -> None:
        expected = f"{' or '.join(map(repr, allowed))}, as nothing else is supported"
        self.get(key, lambda value: _alike(value) in allowed, expected, None)

    def refuse_the_rest(self) -> None:
        for key in sorted(self._unread):
            if key not in _WHEN_OFF:
                raise _unknown(f"{self.where}.{key}")
            self.only(key, *_WHEN_OFF[key])


def _alike(value: Any) -> Any:
    """A list with one value for every layer stands for that value."""
    return value[0] if isinstance(value, list) and len(set(value)) == 1 else value


def _unknown(where: str) -> InvalidInputError:
    return InvalidInputError(f"{where} is not supported, and may change what the model computes; expected no such key")
