"""Where a product is computed: on the CPU, in compiled Triton kernels, or in Triton's interpreter.

It holds the choice of backend and the one cache of prepared calls, and may import `cpu`, `gpu` and `plan.problem`.
"""

from .choice import CPU_BACKENDS, backend, current_backend
from .dispatch import execute, find_prepared
from .encoding import quantize_rows
from .grouped import execute_grouped, outer_sums

__all__ = [
    "CPU_BACKENDS",
    "backend",
    "current_backend",
    "execute",
    "execute_grouped",
    "find_prepared",
    "outer_sums",
    "quantize_rows",
]
