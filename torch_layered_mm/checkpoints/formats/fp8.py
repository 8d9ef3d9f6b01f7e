"""FP8 with block scales, as in DeepSeek and Qwen, or with one scale."""

import functools

from ..conversions import from_scaled
from ..producer import LayerFormat, Producer
from ..settings import Settings


def _from_config(settings: Settings) -> LayerFormat:
    block = settings.block("weight_block_size", default=(0, 0))
    convert = functools.partial(from_scaled, block=block, floating=True)
    return LayerFormat(convert, ("weight", "weight_scale_inv" if block[0] else "weight_scale"))


PRODUCER = Producer("fp8", _from_config, ("weight_scale", "weight_scale_inv"))
