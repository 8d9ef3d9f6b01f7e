"""compressed-tensors, in both directions."""

from .reading import PRODUCER as PRODUCER
