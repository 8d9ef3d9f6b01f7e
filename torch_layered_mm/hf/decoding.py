"""Replays the calls of a transformers model that add one token to a `DynamicCache`."""

import copy
import inspect
import weakref
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import EncoderDecoderCache

from ..replaying.replayer import Again, Replayer
from .growing_cache import StandIn, can_stand_in_for

_CACHES = ("cache", "past_key_values")
MAX_DIFFERENCE = 0.1  # of the outputs' norm. Rounded activations stay far below it, and a wrong position is far above


class Token(NamedTuple):
    """One token's call, as the replayer got it."""

    result: Any
    again: Again | None = None
    stand_in: Any = None


class Decoder:
    def __init__(self, replayer: Replayer) -> None:
        model: Any = replayer.module
        self.replayer, self._model = replayer, model
        self._prefix = "decoder_" if model.config.is_encoder_decoder else ""
        self.parameters = [*inspect.signature(model.forward).parameters]
        self._stand_ins: weakref.WeakKeyDictionary[Any, StandIn] = weakref.WeakKeyDictionary()
        self._verdicts: weakref.WeakKeyDictionary[Any, dict[Any, str]] = weakref.WeakKeyDictionary()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not any(kwargs.get(name) is not None for name in _CACHES) or len(args) > 1:
            return self.replayer(*args, **kwargs)
        return self.token(dict(zip(self.parameters, args, strict=False), **kwargs)).result

    def token(self, kwargs: dict[str, Any], expected: int = 0) -> Token:
        replayer, name = self.replayer, next(name for name in _CACHES if kwargs.get(name) is not None)
        if isinstance(state := replayer.state(), str):
            return Token(replayer.eagerly(state, (), kwargs))
        whole = kwargs[name]
        cache = whole.self_attention_cache if type(whole) is EncoderDecoderCache else whole
        stand_in = self._stand_ins.get(cache) if getattr(cache, "layers", None) else None
        is_current = stand_in is not None and stand_in.continues(cache)
        if not (is_current or can_stand_in_for(cache)) or not self._is_one_token(kwargs, cache):
            return Token(replayer.call(state, (), kwargs)[0])

        kind = frozenset(key for key, value in kwargs.items() if value is not None)
        verdict = self._verdicts.setdefault(state, {}).get(kind)
        if verdict:
            return Token(replayer.eagerly(verdict, (), kwargs))
        if stand_in is None or not is_current:
            stand_in = self._stand_ins[cache] = StandIn(cache, expected)
        fixed = self._fixed(kwargs, name, stand_in)
        if verdict is None:
            return Token(self._first(state, kind, kwargs, fixed))
        result, again = replayer.call(state, (), fixed)
        stand_in.advance()
        stand_in.show_in(cache)
        return Token(_with_cache(result, fixed[name], whole), again, stand_in)

    def _is_one_token(self, kwargs: dict[str, Any], cache: Any) -> bool:
        config, prefix = self._model.config, self._prefix
        tokens = next(
            (x for x in map(kwargs.get, (f"{prefix}input_ids", f"{prefix}inputs_embeds")) if x is not None), None
        )
        if not isinstance(tokens, Tensor) or tokens.shape[:2] != (len(cache.layers[0].keys), 1):
            return False
        mask = kwargs.get(f"{prefix}attention_mask")
        if mask is not None and (
            not isinstance(mask, Tensor) or mask.shape != (len(tokens), cache.get_seq_length() + 1)
        ):
            return False
        wants_attentions = kwargs.get("output_attentions") or config.output_attentions  # they would be too wide
        return not wants_attentions and kwargs.get("use_cache") is not False and not self._model.training

    def _fixed(self, kwargs: dict[str, Any], name: str, stand_in: StandIn) -> dict[str, Any]:
        fixed: dict[str, Any] = kwargs | {name: stand_in.cache}
        if type(kwargs[name]) is EncoderDecoderCache:
            fixed[name] = copy.copy(kwargs[name])
            fixed[name].self_attention_cache = stand_in.cache
        if (mask := kwargs.get(key := f"{self._prefix}attention_mask")) is not None:
            fixed[key] = F.pad(mask, (0, stand_in.width - mask.shape[1]), value=1)  # causality hides what is to come
        if "cache_position" in self.parameters and kwargs.get("cache_position") is None:
            fixed["cache_position"] = torch.tensor([stand_in.length], device="cpu")
        for key, x in fixed.items():  # a slice of a growing tensor has other strides each time
            if type(x) is Tensor and x.dim() in (1, 2) and x.shape[-1] == 1:
                fixed[key] = x.view(-1).view(x.shape) if x.is_contiguous() else x.contiguous()
        return fixed

    def _first(self, state: Any, kind: Any, kwargs: dict[str, Any], fixed: dict[str, Any]) -> Any:
        """Models read their caches in many ways, so the stand-in must first prove itself beside the real one."""
        try:
            with torch.random.fork_rng(devices=()):
                trial = self.replayer.eager(**fixed)[0].float()
        except Exception:  # whatever is wrong with the arguments themselves, the real call says
            trial = None
        result = self.replayer.eagerly("it was the first of its kind", (), kwargs)
        want = result[0].float()
        agrees = (
            trial is not None and trial.shape == want.shape and (trial - want).norm() <= MAX_DIFFERENCE * want.norm()
        )
        self._verdicts[state][kind] = "" if agrees else "the model can't use a cache of a fixed size"
        return result


def _with_cache(result: Any, stand_in: Any, cache: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(cache if x is stand_in else x for x in result)
    for key in [key for key, x in result.items() if x is stand_in]:
        result[key] = cache
    return result
