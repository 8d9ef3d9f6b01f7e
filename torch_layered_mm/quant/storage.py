"""Whether a tensor still has its memory. Sharding and offloading free a storage under the views of it."""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from ..errors import InvalidInputError

DEVICES = ("cpu", "cuda", "mps", "xpu")  # others may keep their values where no storage shows them


def span(x: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if x.is_contiguous():  # as every empty tensor is
        return x.nbytes
    return (1 + sum([(size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)])) * x.itemsize


def check_storage(name: str, x: Any) -> None:
    """A view at an offset has an address even then, so reading it would end the process. What is no tensor passes."""
    if is_dynamo_compiling() or type(x) not in (Tensor, Parameter) or x.device.type not in DEVICES or x.is_nested:
        return
    try:
        has, needs = x.untyped_storage().nbytes(), x.storage_offset() * x.itemsize + span(x)
    except RuntimeError:  # it never had one: it is sparse, or a transform's wrapper
        return
    if has < needs and x.numel():
        raise InvalidInputError(
            f"{name} has no memory, as its storage was freed or cut to {has} bytes; expected the {needs} that it spans"
        )
