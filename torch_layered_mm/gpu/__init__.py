"""Products in Triton kernels, on a card or in the interpreter. Planning and explaining them needs no Triton."""
