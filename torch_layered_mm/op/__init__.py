"""`torch.ops.layered.mm`, and what PyTorch needs to know about it. Importing this package registers it."""

from . import aot_inductor, autocast, autograd, flops, sharding, vmap  # noqa: F401
from .front import mm
from .late import after_import

after_import("torch.utils.flop_counter", flops.register)
after_import("torch.distributed.tensor", sharding.register)

__all__ = ["mm"]
