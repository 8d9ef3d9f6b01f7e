"""`layered::mm` and `gather_mm`, and what PyTorch needs to know about them. Importing this package registers them.

It may import `backends`.
"""

from . import aot_inductor, autocast, flops, sharding, vmap  # noqa: F401
from .front import gather_mm, mm
from .gradients import autograd, grouped  # noqa: F401
from .late import after_import

after_import("torch.utils.flop_counter", flops.register)
after_import("torch.distributed.tensor", sharding.register)

__all__ = ["gather_mm", "mm"]
