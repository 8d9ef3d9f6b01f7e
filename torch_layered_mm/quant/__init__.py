"""Formats, schemes, and encoding and decoding in plain PyTorch. It imports no other package of ours."""
