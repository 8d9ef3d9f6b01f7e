"""gpt-oss, whose experts are stacked MXFP4 tensors."""

from ..mxfp4 import from_mxfp4
from ..producer import LayerFormat, Producer

PRODUCER = Producer("mxfp4", lambda _: LayerFormat(from_mxfp4, ("blocks", "scales")), ("blocks",), ("scales",))
