"""Other libraries' quantized tensors, and our own stored format. It may import `tensor`, and knows no model."""

from .gguf import from_gguf
from .mxfp4 import from_mxfp4

__all__ = ["from_gguf", "from_mxfp4"]
