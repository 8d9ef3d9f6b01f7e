"""What the readers of GGUF's tensor types share."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...quant.packing import pack


class Blocks:
    """Reads the same bytes of every block."""

    def __init__(self, data: Tensor) -> None:
        self.data = data

    def half(self, at: int) -> Tensor:
        return pack(self.data[:, at : at + 2], 8, store=torch.float16)

    def fields(self, start: int, stop: int, bits: int, run: int) -> Tensor:
        """In each run of bytes, the lowest field of them all comes first, and then the next."""
        runs = self.data[:, start:stop].unflatten(1, (-1, run))
        return torch.stack([runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)], 2).flatten(1)


class Read(NamedTuple):
    """Each has a row for each block."""

    codes: Tensor  # a byte for each
    scale: Tensor
    offset: Tensor | None = None  # is subtracted after the scale
    factor: Tensor | None = None  # with two levels, the scale's small integers
    of_offset: Tensor | None = None
    zero: Tensor | None = None  # in place of an offset


class Kind(NamedTuple):
    values: int  # in a block
    size: int  # its bytes
    scheme: str
    read: Callable[[Blocks], Read]
