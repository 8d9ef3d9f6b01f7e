"""Other libraries' quantized tensors, and our own stored format. It may import `tensor`, and knows no model."""

from .gguf import from_gguf
from .mxfp4 import from_mxfp4
from .state_dicts import load_file, save_file

__all__ = ["from_gguf", "from_mxfp4", "load_file", "save_file"]
