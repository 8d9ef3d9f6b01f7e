"""`QuantizedTensor` and `quantize`. Importing this package registers what the tensor can do."""

from . import operations  # noqa: F401
from .products import unwrap as unwrap
from .quantization import quantize
from .subclass import QuantizedTensor

__all__ = ["QuantizedTensor", "quantize"]
