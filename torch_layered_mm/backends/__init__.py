"""Where a product is computed: PyTorch operations on the CPU, compiled Triton kernels, or Triton's interpreter."""

from .choice import backend, current_backend
from .dispatch import execute, quantize_rows

__all__ = ["backend", "current_backend", "execute", "quantize_rows"]
