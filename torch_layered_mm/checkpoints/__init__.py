"""Quantized checkpoints. `from_gguf` and `from_mxfp4` convert single tensors."""

from .formats import from_gguf as from_gguf
from .formats import from_mxfp4 as from_mxfp4
from .loader import load_pretrained

__all__ = ["load_pretrained"]
