"""Where a model that holds transformers' models is replayed."""

import functools
from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedModel

from ..replaying.handle import Replacements
from . import token_loop
from .decoding import Decoder


def entrances(module: nn.Module) -> Iterator[nn.Module]:
    """The modules that a library calls itself: `generate` goes past a wrapper such as PEFT's, and to the encoder."""
    if not isinstance(module, PreTrainedModel):
        for child in module.children():
            yield from entrances(child)
        return
    yield module
    if module.config.is_encoder_decoder and module.can_generate():
        yield module.get_encoder()


def install(replacements: Replacements) -> None:
    model = replacements.module
    if not isinstance(model, PreTrainedModel):
        replacements.put("forward", replacements.replayer)
        return
    replacements.put("forward", decoder := Decoder(replacements.replayer))
    if model.can_generate():
        replacements.put("generate", functools.partial(token_loop.generate, decoder, replacements.original("generate")))
