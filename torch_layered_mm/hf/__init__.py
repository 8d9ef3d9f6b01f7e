"""All that imports transformers. Importing this package registers the quantizer with it."""

import transformers.modeling_utils  # noqa: F401  First, since `wrappers.py` answers it by importing from this package

from .quantizer import LayeredConfig
from .quantizer import LayeredQuantizer as LayeredQuantizer  # pickled models name it here

__all__ = ["LayeredConfig"]
