"""The batching rule: the mapped dimension becomes the outermost batch dimension of one call."""

from typing import Any

import torch
from torch import Tensor

from ..call.call import SLOTS, TENSORS, Call
from ..call.checks import check
from ..quant.part_table import WORD_PARTS
from .library import MM, library


@torch.library.register_vmap("layered::mm", lib=library)
def _vmap(info: Any, in_dims: tuple[int | None, ...], *tensors: Any, **options: Any) -> tuple[Tensor, int]:
    # Trailing arguments that have their default value are left out of both sequences.
    mapped = {name for name, dim in zip(TENSORS, in_dims, strict=False) if dim is not None}
    given = {
        name: tensor if dim is None else tensor.movedim(dim, 0)
        for name, tensor, dim in zip(TENSORS, tensors, in_dims, strict=False)
        if tensor is not None
    }
    # One example is checked, because the larger call could accept what it would refuse.
    example: dict[str, Any] = {
        name: _one_example(tensor) if name in mapped else tensor for name, tensor in given.items()
    }
    rank = len(check(Call.of(**example, **options)).batch) + 2
    lhs_vector, rhs_vector = example["lhs"].dim() == 1, example["rhs"].dim() == 1

    for name, tensor in given.items():
        # Every argument gains the axes that a 1-D operand drops, so that the mapped one isn't taken for them.
        dims = example[name].dim()
        if rhs_vector and dims > 0 and SLOTS[name].owner != "lhs":
            tensor, dims = tensor.unsqueeze(-1), dims + 1
        if lhs_vector and dims > 0 and SLOTS[name].owner != "rhs":
            tensor, dims = tensor.unsqueeze(-2), dims + 1
        given[name] = tensor[(slice(None), *(None,) * (rank - dims))] if name in mapped else tensor

    # Only an operand may enlarge the product, and only its own data may enlarge an operand.
    owners = {SLOTS[name].owner for name in mapped}
    for name, data in given.items():
        side, part = SLOTS[name]
        needs_batch = side in owners or (side == "lhs" and "rhs" not in owners)
        if needs_batch and part in ("data", *WORD_PARTS) and name not in mapped:
            given[name] = data.expand(info.batch_size, *(1,) * (rank - data.dim()), *data.shape)

    out = MM(**given, **options)
    out = out.squeeze(-2) if lhs_vector else out
    return out.squeeze(-1) if rhs_vector else out, 0


def _one_example(tensor: Tensor) -> Tensor:
    """Something of an example's shape, which `select` can't give when there is no example."""
    return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape[1:])
