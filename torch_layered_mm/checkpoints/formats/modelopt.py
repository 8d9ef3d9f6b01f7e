"""NVFP4 from NVIDIA's ModelOpt."""

import functools

from ..conversions import from_nvfp4
from ..producer import LayerFormat, Producer
from ..settings import Settings


def _from_config(settings: Settings) -> LayerFormat:
    settings.choice("quant_algo", "nvfp4", "w4a16_nvfp4")
    settings.choice("group_size", 16, default=16)
    return LayerFormat(functools.partial(from_nvfp4, divides=False), ("weight", "weight_scale", "weight_scale_2"))


PRODUCER = Producer(
    "modelopt",
    _from_config,
    ("weight_scale", "weight_scale_2"),
    side_file="hf_quant_config.json",
    side_key="quantization",
)
