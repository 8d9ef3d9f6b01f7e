"""`Recipe`: how a tensor is to be quantized."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InvalidInputError
from .dtypes import FLOATS, STORES
from .scales import SCALE_KINDS
from .scheme import PRESETS, Scheme


class Recipe(NamedTuple):
    scheme: Scheme
    store: torch.dtype = torch.uint8
    scale_dtype: Any = None  # `checked_for` settles it: the preset's, else the values'
    symmetric_range: bool = False
    search: bool = False
    positive_scales: bool = False  # the search may otherwise mirror a block
    merges_rows: bool = False  # the scales of all batches lie as those of one matrix would, so a product merges them
    global_for_each_row: bool = False  # so that no row bears on another
    global_scale: Tensor | None = None  # one that other tensors have too, in place of its own
    may_widen: bool = False  # a model's weight gets more bits if these would round a fine-tuning away

    def checked_for(self, x: Tensor, name: str = "x") -> "Recipe":
        """Every check that needs no values, for x as (*batch, free, K). Errors call it `name`."""
        scheme, store, format = self.scheme, self.store, self.scheme.format
        if x.dtype not in FLOATS:
            raise InvalidInputError(f"{name} has dtype {x.dtype}; expected one of {', '.join(map(str, FLOATS))}")
        if store not in STORES and not (store == format.dtype and format.bits == 8):
            raise InvalidInputError(f"store is {store}; expected torch.uint8 or torch.int32")
        dtype = self.scale_dtype or (PRESETS[scheme.preset][2] if scheme.preset else x.dtype)
        if dtype not in SCALE_KINDS:
            raise InvalidInputError(f"scale_dtype is {dtype}; expected one of {', '.join(map(str, SCALE_KINDS))}")
        if self.symmetric_range and format.has_zero:
            raise InvalidInputError(f"symmetric_range is set, but {scheme} has a zero point; expected a signed value")
        if len(scheme.block) > x.dim():
            raise InvalidInputError(
                f"scheme is {scheme}, with blocks for {len(scheme.block) - 2} batch dimensions; expected at most the "
                f"{x.dim() - 2} of {name}"
            )
        if format.sub and dtype not in FLOATS:
            raise InvalidInputError(f"scale_dtype is {dtype}; expected a float of 16 bits or more for {scheme}")
        length, count = x.shape[scheme.packed_dim], format.per_unit(store)
        if length % count:
            is_one_word = count == format.per_word(store)
            raise InvalidInputError(
                f"{name} has {length} values along {'the free axis' if scheme.mn else 'K'}; expected a multiple of "
                f"{count}, which is what {f'one {store} holds' if is_one_word else 'fills each part'} of {scheme}"
            )
        return self._replace(scale_dtype=SCALE_KINDS[dtype].stored_as)
