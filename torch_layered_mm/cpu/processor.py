"""The processor that a CPU call is planned for. It needs no llvmlite, and says so if that is missing."""

import functools
from typing import NamedTuple

import torch


class Processor(NamedTuple):
    name: str
    features: frozenset[str] = frozenset()  # by PyTorch's names. LLVM's own detection misses ARM's dot product
    instruction_sets: tuple[str, ...] = ()  # those that it has kernels in, the best first
    objection: str = ""  # why there are none
    is_lost: bool = False  # whether they are missing where a user would expect them, and not by choice

    def limited_to(self, instruction_set: str) -> "Processor":
        from .kernels.tile import INSTRUCTION_SETS

        return Processor(self.name, frozenset(INSTRUCTION_SETS[instruction_set].features), (instruction_set,))

    def multiplies(self, dtype: torch.dtype) -> bool:
        """Whether PyTorch has instructions for this 16-bit dtype here."""
        if not self.instruction_sets or not torch.backends.mkldnn.is_available():
            return False
        from .kernels.tile import INSTRUCTION_SETS

        return not self.features.isdisjoint(INSTRUCTION_SETS[self.instruction_sets[0]].halves.get(dtype, ()))


REFERENCE = Processor("", objection="the backend is reference")
NOT_EXECUTABLE = "this process may not make memory executable"


def host() -> Processor:
    if (processor := _hardware()).instruction_sets:
        from .compiler import can_execute

        if not can_execute():  # asked each time, since a process can give up the right as it runs
            return Processor(processor.name, objection=NOT_EXECUTABLE, is_lost=True)
    return processor


@functools.cache
def _hardware() -> Processor:
    capabilities = torch.cpu.get_capabilities()
    name, features = capabilities["cpu_name"], frozenset(key for key, value in capabilities.items() if value is True)
    try:
        from . import compiler  # noqa: F401
        from .kernels.tile import INSTRUCTION_SETS
    except (ImportError, OSError) as error:
        return Processor(name, objection=f"the kernels need llvmlite, which can't be imported: {error}", is_lost=True)
    sets = tuple(key for key, isa in INSTRUCTION_SETS.items() if features.issuperset(isa.features))
    if not sets:
        return Processor(name, features, objection=f"{name} has neither AVX2 nor NEON's dot product", is_lost=True)
    return Processor(name, features, sets)
