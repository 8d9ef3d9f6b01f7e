"""Products in Triton kernels, on a card or in the interpreter. Only `kernels`, `runtime` and the timer import Triton."""
