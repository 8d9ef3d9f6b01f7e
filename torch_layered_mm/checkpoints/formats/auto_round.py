"""Intel's AutoRound, whose own formats have GPTQ's or AWQ's tensors."""

import functools
from collections.abc import Callable

from ..conversions import bit_fields
from ..producer import FormatOf, LayerFormat, Producer
from ..settings import Settings
from . import awq, gptq

_PACKINGS: dict[str, Callable[[Settings], LayerFormat]] = {
    "auto_round:auto_gptq": functools.partial(gptq.layer_format, read_zeros=gptq.plus_one),
    "auto_round": functools.partial(gptq.layer_format, read_zeros=bit_fields),
    "auto_round:gptqmodel": functools.partial(gptq.layer_format, read_zeros=bit_fields),
    "auto_round:auto_awq": awq.layer_format,
}


def _from_config(settings: Settings) -> FormatOf:
    packing = settings.choice("packing_format", *_PACKINGS, default="auto_round:auto_gptq")
    extra = settings.child("extra_config", {})
    patterns = {text: extra.pattern(text) for text in extra.values}

    def format_of(*names: str, kind: str = "") -> LayerFormat:
        matches = (text for text, pattern in patterns.items() if not _is_name(text) and any(map(pattern.search, names)))
        key = next((name for name in names if name in patterns), None) or next(matches, None)
        own = settings if key is None else settings.overridden(extra.child(key, {}))
        own.choice("data_type", "int", "int_sym", "int_asym", default="int")
        return _PACKINGS[packing](own)

    return format_of


def _is_name(text: str) -> bool:
    return text.replace(".", "_").isidentifier() and "." in text


PRODUCER = Producer("auto-round", _from_config, ("qweight", "qzeros"), ("scales", "g_idx"))
