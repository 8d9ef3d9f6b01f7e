"""Layers on the operator, and the functions that put them into a model."""

from .convert import quantize_model
from .linear import Linear
from .swiglu import fuse_swiglu

__all__ = ["Linear", "fuse_swiglu", "quantize_model"]
