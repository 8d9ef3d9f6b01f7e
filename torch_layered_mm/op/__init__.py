"""`torch.ops.layered.mm`, and what PyTorch needs to know about it. Importing this package registers it.

It may import `backends`.
"""

from . import aot_inductor, autocast, flops, sharding, vmap  # noqa: F401
from .front import mm
from .gradients import autograd  # noqa: F401
from .late import after_import

after_import("torch.utils.flop_counter", flops.register)
after_import("torch.distributed.tensor", sharding.register)

__all__ = ["mm"]
