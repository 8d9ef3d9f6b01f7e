"""One matmul operator, `torch.ops.layered.mm`, for dense and quantized operands. Importing the package registers it."""

from . import checkpoints, exporting, native, wrappers  # noqa: F401
from .backends import backend
from .call.strategy import Strategy
from .errors import InvalidConfigError, InvalidInputError, LayeredError, LineSizeError, UnavailableError
from .explaining import explain
from .gpu.virtual import VirtualInput, VirtualOutput
from .models import dequantize_model, export_pretrained, fuse_swiglu, load_pretrained, quantize_model, replay
from .nn import Linear
from .op import gather_mm, mm
from .quant.scheme import Scheme
from .tensor import QuantizedTensor, quantize
from .tuning.tuner import tune
from .tuning.warming import warmup
from .version import __version__
from .virtual import launch_kernel_virtual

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
    "dequantize_model",
    "explain",
    "export_pretrained",
    "fuse_swiglu",
    "gather_mm",
    "launch_kernel_virtual",
    "load_pretrained",
    "mm",
    "quantize",
    "quantize_model",
    "replay",
    "tune",
    "warmup",
]
