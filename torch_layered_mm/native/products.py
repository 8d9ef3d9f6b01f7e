"""Which traced products a kernel can take on the bare addresses of their tensors, whatever their symbols stand for."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true

from .. import torch_private
from ..call.call import OPERAND_TENSORS, PRODUCTS, TERMS
from ..cpu.config import DIRECT_ROWS
from ..cpu.prepare import bare_program
from ..cpu.processor import Processor
from ..cpu.program import Program
from ..problem.problem import MAX_EXTENT
from .direct import DirectCall, Layout

_ANY = 2  # stands in for a symbolic size


class Product(NamedTuple):
    call: DirectCall
    program: Program
    count: Any  # of the program, an int or a SymInt
    in_rows: frozenset[int]  # the positions of the tensors that must be made contiguous. The rest keep their strides

    @property
    def is_fastest(self) -> bool:
        """Whether no call would gain by PyTorch's operations, given the way back to Python."""
        counts = self.program.counts
        if not is_concrete_int(self.count):
            return 1 in counts and counts.stop > MAX_EXTENT
        return int(self.count) in counts or math.prod(self.program.out_shape[:-1]) * int(self.count) <= DIRECT_ROWS


def product_of(work: str, tensors: Sequence[Any], options: Sequence[Any], processor: Processor) -> Product | None:
    """From fake tensors, in the schema's order. It adds no guard."""
    sizes, in_rows = {}, set()
    layouts: list[Layout | None] = [None] * len(tensors)
    for at, (name, x) in enumerate(zip(PRODUCTS[work], tensors, strict=True)):
        if x is None:
            continue
        shape, strides = [*x.shape], [*x.stride()]
        while work == "mm" and name in TERMS and len(shape) > 1 and statically_known_true(shape[0] == 1):
            del shape[0], strides[0]  # or it would tie the plan to one M
        sizes[at], stand_in = shape, tuple(int(size) if is_concrete_int(size) else _ANY for size in shape)
        has_rows = name == "lhs_scale" or (work == "gather_mm" and name in ("ids", *OPERAND_TENSORS["lhs"]))
        if has_rows or not _are_fixed([*shape, *strides]):
            in_rows.add(at)
            strides = [math.prod(stand_in[dim + 1 :]) for dim in range(len(shape))]
        layouts[at] = x.dtype, stand_in, tuple(map(int, strides))

    with torch_private.without_modes():
        call = DirectCall(work, layouts, options)
        signature = call.signature(processor)
        rank = len(signature.leading_sizes([x and torch.empty(x[1], device="meta") for x in layouts]))
    leading = sizes[signature.with_rows[0]][:rank] if signature.with_rows else []
    for at, shape in sizes.items():
        own = shape[:rank] if at in signature.with_rows else []
        if not _are_fixed(shape[len(own) :]) or not all(map(statically_known_true, map(operator.eq, own, leading))):
            return None
    with torch_private.without_modes():
        program = bare_program(signature)
    return None if program is None else Product(call, program, math.prod(leading), frozenset(in_rows))


def _are_fixed(sizes: Sequence[Any]) -> bool:
    return all(map(is_concrete_int, sizes))
