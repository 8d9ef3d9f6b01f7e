"""One matmul operator, `torch.ops.layered.mm`, for dense and quantized operands."""

from .backends import backend
from .errors import InvalidConfigError, InvalidInputError, LayeredError, LineSizeError, UnavailableError
from .plan.strategy import Strategy
from .quant.scheme import Scheme
from .version import __version__

# isort: split
from .op import *
from .tensor import *
from .nn import *
from .checkpoints import *
