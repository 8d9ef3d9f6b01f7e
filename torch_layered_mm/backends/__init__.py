"""Where a product is computed: the CPU's kernels or PyTorch's operations, compiled Triton kernels, or Triton's interpreter."""

from .choice import backend, current_backend
from .dispatch import execute, quantize_rows, run

__all__ = ["backend", "current_backend", "execute", "quantize_rows", "run"]
