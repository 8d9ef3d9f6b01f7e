"""All that knows transformers. Importing this package imports it, and registers the quantizer with it.

It may import `nn` and `checkpoints`.
"""

from .quantizer import LayeredConfig
from .quantizer import LayeredQuantizer as LayeredQuantizer  # pickled models name it here

__all__ = ["LayeredConfig"]
