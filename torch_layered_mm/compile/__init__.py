"""`torch.compile(model, backend="layered")`: Inductor, with a pass that sends its products to the operator.

It may import `op`.
"""

from .inductor import LayeredPass, backend

__all__ = ["LayeredPass", "backend"]
