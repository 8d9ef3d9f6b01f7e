"""FP8 with block scales, as in DeepSeek and Qwen, or with one scale."""

import functools

from ..conversions import from_scaled
from ..producer import LayerFormat, Producer
from ..settings import Settings

_SCALES = ("weight_scale", "weight_scale_inv")  # vLLM's name, and DeepSeek's and transformers'. Both multiply


def _from_config(settings: Settings) -> LayerFormat:
    block = settings.block("weight_block_size", default=(0, 0))

    convert = functools.partial(from_scaled, block=block, floating=True)
    return LayerFormat(convert, ("weight", _SCALES[bool(block[0])]), aliases=_SCALES)


PRODUCER = Producer("fp8", _from_config, _SCALES, ("activation_scale",))
