"""Other libraries' quantized tensors, and our own stored format. It may import `tensor`, and knows no model."""

from .formats.mxfp4 import from_mxfp4
from .gguf.blocks import from_gguf
from .state_dicts import load_file, save_file

__all__ = ["from_gguf", "from_mxfp4", "load_file", "save_file"]
