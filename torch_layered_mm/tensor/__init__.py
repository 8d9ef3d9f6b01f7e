"""`QuantizedTensor` and `quantize`. Importing this package registers what the tensor can do. It may import `op`."""

import torch

from . import arithmetic, operations  # noqa: F401
from .quantization import quantize
from .subclass import QuantizedTensor

if torch.distributed.is_available():
    from . import distributed  # noqa: F401

__all__ = ["QuantizedTensor", "quantize"]
