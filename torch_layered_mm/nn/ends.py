"""The ends of a transformers model, which have defaults of their own: its token embedding and its heads."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from ..quant.scheme import Scheme
from .libraries import is_pretrained

# Four bits here cost a small model as much as in all its blocks together. benchmarks/results/quality.md
# compares the 8-bit schemes.
VOCABULARY_SCHEME = Scheme.parse("int8-g32")


class Ends(NamedTuple):
    vocabulary: set[nn.Module]  # the token embeddings and the language heads
    task_heads: set[nn.Module]


def ends_of(model: nn.Module) -> Ends:
    """Of every transformers model inside it."""
    ends = Ends(set(), set())
    for inner in filter(is_pretrained, model.modules()):
        heads = _layers(inner, "get_output_embeddings", nn.Linear)
        ends.vocabulary.update(heads, _layers(inner, "get_input_embeddings", nn.Embedding))
        ends.task_heads.update(_task_heads(inner, bool(heads)))
    return Ends(ends.vocabulary, ends.task_heads - ends.vocabulary)


def _layers(model: Any, getter: str, kind: type[nn.Module]) -> list[nn.Module]:
    """The module may be a list of layers, or an adapter around one."""
    try:
        found = getattr(model, getter)()
    except (NotImplementedError, AttributeError):  # a model of images or sound, or a part of a model, may have none
        return []
    return [x for x in found.modules() if isinstance(x, kind)] if isinstance(found, nn.Module) else []


def _task_heads(model: Any, has_language_head: bool) -> Iterator[nn.Module]:
    """The linear layers that a class adds to its base model, outside any stack of blocks."""
    if model.base_model is model:
        return
    parts = [model.base_model, *(x for x in model.modules() if x is not model and is_pretrained(x))]
    inside = {module for part in parts for module in part.modules()}
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and module not in inside and not any(map(str.isdigit, name.split("."))):
            # Beside a language head, the wide layers lead up to it or join two models.
            if not has_language_head or module.out_features <= getattr(model.config, "num_labels", 2):
                yield module
