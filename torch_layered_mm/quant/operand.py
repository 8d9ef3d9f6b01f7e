"""`Operand`: one side of a product, and its decoding in PyTorch operations."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..integers import cdiv
from ..torch_private import is_in_onnx_export
from . import portable
from .part_table import PARTS
from .scales import as_stored, decode_scale, sub_factors
from .scheme import Scheme
from .windows import Runs, Window, whole


class Operand(NamedTuple):
    """A dense one has only `data`. The methods that speak of axes take the parts as (*batch, free, K), at one rank."""

    data: Tensor  # the values, or the codes
    scheme_text: str | None = None  # as the operator takes the scheme, and a tracer can follow it
    others: Mapping[str, Tensor] = {}  # the parts besides the codes, by their names

    @property
    def scheme(self) -> Scheme | None:
        return None if self.scheme_text is None else Scheme.parse(self.scheme_text)

    @property
    def is_dense(self) -> bool:
        return self.scheme_text is None

    @property
    def parts(self) -> dict[str, Tensor]:
        return {"codes": self.data, **self.others}

    def map(self, function: Callable[[Tensor], Tensor]) -> "Operand":
        return Operand(function(self.data), self.scheme_text, {name: function(x) for name, x in self.others.items()})

    def at_rank(self, rank: int) -> "Operand":
        """Views with leading dimensions of 1. Inductor 2.11 can expand a 0-D constant, but not unsqueeze it."""
        return self.map(lambda x: x[(None,) * (rank - x.dim())] if x.dim() else x.expand((1,) * rank))

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values."""
        shape = list(self.data.shape)
        if scheme := self.scheme:
            shape[scheme.packed_dim] *= scheme.num_quants(self.data.dtype)
        return tuple(shape)

    def transposed(self) -> "Operand":
        """Views of the same data, with the free axis as the one to contract."""
        scheme = self.scheme
        return self.map(lambda part: part.mT)._replace(scheme_text=str(scheme.transposed()) if scheme else None)

    def with_own_rows(self) -> "Operand":
        """With contiguous parts, each of which has a row for every row. It is not packed along the rows."""
        rows, scheme = self.data.shape[:-1], self.scheme
        if scheme is None:
            return Operand(self.data.contiguous())

        def for_each_row(name: str, part: Tensor) -> Tensor:
            part = part[(None,) * (len(rows) + 1 - part.dim())]
            for axis, block in enumerate(scheme.blocks(len(rows) + 1)[: len(rows)]):
                if PARTS[name].covers == "block" and block > 1 and part.shape[axis] > 1:
                    part = part.repeat_interleave(block, axis).narrow(axis, 0, rows[axis])
            return part.expand(*rows, -1).contiguous()

        others = {name: for_each_row(name, part) for name, part in self.others.items()}
        return Operand(self.data.contiguous(), str(Scheme(scheme.value, (1, scheme.block[-1]))), others)

    def matrix(self, index: int) -> "Operand":
        """Views of one matrix of an operand with one batch axis."""
        if (scheme := self.scheme) is None:
            return Operand(self.data[index])
        places = {"word": index, "block": index // block if (block := scheme.blocks(3)[0]) else 0}
        others = {name: x[places[PARTS[name].covers] if len(x) > 1 else 0] for name, x in self.others.items()}
        return Operand(self.data[index], str(Scheme(scheme.value, scheme.block[-2:], scheme.mn)), others)

    def dequantize(self, dtype: torch.dtype, window: Window | None = None) -> Tensor:
        """The values as a new tensor, computed in `dtype`: of the whole operand, or of any window of it."""
        scheme = self.scheme
        assert scheme is not None
        if is_in_onnx_export():
            return portable.dequantize(self.parts, scheme, dtype)[window or ...]
        window = window or whole(self.shape)
        values = _decode_codes(self.parts, scheme, dtype, window)
        if values.numel() == 0:
            return values
        runs, offsets = Runs(window, scheme.blocks(self.data.dim())), None
        split = runs.split(values)
        zero = runs.select(self.others["zero"]).to(dtype) if "zero" in self.others else None
        if scheme.format.sub:  # the products of small integers are exact, so there is one rounding, as in ggml
            sub_runs = Runs(window, scheme.by_sub_blocks().blocks(self.data.dim()))
            factor, of_zero = sub_factors(sub_runs.select(self.others["sub_scale"]), dtype)
            sub_runs.split(values).mul_(factor)
            if of_zero is not None and zero is not None:
                sub_runs.split(offsets := torch.empty_like(values)).copy_(of_zero)
                runs.split(offsets).mul_(zero)
        elif zero is not None:
            split.sub_(zero)
        split.mul_(decode_scale(runs.select(as_stored(self.others["scale"])), dtype))
        return values if offsets is None else values.sub_(offsets)


def _decode_codes(parts: Mapping[str, Tensor], scheme: Scheme, dtype: torch.dtype, window: Window) -> Tensor:
    format, store, dim = scheme.format, parts["codes"].dtype, parts["codes"].dim() + scheme.packed_dim
    unit, span, planes = format.per_unit(store), window[dim], {}
    for plane in format.planes:
        words = unit // format.per_word(store, plane)
        units = slice(span.start // unit * words, cdiv(span.stop, unit) * words)
        planes[plane] = parts[plane][(*window[:dim], units, *window[dim + 1 :])]
    values, length = format.decode(format.unpack(planes, dim), dim, dtype), span.stop - span.start
    return values if values.shape[dim] == length else values.narrow(dim, span.start % unit, length)
