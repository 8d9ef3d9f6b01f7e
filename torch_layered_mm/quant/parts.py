"""The parts of a quantized tensor, and what can be done to them without decoding a value."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import InvalidInputError
from ..integers import block_count, cdiv
from ..torch_private import is_tracing
from .dtypes import wide
from .operand import Operand
from .packing import pack, unpack
from .part_table import OPERAND_PARTS, PARTS, WORD_PARTS
from .scheme import Scheme
from .storage import check_storage
from .windows import Window, broadcast, slab_size, whole, windows


def other_dim(dim: int) -> int:
    """Of the last two dimensions, -1 and -2."""
    return -1 if dim == -2 else -2


def refusal(what: str) -> InvalidInputError:
    return InvalidInputError(f"QuantizedTensor: {what}; call dequantize() first to get a dense tensor")


class Parts(NamedTuple):
    """Every part has the tensor's own order of axes. `k_dim`, -1 or -2, is the axis that the scheme calls K."""

    tensors: Mapping[str, Tensor]  # those that are present, by their names in `PARTS`
    scheme: Scheme
    k_dim: int
    # In a view: the parts that also serve values outside it, and whether its parts had to be copied.
    shared: frozenset[str] = frozenset()
    is_snapshot: bool = False

    @property
    def codes(self) -> Tensor:
        return self.tensors["codes"]

    @property
    def scale(self) -> Tensor:
        return self.tensors["scale"]

    @property
    def zero(self) -> Tensor | None:
        return self.tensors.get("zero")

    @property
    def global_scale(self) -> Tensor | None:
        return self.tensors.get("global_scale")

    @property
    def order(self) -> Tensor | None:
        return self.tensors.get("order")

    @property
    def rank(self) -> int:
        return self.codes.dim()

    @property
    def k_axis(self) -> int:
        return self.rank + self.k_dim

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size * self.covers("codes", axis) for axis, size in enumerate(self.codes.shape))

    @property
    def blocks(self) -> tuple[int, ...]:
        """The block along each of the tensor's axes."""
        return self._swap(self.scheme.blocks(max(self.rank, 2)))[-self.rank :]

    @property
    def operand(self) -> Operand:
        """What a kernel reads of it."""
        others = {name: self.tensors[name] for name in OPERAND_PARTS[1:] if name in self.tensors}
        return Operand(self.codes, str(self.scheme), others)

    @property
    def packed_axis(self) -> int:
        return self.rank + (other_dim(self.k_dim) if self.scheme.mn else self.k_dim)

    def per_unit(self, axis: int) -> int:
        """The fewest positions of an axis that fill whole words."""
        return self.scheme.format.per_unit(self.codes.dtype) if axis == self.packed_axis else 1

    def _swap(self, sizes: Sequence[int]) -> tuple[int, ...]:
        return tuple(sizes) if self.k_dim == -1 else (*sizes[:-2], sizes[-1], sizes[-2])

    def with_blocks(self, blocks: Sequence[int]) -> "Parts":
        """Changes the scheme's blocks alone."""
        block = self._swap((1, *blocks) if len(blocks) == 1 else blocks)
        while len(block) > 2 and block[0] == 1:
            block = block[1:]
        if block == self.scheme.block:
            return self
        return self._replace(scheme=dataclasses.replace(self.scheme, block=block, preset=None))

    def with_block(self, axis: int, block: int) -> "Parts":
        return self.with_blocks((*self.blocks[:axis], block, *self.blocks[axis + 1 :]))

    def with_tensors(self, **changed: Tensor | None) -> "Parts":
        """None removes a part."""
        merged = {**self.tensors, **changed}
        return self._replace(tensors={name: part for name in PARTS if (part := merged.get(name)) is not None})

    def map(self, function: Callable[[Tensor], Tensor]) -> "Parts":
        """Applies a function to every tensor."""
        return self._replace(tensors={name: function(part) for name, part in self.tensors.items()})

    def map_axes(self, function: Callable[[str, Tensor], Tensor]) -> "Parts":
        """Applies a function to each part that has the tensor's axes, with its name, at the tensor's rank."""
        return self.with_tensors(
            **{name: function(name, self.lift(x)) for name, x in self.tensors.items() if _has_axes(name, x)}
        )

    def lift(self, part: Tensor) -> Tensor:
        return part if part.dim() == self.rank else part[(None,) * (self.rank - part.dim())]

    def transposed(self) -> "Parts":
        return self.map_axes(lambda _, part: part.mT)._replace(k_dim=other_dim(self.k_dim))

    def narrowed(self, axis: int, start: int, stop: int) -> "Parts":
        """Views of a range of an axis. The cuts lie between blocks and between words."""
        size, block, per_word = self.shape[axis], self.blocks[axis], self.per_unit(axis)
        if start == 0 and stop == size:
            return self
        if axis == self.k_axis and self.order is not None:
            raise refusal("K is stored in an order of its own, so it can't be cut")
        for cut in (start, stop):
            if cut % per_word or (block and cut % block and cut != size):
                unit = f"word of {per_word} values" if cut % per_word else f"group of {block}"
                raise refusal(f"a cut at {cut} along dim {axis} splits a {unit} of {self.scheme}")

        cut_parts = set()

        def narrow(name: str, part: Tensor) -> Tensor:
            unit = self.covers(name, axis)
            if not unit or (part.shape[axis] == 1 and PARTS[name].is_factor and (start < stop or size > unit)):
                return part
            if part.stride(axis):
                cut_parts.add(name)
            first, last = cdiv(start, unit), cdiv(stop, unit)
            return part.narrow(axis, first, last - first)

        result = self.map_axes(narrow)._sharing(self.tensors.keys() - cut_parts)
        return result.with_exact_scale() if start == stop else result

    def selected(self, axis: int, index: int) -> "Parts":
        """Views of one position of an axis along which nothing is packed, without that axis."""
        own = set()

        def select(name: str, part: Tensor) -> Tensor:
            unit = self.covers(name, axis)
            if unit == 1 and part.shape[axis] > 1 and part.stride(axis):
                own.add(name)
            return part.select(axis, index // unit if part.shape[axis] > 1 else 0)

        result = self.map_axes(select)
        result = result._sharing(self.tensors.keys() - own) if self.shape[axis] > 1 else result
        blocks = self.blocks[:axis] + self.blocks[axis + 1 :]
        return (result._replace(k_dim=-1) if self.rank == 2 else result).with_blocks(blocks)

    def _sharing(self, names: Iterable[str]) -> "Parts":
        return self._replace(shared=self.shared.union(names))

    def covers(self, name: str, axis: int) -> int:
        """How many positions of an axis one element of a part covers, or 0 for all."""
        if PARTS[name].covers == "word":
            return self.scheme.format.per_word(self.codes.dtype, name) if axis == self.packed_axis else 1
        return self.blocks[axis] if PARTS[name].covers == "block" else int(axis != self.k_axis)

    def extents(self, name: str, shape: Sequence[int]) -> list[int]:
        """The sizes of a part, when it isn't broadcast, for values of this shape."""
        return [block_count(size, self.covers(name, axis)) for axis, size in enumerate(shape)]

    def with_exact_scale(self) -> "Parts":
        """Scales may broadcast along batch axes only."""
        matrix = self.extents("scale", self.shape)[-2:]
        scale = self.lift(self.scale)
        return self.with_tensors(scale=scale.expand(*scale.shape[:-2], *matrix))

    def refined(self, axis: int) -> "Parts":
        """The same values, with a scale for each position of an axis."""
        size, block = self.shape[axis], self.blocks[axis]
        if block == 1:
            return self

        def repeat(name: str, part: Tensor) -> Tensor:
            if PARTS[name].covers != "block" or part.shape[axis] == 1:
                return part
            return part.index_select(axis, torch.arange(size, device=part.device) // block)

        return self.map_axes(repeat).with_block(axis, 1).with_exact_scale()

    def gathered(self, axis: int, index: Tensor) -> "Parts":
        """A copy of some stored positions of an axis. The codes stay narrow, but blocks along the axis fall apart."""
        planes, store, block = self.scheme.format.planes, self.codes.dtype, self.blocks[axis]
        assert not (self.scheme.format.sub and axis == self.packed_axis), "so would the runs of a sub-scale"

        def gather(name: str, part: Tensor) -> Tensor:
            unit = self.covers(name, axis)
            if name in planes and unit > 1:
                return pack(unpack(part, planes[name], axis).index_select(axis, index), planes[name], axis, store)
            if name in WORD_PARTS or part.shape[axis] > 1:
                return part.index_select(axis, index if unit == 1 else index // unit)
            is_spelled_out = unit and not PARTS[name].broadcasts
            return part.index_select(axis, torch.zeros_like(index)) if is_spelled_out else part.clone()

        return self.map_axes(gather).with_own_scalars().with_block(axis, min(block, 1))

    def with_own_scalars(self) -> "Parts":
        """Copies the parts that `map_axes` leaves alone."""
        return self.with_tensors(**{name: x.clone() for name, x in self.tensors.items() if not _has_axes(name, x)})

    def rebatched(self, reshape: Callable[[Tensor], Tensor]) -> "Parts":
        """Applies a function that rearranges the batch axes and leaves the last two alone."""
        parts, batch = self, self.shape[:-2]
        for axis in range(len(batch)):
            parts = parts.refined(axis)
        result = parts.map_axes(lambda _, part: reshape(part.expand(*batch, *part.shape[-2:])))
        result = result._replace(scheme=parts.with_blocks(parts.blocks[-2:]).scheme)
        if is_tracing() or all(map(shares_memory, self.tensors.values(), result.tensors.values())):
            return result
        return result.map(torch.clone)._replace(is_snapshot=True)  # or a write to the base would reach half of it

    def in_fast_layout(self) -> "Parts":
        """Codes contiguous along the packed axis, and scales and zeros along the free one, as the kernels like."""

        def arrange(name: str, part: Tensor) -> Tensor:
            along_k = name in WORD_PARTS and not self.scheme.mn
            return part.contiguous() if self.rank == 1 or along_k == (self.k_dim == -1) else part.mT.contiguous().mT

        return self.map_axes(arrange)

    def dense(self, dtype: torch.dtype) -> Tensor:
        """The values, computed in float32 or better and rounded once."""
        for name, part in self.tensors.items():
            check_storage(name, part)
        if self.k_dim == -2:
            return self.transposed().dense(dtype).mT.contiguous()
        if self.rank == 1:
            return self.map_axes(lambda _, part: part[None]).dense(dtype)[0]
        exact = wide(dtype, self.scale.dtype)
        if is_tracing() or self.codes.is_meta:  # sizes may be symbolic, and nothing is allocated
            result = self.values(exact, whole(self.shape)).to(dtype).contiguous()
        else:
            result = self.codes.new_empty(self.shape, dtype=dtype)
            for window in windows(self.shape, slab_size(result.device), self.blocks):
                result[window] = self.values(exact, window)
        return result if self.order is None else result.index_select(-1, self.order.argsort())

    def values(self, dtype: torch.dtype, window: Window) -> Tensor:
        """A window of the stored values of a (*batch, free, K) tensor."""
        values = self.operand.at_rank(self.rank).dequantize(dtype, window)
        if self.global_scale is None:
            return values
        factor = self.lift(self.global_scale)
        return values.mul_(factor[broadcast(window, factor.shape)])


def _has_axes(name: str, part: Tensor) -> bool:
    return part.dim() > 0 and PARTS[name].covers != "position"


def shares_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()


def same_values(first: Tensor | None, second: Tensor | None) -> bool:
    """False where the values are unknown."""
    if first is second:
        return True
    if first is None or second is None or first.is_meta or is_tracing():
        return False
    has_floats = first.is_floating_point() or second.is_floating_point()
    dtype = wide(first.dtype, second.dtype) if has_floats else torch.int64  # MPS has no float64
    return first.shape == second.shape and torch.equal(first.to(dtype), second.to(dtype))
