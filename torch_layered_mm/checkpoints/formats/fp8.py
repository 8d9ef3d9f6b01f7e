"""FP8 with block scales, as in DeepSeek and Qwen, or with one scale."""

import torch
from torch import Tensor

from ...errors import InvalidInputError
from ...tensor.subclass import QuantizedTensor
from ..conversions import from_scaled
from ..producer import LayerFormat, Producer
from ..settings import Settings

_SCALES = ("weight_scale", "weight_scale_inv")  # vLLM's name, and DeepSeek's and transformers'. Both multiply


def _from_config(settings: Settings) -> LayerFormat:
    block = settings.block("weight_block_size", default=(0, 0))

    def convert(weight: Tensor, *scales: Tensor | None, dtype: torch.dtype) -> QuantizedTensor:
        given = [scale for scale in scales if scale is not None]
        if len(given) != 1:
            raise InvalidInputError(f"{' or '.join(_SCALES)} is missing, or both are there; expected one")
        return from_scaled(weight, given[0], block=block, floating=True, dtype=dtype)

    return LayerFormat(convert, ("weight",), _SCALES)


PRODUCER = Producer("fp8", _from_config, _SCALES, ("activation_scale",))
