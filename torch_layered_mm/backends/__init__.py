"""Where a product is computed: on the CPU, in compiled Triton kernels, or in Triton's interpreter."""

from .choice import CPU_BACKENDS, backend, current_backend
from .dispatch import execute, find_prepared, quantize_rows

__all__ = ["CPU_BACKENDS", "backend", "current_backend", "execute", "find_prepared", "quantize_rows"]
