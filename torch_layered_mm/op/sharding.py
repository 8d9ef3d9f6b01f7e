"""DTensor's rules for the operator: it may be split along a batch dimension, M, N or K."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_private
from ..call.activations import sums_per_output
from ..call.call import KEYWORDS, SLOTS, Call
from ..call.checks import check
from ..quant.part_table import FACTORS, WORD_PARTS
from .library import MM

SplitAxis = int | str  # a batch dimension of the output, "m", "n" or "k"
_FREE = {"lhs": "m", "rhs": "n"}


class _Split(NamedTuple):
    """One way to share a call among the ranks of a mesh dimension."""

    axis: SplitAxis | None
    placements: list[Any]  # the output's, then those of the arguments that are given


def register() -> None:
    # The public `register_sharding` leaves string keywords out of its cache key, and would give a call with an
    # activation the partial sums of one without.
    info = torch_private.RuntimeSchemaInfo(static_argnum=2, static_kwargkey=list(KEYWORDS))
    torch_private.register_op_strategy(MM, _strategy, info)


def transposed_weight(weight: Tensor) -> Tensor:
    """`weight.t()`, which a DTensor made outside `inference_mode` refuses inside it while views are tracked."""
    if not hasattr(weight, "placements") or torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return weight.t()
    with torch_private.BelowAutograd():
        return weight.t()


def _strategy(schema: Any) -> Any:
    specs = [None if arg is None else arg.strategies[0].output_spec for arg in schema.args_schema]
    tensors: list[Any] = [None if spec is None else _stand_in(spec) for spec in specs]
    call = Call.of(*tensors, **schema.kwargs_schema)
    rules = _Rules(call)
    splits = [split for axis in (None, *rules.sizes) if (split := rules.split(axis)) is not None]

    mesh = schema.get_mesh_from_args()
    strategy = torch_private.expand_to_full_mesh_op_strategy(mesh, schema, [split.placements for split in splits])

    def divides_well(choice: Any) -> bool:
        ranks: dict[SplitAxis | None, int] = {}
        for dim in range(mesh.ndim):
            placements = [spec.placements[dim] for spec in (choice.output_specs, *choice.input_specs)]
            axis = next(split.axis for split in splits if split.placements == placements)
            ranks[axis] = ranks.get(axis, 1) * mesh.size(dim)
        return all(axis is None or rules.divides(axis, count) for axis, count in ranks.items())

    strategy.strategies = list(filter(divides_well, strategy.strategies))
    return strategy


def _stand_in(spec: Any) -> Tensor:
    return torch.empty(spec.shape, dtype=spec.tensor_meta.dtype, device="meta")


class _Rules:
    def __init__(self, call: Call) -> None:
        self.call, self.checked = call, check(call)
        batch = list(range(len(self.checked.batch)))
        m, n = ([free] if call.operand(side).data.dim() > 1 else [] for side, free in _FREE.items())
        # The axes of each argument. One of fewer dimensions has the last of them.
        self.axes: dict[str, list[Any]] = {
            "lhs": [*batch, *m, "k"] if m else ["k"],
            "rhs": [*batch, "k", *n] if n else ["k"],
            "epilogue": [*batch, *m, *n],
        }
        self.sizes: dict[SplitAxis, int] = dict(zip(self.axes["epilogue"], self.checked.product_shape, strict=True))
        self.sizes["k"] = self.checked.k

    def split(self, axis: SplitAxis | None) -> _Split | None:
        from torch.distributed.tensor import Partial, Replicate, Shard

        call = self.call
        if axis is not None and self.sizes[axis] == 1:
            return None
        # An activation needs the whole sum, and an integer term can't be divided among the ranks.
        added = [term for term in (call.epilogue.bias, call.epilogue.residual) if term is not None]
        if axis == "k" and (
            call.epilogue.activation is not None or not all(term.is_floating_point() for term in added)
        ):
            return None

        out = self.axes["epilogue"]
        placements = [Partial() if axis == "k" else Replicate() if axis is None else Shard(out.index(axis))]
        for name, tensor in call.given().items():
            dim = self._dim(name, tensor, axis)
            if axis == "k" and name in ("bias", "residual"):
                placements.append(Partial())  # each rank adds a share, and so the sum has it once
            else:
                placements.append(Replicate() if dim is None else Shard(dim))
        return _Split(axis, placements)

    def divides(self, axis: SplitAxis, ranks: int) -> bool:
        """Whether each rank's part of the axis is whole words, whole groups and whole pairs of swiglu's columns."""
        unit = sums_per_output(self.call.epilogue.activation) if axis == "n" else 1
        for side, free in _FREE.items():
            data, scheme = self.call.operand(side).data, self.call.operand(side).scheme
            if scheme is None or axis not in self.axes[side][-data.dim() :]:
                continue
            if axis == (free if scheme.mn else "k"):
                unit = math.lcm(unit, scheme.format.per_unit(data.dtype))
            own = {name: x for name, x in self.call.given().items() if SLOTS[name].owner == side}
            factors = {name: x for name, x in own.items() if SLOTS[name].part in FACTORS}
            if any(self._dim(name, factor, axis) is not None for name, factor in factors.items()):
                order = [*range(len(self.checked.batch)), free, "k"]
                unit = math.lcm(unit, scheme.blocks(len(order))[order.index(axis)])
        # DTensor gives every rank but the last ceil(size / ranks), of each tensor's own extent.
        size = self.sizes[axis]
        return unit == 1 or size % (unit * ranks) == 0

    def _dim(self, name: str, tensor: Tensor, axis: SplitAxis | None) -> int | None:
        """The dimension along which an argument is split, or None if it is the same all along the axis."""
        axes = self.axes[SLOTS[name].owner]
        axes = axes[len(axes) - tensor.dim() :]
        if axis not in axes:
            return None
        dim = axes.index(axis)
        never_broadcast = SLOTS[name].part in ("data", *WORD_PARTS) and isinstance(
            axis, str
        )  # an extent of 1 is one packed word
        return dim if never_broadcast or tensor.shape[dim] != 1 else None
