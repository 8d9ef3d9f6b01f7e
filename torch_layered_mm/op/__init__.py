"""`torch.ops.layered.mm`, and what PyTorch needs to know about it. Importing this package registers it."""

from .front import mm

__all__ = ["mm"]
