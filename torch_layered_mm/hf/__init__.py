"""All that imports transformers. Importing this package registers the quantizer with it, and wraps some methods."""

from . import wrappers  # noqa: F401
from .quantizer import LayeredConfig
from .quantizer import LayeredQuantizer as LayeredQuantizer  # pickled models name it here

__all__ = ["LayeredConfig"]
