"""Text that a model writes itself: for `calibration="self"`, and for a decoder whose input is not given."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, LogitsProcessorList

from ..calibrating.inputs import Input, inputs_of, is_self
from ..calibrating.layers import blaming_calibration
from ..calibrating.outputs import drawn
from ..integers import cdiv
from ..progress import with_bar

ROWS, LENGTH = 96, 64  # many short rows are more varied than few long ones
MIN_CACHE_BYTES = 16 << 20
# Whatever the model's own settings are. The processor below has drawn the token, which greedy decoding then takes.
_PLAIN: dict[str, Any] = {
    "do_sample": False, "num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1.0, "use_cache": True,
    "no_repeat_ngram_size": 0, "return_dict_in_generate": False, "eos_token_id": None, "forced_eos_token_id": None,
    "max_length": None, "min_length": 0, "min_new_tokens": None, "disable_compile": True,
}  # fmt: skip


def sampler_of(calibration: Any, model: Any, seed: int, progress: bool | None) -> Callable[[], list[Input]]:
    """For a model that can generate."""
    given = [] if is_self(calibration) and model.main_input_name == "input_ids" else inputs_of(calibration, model)

    def sample() -> list[Input]:
        inputs = given or inputs_of(own_text(model, seed, progress), model)
        return with_decoder_inputs(model, inputs, seed, progress) if model.config.is_encoder_decoder else inputs

    return sample


def own_text(model: Any, seed: int, progress: bool | None) -> Tensor:
    """Rows of token ids. Half of them start at the model's first token if it has one, and the others anywhere."""
    config, generator = model.config.get_text_config(decoder=True), torch.Generator().manual_seed(seed)
    has_encoder = model.config.is_encoder_decoder
    if has_encoder:  # its decoder writes about a few frequent words, whose ids are low, and that is the encoder's text
        first = (config.vocab_size ** torch.rand(ROWS, 6, generator=generator, device="cpu").sqrt()).long() - 1
    else:
        first = torch.randint(config.vocab_size, (ROWS, 1), generator=generator, device="cpu")
        if isinstance(start := getattr(config, "bos_token_id", None), int) and 0 <= start < config.vocab_size:
            first[::2] = start
    batches = first.to(model.device).split(_rows_at_once(model))
    calls = [{"input_ids": _as_prompts(model, x) if has_encoder else x} for x in batches]
    calls = [call | {"attention_mask": torch.ones_like(call["input_ids"])} for call in calls]
    text = torch.cat([_sampled(model, call, generator) for call in with_bar(calls, "Sampling", "batch", progress)])
    return _as_prompts(model, text[:, 1:]) if has_encoder else text


def _ends_of(model: Any) -> list[int]:
    ends, count = model.generation_config.eos_token_id, model.config.get_text_config(decoder=True).vocab_size
    return [end for end in ([ends] if isinstance(ends, int) else ends or ()) if end < count]


def _as_prompts(model: Any, rows: Tensor) -> Tensor:
    """An encoder's text ends with the end token."""
    return torch.cat([rows, rows.new_tensor(_ends_of(model)[:1]).expand(len(rows), -1)], 1)


def with_decoder_inputs(model: Any, inputs: Sequence[Input], seed: int, progress: bool | None) -> list[Input]:
    generator = torch.Generator().manual_seed(seed)

    def completed(each: Input) -> Input:
        if each.args or not {"decoder_input_ids", "decoder_inputs_embeds", "labels"}.isdisjoint(each.kwargs):
            return each
        return Input((), each.kwargs | {"decoder_input_ids": _sampled(model, each.kwargs, generator)})

    return [*map(completed, with_bar(inputs, "Sampling", "batch", progress))]


def _sampled(model: Any, kwargs: dict[str, Any], generator: torch.Generator) -> Tensor:
    def draw(_: Tensor, scores: Tensor) -> Tensor:
        if model.config.is_encoder_decoder:  # it has never seen what follows its end
            scores[:, _ends_of(model)] = -torch.inf
        return torch.full_like(scores, -torch.inf).scatter_(1, drawn(scores, generator), 0)

    config = model.config.get_text_config(decoder=True)
    limits = (getattr(config, name, None) for name in ("max_position_embeddings", "max_target_positions"))
    count = min([LENGTH, *(limit for limit in limits if isinstance(limit, int) and limit > 1)]) - 1
    processors = LogitsProcessorList([draw])
    # Whisper's own `generate` would cut off the tokens that its decoder starts with.
    with blaming_calibration():
        return GenerationMixin.generate(model, **kwargs, **_PLAIN, max_new_tokens=count, logits_processor=processors)


def _rows_at_once(model: Any) -> int:
    """The cache grows with the depth, so it stays within what the packed weights will take afterwards."""
    config = model.config.get_text_config(decoder=True)
    width, heads = getattr(config, "hidden_size", 4096), getattr(config, "num_attention_heads", None) or 1
    shared = getattr(config, "num_key_value_heads", None) or heads
    share = shared / heads if isinstance(shared, int) and isinstance(heads, int) else 1
    row = 2 * getattr(config, "num_hidden_layers", 32) * LENGTH * width * share
    most = max(model.num_parameters() / 2, MIN_CACHE_BYTES) / (row * model.dtype.itemsize)
    return cdiv(ROWS, cdiv(ROWS, max(int(most), 1)))
