"""Products on the CPU: generated vector kernels, or PyTorch's operations where no kernel applies.

    planner.py     chooses between the two, and configures the kernel
    binding.py     a plan as a function of tensors
    grouped.py     the same for a grouped product
    encoding.py    the same for the kernel that quantizes activations
    explaining.py  a plan in words
    compiler.py    LLVM: the processor's features, and machine code from `kernels/`
    reference.py   the product in PyTorch's operations

`compiler.py` and `kernels/` need llvmlite, and are imported when the first kernel is planned.
It may import `call` and `plan.problem`.
"""

from .binding import prepare
from .encoding import prepare_encoder
from .explaining import explain
from .grouped import prepare_grouped

__all__ = ["explain", "prepare", "prepare_encoder", "prepare_grouped"]
