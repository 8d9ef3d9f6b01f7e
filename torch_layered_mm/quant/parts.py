"""The parts of a quantized tensor, and what can be done to them without decoding a value."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InvalidInputError
from ..integers import block_count, cdiv
from ..torch_private import is_tracing
from .dtypes import wide
from .operand import Operand
from .packing import pack, unpack
from .scheme import Scheme
from .windows import Window, broadcast, slab_size, whole, windows

# What one element of each part covers: a word of values, a scale's block, all of a row's K, or one position of K.
COVERS = {"codes": "word", "scale": "block", "zero": "block", "global_scale": "row", "order": "position"}
PART_NAMES = tuple(COVERS)
FACTORS = tuple(name for name in COVERS if COVERS[name] in ("block", "row"))  # these may broadcast, and be trained


def other_dim(dim: int) -> int:
    """Of the last two dimensions, -1 and -2."""
    return -1 if dim == -2 else -2


def refusal(what: str) -> InvalidInputError:
    return InvalidInputError(f"QuantizedTensor: {what}; call dequantize() first to get a dense tensor")


class Parts(NamedTuple):
    """Every part has the tensor's own order of axes. `k_dim`, -1 or -2, is the axis that the scheme calls K."""

    codes: Tensor
    scale: Tensor
    zero: Tensor | None
    global_scale: Tensor | None
    order: Tensor | None
    scheme: Scheme
    k_dim: int
    # In a view: the parts that also serve values outside it, and whether its parts had to be copied.
    shared: frozenset[str] = frozenset()
    is_snapshot: bool = False

    @property
    def rank(self) -> int:
        return self.codes.dim()

    @property
    def k_axis(self) -> int:
        return self.rank + self.k_dim

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size * self.per_word(axis) for axis, size in enumerate(self.codes.shape))

    @property
    def blocks(self) -> tuple[int, ...]:
        """The block along each of the tensor's axes."""
        return self._swap(self.scheme.blocks(max(self.rank, 2)))[-self.rank :]

    @property
    def operand(self) -> Operand:
        """What the operator takes of it."""
        return Operand(self.codes, self.scale, self.zero, str(self.scheme))

    def per_word(self, axis: int) -> int:
        packed = self.rank + (other_dim(self.k_dim) if self.scheme.mn else self.k_dim)
        return self.scheme.num_quants(self.codes.dtype) if axis == packed else 1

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

    def tensors(self) -> dict[str, Tensor]:
        """Those that are present, by name."""
        return {name: part for name in PART_NAMES if (part := getattr(self, name)) is not None}

    def map(self, function: Callable[[Tensor], Tensor]) -> "Parts":
        """Applies a function to every tensor."""
        mapped: dict[str, Any] = {name: function(part) for name, part in self.tensors().items()}
        return self._replace(**mapped)

    def map_axes(self, function: Callable[[str, Tensor], Tensor]) -> "Parts":
        """Applies a function to each part that has the tensor's axes, with its name, at the tensor's rank."""
        shaped = {name: part for name, part in self.tensors().items() if part is not self.order and part.dim() > 0}
        mapped: dict[str, Any] = {name: function(name, self.lift(part)) for name, part in shaped.items()}
        return self._replace(**mapped)

    def lift(self, part: Tensor) -> Tensor:
        return part if part.dim() == self.rank else part[(None,) * (self.rank - part.dim())]

    def transposed(self) -> "Parts":
        return self.map_axes(lambda _, part: part.mT)._replace(k_dim=other_dim(self.k_dim))

    def narrowed(self, axis: int, start: int, stop: int) -> "Parts":
        """Views of a range of an axis. The cuts lie between blocks and between words."""
        size, block, per_word = self.shape[axis], self.blocks[axis], self.per_word(axis)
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
            unit = self.unit(name, axis)
            if not unit or (part.shape[axis] == 1 and name in FACTORS and (start < stop or size > unit)):
                return part
            if part.stride(axis):
                cut_parts.add(name)
            first, last = cdiv(start, unit), cdiv(stop, unit)
            return part.narrow(axis, first, last - first)

        result = self.map_axes(narrow)._sharing(self.tensors().keys() - cut_parts)
        return result.with_exact_scale() if start == stop else result

    def selected(self, axis: int, index: int) -> "Parts":
        """Views of one position of an axis along which nothing is packed, without that axis."""
        own = set()

        def select(name: str, part: Tensor) -> Tensor:
            unit = self.unit(name, axis)
            if unit == 1 and part.shape[axis] > 1 and part.stride(axis):
                own.add(name)
            return part.select(axis, index // unit if part.shape[axis] > 1 else 0)

        result = self.map_axes(select)
        result = result._sharing(self.tensors().keys() - own) if self.shape[axis] > 1 else result
        blocks = self.blocks[:axis] + self.blocks[axis + 1 :]
        return (result._replace(k_dim=-1) if self.rank == 2 else result).with_blocks(blocks)

    def _sharing(self, names: Iterable[str]) -> "Parts":
        return self._replace(shared=self.shared.union(names))

    def unit(self, name: str, axis: int) -> int:
        """How many positions of an axis one element of a part covers, or 0 for all."""
        units = {"word": self.per_word(axis), "block": self.blocks[axis], "row": int(axis != self.k_axis)}
        return units[COVERS[name]]

    def extents(self, name: str, shape: Sequence[int]) -> list[int]:
        """The sizes of a part, when it isn't broadcast, for values of this shape."""
        return [block_count(size, self.unit(name, axis)) for axis, size in enumerate(shape)]

    def with_exact_scale(self) -> "Parts":
        """Scales may broadcast along batch axes only."""
        matrix = self.extents("scale", self.shape)[-2:]
        scale = self.lift(self.scale)
        return self._replace(scale=scale.expand(*scale.shape[:-2], *matrix))

    def refined(self, axis: int) -> "Parts":
        """The same values, with a scale for each position of an axis."""
        size, block = self.shape[axis], self.blocks[axis]
        if block == 1:
            return self

        def repeat(name: str, part: Tensor) -> Tensor:
            if COVERS[name] != "block" or part.shape[axis] == 1:
                return part
            return part.index_select(axis, torch.arange(size, device=part.device) // block)

        return self.map_axes(repeat).with_block(axis, 1).with_exact_scale()

    def gathered(self, axis: int, index: Tensor) -> "Parts":
        """A copy of some stored positions of an axis. The codes stay narrow, but blocks along the axis fall apart."""
        bits, store, block = self.scheme.format.bits, self.codes.dtype, self.blocks[axis]

        def gather(name: str, part: Tensor) -> Tensor:
            unit = self.unit(name, axis)
            if name == "codes" and unit > 1:
                return pack(unpack(part, bits, axis).index_select(axis, index), bits, axis, store)
            if name == "codes" or part.shape[axis] > 1:
                return part.index_select(axis, index if unit == 1 else index // unit)
            return part.index_select(axis, torch.zeros_like(index)) if unit and name == "scale" else part.clone()

        return self.map_axes(gather).with_own_scalars().with_block(axis, min(block, 1))

    def with_own_scalars(self) -> "Parts":
        """Copies the parts that `map_axes` leaves alone."""
        return self.map(lambda part: part.clone() if part.dim() == 0 or part is self.order else part)

    def rebatched(self, reshape: Callable[[Tensor], Tensor]) -> "Parts":
        """Applies a function that rearranges the batch axes and leaves the last two alone."""
        parts, batch = self, self.shape[:-2]
        for axis in range(len(batch)):
            parts = parts.refined(axis)
        result = parts.map_axes(lambda _, part: reshape(part.expand(*batch, *part.shape[-2:])))
        result = result._replace(scheme=parts.with_blocks(parts.blocks[-2:]).scheme)
        if is_tracing() or all(map(shares_memory, self.tensors().values(), result.tensors().values())):
            return result
        return result.map(torch.clone)._replace(is_snapshot=True)  # or a write to the base would reach half of it

    def in_fast_layout(self) -> "Parts":
        """Codes contiguous along the packed axis, and scales and zeros along the free one, as the kernels like."""

        def arrange(name: str, part: Tensor) -> Tensor:
            along_k = name == "codes" and not self.scheme.mn
            return part.contiguous() if self.rank == 1 or along_k == (self.k_dim == -1) else part.mT.contiguous().mT

        return self.map_axes(arrange)

    def dense(self, dtype: torch.dtype) -> Tensor:
        """The values, computed in float32 or better and rounded once."""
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


def shares_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()


def same_values(first: Tensor | None, second: Tensor | None) -> bool:
    """False where the values are unknown."""
    if first is second:
        return True
    if first is None or second is None or first.is_meta or is_tracing():
        return False
    return first.shape == second.shape and torch.equal(first.double(), second.double())
