"""What a layer allows the CPU kernels, beyond what the bare operator does."""

import torch
from torch import Tensor

from ..tensor import QuantizedTensor
from ..torch_private import local_tensor


def layer_strategy(x: Tensor, weight: Tensor, strategy: str | None) -> str | None:
    """Adds int16 for float32 rows beside a quantized weight, unless the layer's own strategy names a precision.

    It is decided at each call, as a weight may become dense, and so that no saved file holds it. Dynamo traces this.
    """
    is_packed = isinstance(weight, QuantizedTensor) or isinstance(local_tensor(weight), QuantizedTensor)
    if not is_packed or x.dtype != torch.float32 or not x.is_cpu:
        return strategy
    if strategy is None:
        return "auto:precision=int16"
    if "precision" in strategy.lower():
        return strategy
    return strategy + ("," if ":" in strategy else ":") + "precision=int16"
