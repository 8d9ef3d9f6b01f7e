"""The tape's own kernels. Like a product's, each takes one array of int64 and returns 0, or else leaves its step to
PyTorch. Sizes and strides are in the array, so a new length compiles nothing.
"""
