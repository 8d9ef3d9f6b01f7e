"""Where a product is computed: on the CPU, in compiled Triton kernels, or in Triton's interpreter."""

from .choice import backend, current_backend
from .dispatch import execute, quantize_rows, run

__all__ = ["backend", "current_backend", "execute", "quantize_rows", "run"]
