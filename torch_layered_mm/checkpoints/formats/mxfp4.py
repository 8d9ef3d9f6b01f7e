"""gpt-oss, whose experts are stacked MXFP4 tensors."""

import torch
from torch import Tensor

from ...quant.dtypes import E8M0
from ...tensor.subclass import QuantizedTensor
from ..conversions import build, expect
from ..producer import LayerFormat, Producer


def from_mxfp4(blocks: Tensor, scales: Tensor, *, dtype: torch.dtype = torch.bfloat16) -> QuantizedTensor:
    """An `mxfp4` tensor of shape (..., N, K).

    Args:
        blocks: the codes, as uint8 of shape (..., N, K / 32, 16).
        scales: E8M0, of shape (..., N, K / 32).
        dtype: of the values that the result stands for.
    """
    shape = expect("blocks", blocks, (torch.uint8,), (*[None] * max(getattr(blocks, "ndim", 0) - 1, 2), 16))
    expect("scales", scales, E8M0, shape[:-1])
    return build("mxfp4", dtype, codes=blocks.flatten(-2), scale=scales)


PRODUCER = Producer("mxfp4", lambda _: LayerFormat(from_mxfp4, ("blocks", "scales")), ("blocks",), ("scales",))
