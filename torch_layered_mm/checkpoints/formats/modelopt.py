"""NVFP4 and FP8 from NVIDIA's ModelOpt."""

import functools

from ..conversions import from_nvfp4, from_scaled
from ..producer import LayerFormat, Producer
from ..settings import Settings

_FP8_BLOCKS = {"fp8": (0, 0), "fp8_per_channel_per_token": (1, 0)}


def _from_config(settings: Settings) -> LayerFormat:
    algorithm = settings.choice("quant_algo", "nvfp4", "w4a16_nvfp4", *_FP8_BLOCKS)
    if algorithm in _FP8_BLOCKS:
        convert = functools.partial(from_scaled, block=_FP8_BLOCKS[algorithm], floating=True)
        return LayerFormat(convert, ("weight", "weight_scale"))
    settings.choice("group_size", 16, default=16)
    return LayerFormat(functools.partial(from_nvfp4, divides=False), ("weight", "weight_scale", "weight_scale_2"))


_MARKS = ("weight_scale", "weight_scale_2")
PRODUCER = Producer("modelopt", _from_config, _MARKS, side_file="hf_quant_config.json", side_key="quantization")
