"""Sends a call to its backend."""

from torch import Tensor

from ..errors import UnavailableError
from ..plan.call import Call
from ..plan.checks import check
from .choice import current_backend


def execute(*tensors: Tensor | None, **options: object) -> Tensor:
    """The operator's implementation on every device. It takes the schema's arguments."""
    call = Call(*tensors, **options)
    if current_backend() != "auto" or not call.lhs.is_cpu:
        raise UnavailableError("the kernels are not built yet")
    from . import cpu

    return cpu.run(call, check(call))
