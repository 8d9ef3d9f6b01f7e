"""The parts that a quantized tensor may have. Whatever cuts, joins, checks or stores one goes through this table."""

from typing import NamedTuple

import torch

from .dtypes import FLOATS, INDICES, INTEGERS, STORES
from .scales import SCALE_KINDS


class Part(NamedTuple):
    covers: str  # what one element does: a "word" of values, a scale's "block", a "row", or one "position" of K
    dtypes: tuple[torch.dtype, ...]
    is_factor: bool = False  # it may be trained, and one element may serve a whole batch axis
    broadcasts: bool = False  # or any other axis


PARTS = {
    "codes": Part("word", STORES),
    "high_codes": Part("word", STORES),  # the second plane of a format whose bits don't divide a byte
    "sub_scale": Part("word", (torch.int8, torch.uint8, torch.int16)),  # a two-level format's, for a run of codes
    "scale": Part("block", tuple(SCALE_KINDS), is_factor=True),
    "zero": Part("block", FLOATS + INTEGERS, is_factor=True, broadcasts=True),
    "global_scale": Part("row", FLOATS, is_factor=True, broadcasts=True),
    "order": Part("position", INDICES),
}


def covering(*kinds: str) -> tuple[str, ...]:
    return tuple(name for name, part in PARTS.items() if part.covers in kinds)


PLANES = ("codes", "high_codes")
WORD_PARTS = covering("word")  # they have the codes' shape, but for the packed axis
OPERAND_PARTS = covering("word", "block")  # a kernel reads these. The others become alpha, or gather the other operand
FACTORS = tuple(name for name, part in PARTS.items() if part.is_factor)
