"""A lean loop for greedy and sampled text, which `generate` runs as its `custom_generate`."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import EosTokenCriteria, GenerationMixin, MaxLengthCriteria, StoppingCriteriaList

from ..torch_private import has_hooks
from .decoding import Decoder, Token

MAX_LOOKAHEAD = 768  # positions that a cache gets room for before they are needed
_OWN_LOOP = (
    "return_dict_in_generate", "output_attentions", "output_hidden_states", "cache_implementation",
    "prefill_chunk_size", "is_assistant", "token_healing", "guidance_scale",
)  # fmt: skip
_UNDERSTOOD = {
    "inputs",
    "input_ids",
    "attention_mask",
    "streamer",
    "logits_processor",
    "stopping_criteria",
}


def generate(decoder: Decoder, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Anything unusual keeps transformers' own loop, whose calls of the model replay too."""
    if len(args) <= 1 and _is_usual(decoder, kwargs):
        kwargs["custom_generate"] = functools.partial(_loop, decoder, kwargs.get("streamer"))
    return original(*args, **kwargs)


def _is_usual(decoder: Decoder, kwargs: dict[str, Any]) -> bool:
    model: Any = decoder.replayer.module
    prepares = getattr(model.prepare_inputs_for_generation, "__func__", None)
    if (
        prepares is not GenerationMixin.prepare_inputs_for_generation
        or type(model).generate is not GenerationMixin.generate
    ):
        return False
    if (
        model.config.is_encoder_decoder
        or has_hooks(model)
        or model.device.type != "cpu"
        or (torch.distributed.is_available() and torch.distributed.is_initialized())
    ):
        return False
    config = copy.copy(model.generation_config)
    given = vars(kwargs.get("generation_config") or config)
    options = {
        name: x for name, x in (*given.items(), *kwargs.items()) if x is not None and name != "generation_config"
    }
    if not options.keys() <= {*vars(config), *given, *_UNDERSTOOD}:
        return False
    vars(config).update(options)
    is_plain = config.use_cache is not False and not any(getattr(config, name, None) for name in _OWN_LOOP)
    # Someone may have wrapped it since, and `wraps` copies attributes.
    is_ours = getattr(model.forward, "replays", None) is decoder and not hasattr(model.forward.__wrapped__, "replays")
    return (
        is_ours
        and is_plain
        and "position_ids" in decoder.parameters
        and config.get_generation_mode() in ("greedy_search", "sample")
    )


def _loop(
    decoder: Decoder, streamer: Any, model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any,
    generation_config: Any, **inputs: Any,
) -> Tensor:  # fmt: skip
    limit = min((x.max_length for x in stopping_criteria if type(x) is MaxLengthCriteria), default=2**62)
    ends = {end for x in stopping_criteria if type(x) is EosTokenCriteria for end in x.eos_token_id.flatten().tolist()}
    others = StoppingCriteriaList(x for x in stopping_criteria if type(x) not in (MaxLengthCriteria, EosTokenCriteria))
    pads = any(hasattr(x, "eos_token_id") for x in stopping_criteria)
    pad = int(generation_config._pad_token_tensor) if pads else 0
    # Between two tokens, only code of the caller's could change the model.
    steps = _Steps(decoder, inputs, limit, checks=streamer is not None or bool(others or logits_processor))
    text, is_open, logits = input_ids.numpy(), np.ones(len(input_ids), bool), steps.prompt(input_ids)
    while True:
        scores = logits[:, -1].float()
        if logits_processor:
            scores = logits_processor(torch.from_numpy(text), scores)
        if generation_config.do_sample:
            tokens = torch.multinomial(scores.softmax(-1), 1).numpy()[:, 0]
        else:
            tokens = scores.numpy().argmax(-1)  # in a tenth of PyTorch's time
        tokens = np.where(is_open, tokens, pad) if pads else tokens
        text = np.concatenate((text, tokens[:, None]), 1)
        if streamer is not None:
            streamer.put(torch.from_numpy(tokens))
        is_open &= [token not in ends for token in tokens.tolist()]
        if others:
            is_open &= ~others(torch.from_numpy(text), None).numpy()
        if text.shape[1] >= limit or not is_open.any():
            break
        logits = steps.next(tokens)
    if streamer is not None:
        streamer.end()
    return torch.from_numpy(text).clone()


class _Steps:
    """The model's calls. While a tape serves, its arguments stay where they are, and only their values change."""

    def __init__(self, decoder: Decoder, inputs: dict[str, Any], limit: int, checks: bool) -> None:
        self._decoder, self._limit, self._checks = decoder, limit, checks
        self._inputs: dict[str, Any] = {name: x for name, x in inputs.items() if x is not None} | {"return_dict": True}
        self._mask = self._inputs.pop("attention_mask", None)
        self._name = "cache" if "cache" in inputs else "past_key_values"
        self._last = Token(None)

    def prompt(self, tokens: Tensor) -> Tensor:
        positions, mask = self._inputs.pop("position_ids", None), self._mask
        if positions is None:
            positions = (
                torch.arange(tokens.shape[1])[None] if mask is None else (mask.long().cumsum(-1) - 1).clamp(min=0)
            )
        self._length, self._tokens = tokens.shape[1], torch.zeros(len(tokens), 1, dtype=torch.int64)
        self._positions = positions[:, -1:].clone(memory_format=torch.contiguous_format)
        self._counted = [self._positions.numpy()]
        result = self._decoder.replayer.module(
            input_ids=tokens, attention_mask=mask, position_ids=positions, **self._inputs
        )
        self._inputs[self._name] = result[self._name]
        if "cache_position" in self._decoder.parameters:
            self._inputs["cache_position"] = torch.tensor([self._length - 1])
            self._counted.append(self._inputs["cache_position"].numpy())
        self._next_tokens = self._tokens.numpy()[:, 0]
        return result.logits

    def next(self, tokens: np.ndarray) -> Tensor:
        self._next_tokens[:], self._length = tokens, self._length + 1
        for counter in self._counted:
            counter += 1
        _, again, stand_in = self._last
        if again is not None:
            if not stand_in.is_full and (not self._checks or again.is_valid()):
                for result in again():
                    stand_in.advance()
                    return result.logits
            stand_in.show_in(self._inputs[self._name])
        mask = self._mask
        mask = mask if mask is None else torch.nn.functional.pad(mask, (0, self._length - mask.shape[1]), value=1)
        inputs = self._inputs | {"input_ids": self._tokens, "attention_mask": mask, "position_ids": self._positions}
        self._last = self._decoder.token(inputs, min(self._limit, self._length + MAX_LOOKAHEAD))
        return self._last.result.logits
