"""A step that is a product, as the prepared call that an eager one would use."""

import array
import math
from collections.abc import Sequence
from typing import Any

import torch

from ..backends import find
from ..call.call import KEYWORDS, PRODUCTS
from ..cpu.config import DIRECT_ROWS
from ..cpu.kernels.batch import THREAD_WORK
from ..cpu.program import Program
from .kernels import runner
from .kernels.nest import FLOATS
from .launches import Launch, Setting, address_of, compiled
from .steps import Step

MAX_JOINED = 4
_ON_A_KERNEL = "auto:batch_invariant"  # which leaves no size to PyTorch


def product(name: str, step: Step) -> list[Launch]:
    args, options, out = step.args, step.kwargs, step.results[0]
    if step.operator.namespace == "aten":  # a few rows take less time than the way back to Python
        if options or step.writes or out.dtype not in FLOATS or out.shape[-2] > DIRECT_ROWS:
            return []
        name, args, options = "mm", (*args[-2:], *args[:-2]), {"strategy": _ON_A_KERNEL}
    if name not in PRODUCTS:
        return []
    places: list[Any] = [*args, *[None] * (len(PRODUCTS[name]) - len(args))]
    blanks = [x and torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device="cpu") for x in places]
    program = find(name, blanks, tuple(map(options.get, KEYWORDS)))
    if not isinstance(program, Program):
        return []
    leading = [*places[program.shaper].shape]
    del leading[program.fixed]
    if (count := math.prod(leading)) not in program.counts or (entry := program.entry(count)) is None:
        return []
    m, constants = count * program.rows_each, array.array("q", program.constants)
    words: list[Any] = [0 if slot is None else places[slot] for slot in program.slots]
    if len(words) + 3 + len(constants) > runner.MAX_WORDS // MAX_JOINED - 3:  # with many batch dimensions
        return []
    work = constants[0] * constants[1] * (m + 3) if name == "mm" and m <= DIRECT_ROWS else 0
    return [Launch(address_of(entry), [*words, out, m, Setting.ONE_THREAD, *constants], True, work)]


def joined(products: Sequence[Launch]) -> Launch:
    """Each thread takes its share of all of them, so the threads meet once."""
    words: list[Any] = [Setting.THREADS, 1 + sum(x.work for x in products) // THREAD_WORK, 0, len(products)]
    for launch in products:
        words += launch.entry, len(launch.words), *launch.words
    return Launch(compiled(runner.together), words, True)
