"""Products on the CPU: generated vector kernels, or PyTorch's operations where no kernel applies.

`compiler.py` and `kernels/` need llvmlite, and are imported when the first kernel is planned.
"""
