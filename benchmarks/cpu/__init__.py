"""The CPU report: the generated kernels beside ggml and PyTorch."""
