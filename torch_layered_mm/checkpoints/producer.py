"""What a producer of checkpoints gives the loader."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Protocol

from ..tensor.subclass import QuantizedTensor
from .settings import Settings


class LayerFormat(NamedTuple):
    """`convert` takes the tensors in order, with None for an optional one that is absent, and then `dtype=`."""

    convert: Callable[..., QuantizedTensor]
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()  # the names that producers have for one of its tensors
    activations: dict[str, Any] | None = None  # how its input was meant to be quantized, as compressed-tensors says it


class FormatOf(Protocol):
    def __call__(self, *names: str, kind: str = "Linear") -> LayerFormat:
        """For a layer with these names, in the files and in the model, and of this class."""


class Method(NamedTuple):
    """How one checkpoint is quantized."""

    format_of: FormatOf
    ignored: Collection[str] = ()  # the layers that the config says are dense
    kv_cache_scheme: dict[str, Any] | None = None


class Producer(NamedTuple):
    name: str  # its `quant_method`
    from_config: Callable[[Settings], LayerFormat | FormatOf]  # for all layers, or by name
    marks: tuple[str, ...]  # the suffixes of tensors that only a quantized layer has
    suffixes: tuple[str, ...] = ()  # of its layers' other tensors, besides those that start with "weight"
    unnamed_by: str | None = None  # a key that identifies its configs from before `quant_method`
    side_file: str | None = None  # held its config before `quantization_config` did
    side_key: str | None = None  # where in that file, if not at the top
