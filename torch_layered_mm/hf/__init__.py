"""All that imports transformers. Importing this package registers the quantizer with it."""

from .quantizer import LayeredConfig
from .quantizer import LayeredQuantizer as LayeredQuantizer  # pickled models name it here

__all__ = ["LayeredConfig"]
