"""Layers on the operator, and putting them into a model. It may import `tensor`, and never `hf`."""

from .linear import Linear

__all__ = ["Linear"]
