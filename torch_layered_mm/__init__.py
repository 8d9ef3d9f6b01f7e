"""One matmul operator, `torch.ops.layered.mm`, for dense and quantized operands. Importing the package registers it."""

from .backends import backend
from .checkpoints import load_pretrained
from .errors import InvalidConfigError, InvalidInputError, LayeredError, LineSizeError, UnavailableError
from .nn import Linear, fuse_swiglu, quantize_model
from .op import mm
from .plan.strategy import Strategy
from .quant.scheme import Scheme
from .tensor import QuantizedTensor, quantize
from .tools import VirtualInput, VirtualOutput, explain, launch_kernel_virtual, tune, warmup
from .version import __version__

__all__ = [
    "InvalidConfigError",
    "InvalidInputError",
    "LayeredError",
    "LineSizeError",
    "Linear",
    "QuantizedTensor",
    "Scheme",
    "Strategy",
    "UnavailableError",
    "VirtualInput",
    "VirtualOutput",
    "__version__",
    "backend",
    "explain",
    "fuse_swiglu",
    "launch_kernel_virtual",
    "load_pretrained",
    "mm",
    "quantize",
    "quantize_model",
    "tune",
    "warmup",
]
