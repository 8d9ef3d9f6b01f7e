"""Quantization schemes, and their encoding and decoding in plain PyTorch."""
