"""`Operand`: one side of a product, and its decoding in PyTorch operations."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..integers import cdiv
from .dtypes import E8M0
from .scales import decode_scale
from .scheme import Scheme
from .windows import Runs, Window, whole

OPERAND_PARTS = ("data", "scale", "zero")


class Operand(NamedTuple):
    """A dense one has only `data`. The methods that speak of axes take the parts as (*batch, free, K), at one rank."""

    data: Tensor
    scale: Tensor | None = None
    zero: Tensor | None = None
    spelling: str | None = None  # the scheme as text, which is how the operator takes it and a tracer can follow it

    @property
    def scheme(self) -> Scheme | None:
        return None if self.spelling is None else Scheme.parse(self.spelling)

    @property
    def is_dense(self) -> bool:
        return self.spelling is None

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self.data, self.scale, self.zero

    def map(self, function: Callable[[Tensor], Tensor]) -> "Operand":
        parts: list[Any] = [None if part is None else function(part) for part in self.tensors]
        return Operand(*parts, spelling=self.spelling)  # type: ignore[misc]

    def at_rank(self, rank: int) -> "Operand":
        """Views with leading dimensions of 1."""
        return self.map(lambda part: part[(None,) * (rank - part.dim())])

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values."""
        shape = list(self.data.shape)
        if scheme := self.scheme:
            shape[scheme.packed_dim] *= scheme.num_quants(self.data.dtype)
        return tuple(shape)

    def transposed(self) -> "Operand":
        """Views of the same data, with the free axis as the one to contract."""
        return self.map(lambda part: part.mT)._replace(spelling=str(self.scheme.transposed()) if self.scheme else None)

    def by_rows(self) -> "Operand":
        """With contiguous, aligned parts, and a scale and a zero for each row. It is not packed along the rows."""
        rows, scheme = self.data.shape[:-1], self.scheme
        if scheme is None:
            return Operand(_packed_tight(self.data))

        def for_each_row(part: Tensor | None) -> Tensor | None:
            if part is None:
                return None
            part = part[(None,) * (len(rows) + 1 - part.dim())]
            for axis, block in enumerate(scheme.blocks(len(rows) + 1)[: len(rows)]):
                if block > 1 and part.shape[axis] > 1:
                    part = part.repeat_interleave(block, axis).narrow(axis, 0, rows[axis])
            return _packed_tight(part.expand(*rows, -1))

        spelling = str(Scheme(scheme.value, (1, scheme.block[-1])))
        return Operand(_packed_tight(self.data), for_each_row(self.scale), for_each_row(self.zero), spelling)

    def matrix(self, index: int) -> "Operand":
        """Views of one matrix of an operand with one batch axis."""
        if (scheme := self.scheme) is None:
            return Operand(self.data[index])
        block = scheme.blocks(3)[0]
        factors = self.map(lambda part: part[index // block if block and len(part) > 1 else 0])
        return factors._replace(data=self.data[index], spelling=str(Scheme(scheme.value, scheme.block[-2:], scheme.mn)))

    def dequantize(self, dtype: torch.dtype, window: Window | None = None) -> Tensor:
        """(code - zero) * scale as a new tensor, computed in `dtype`: of the whole operand, or of any window of it."""
        scheme, scale = self.scheme, self.scale
        assert scheme is not None and scale is not None
        window = window or whole(self.shape)
        values = _decode_codes(self.data, scheme, dtype, window)
        if values.numel() == 0:
            return values
        runs = Runs(window, scheme.blocks(self.data.dim()))
        split = runs.split(values)
        if self.zero is not None:
            split.sub_(runs.select(self.zero).to(dtype))
        split.mul_(decode_scale(runs.select(scale.view(torch.uint8) if scale.dtype in E8M0 else scale), dtype))
        return values


def _packed_tight(part: Tensor) -> Tensor:
    is_tight = part.is_contiguous() and not part.data_ptr() & 15
    return part if is_tight else part.clone(memory_format=torch.contiguous_format)


def _decode_codes(codes: Tensor, scheme: Scheme, dtype: torch.dtype, window: Window) -> Tensor:
    dim = codes.dim() + scheme.packed_dim
    count, span = scheme.num_quants(codes.dtype), window[dim]
    words = slice(span.start // count, cdiv(span.stop, count))
    values = scheme.format.decode(codes[(*window[:dim], words, *window[dim + 1 :])], dim, dtype)
    length = span.stop - span.start
    return values if values.shape[dim] == length else values.narrow(dim, span.start % count, length)
