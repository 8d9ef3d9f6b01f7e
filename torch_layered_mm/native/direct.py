"""`DirectCall`: what Inductor's Python wrapper calls in place of the operator."""

import functools
import os
import sys
from collections.abc import Sequence
from typing import Any

import torch

from ..backends import current_backend
from ..backends.prepare import current_processor
from ..cpu.prepare import bare_program
from ..cpu.processor import Processor
from ..cpu.program import Program
from ..problem.signature import Signature, signature_of

Layout = tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]  # with the sizes and the strides
CPU = torch.device("cpu")


def for_cpp() -> Processor | None:
    """The processor whose kernels C++ is to hold: this one, unless PyTorch has been told to keep to AVX2."""
    processor = current_processor(CPU)
    if not processor.instruction_sets or sys.platform != "linux":  # the assembler's directives are those of ELF
        return None
    is_limited = os.environ.get("ATEN_CPU_CAPABILITY") == "avx2" and "avx2" in processor.instruction_sets
    return processor.limited_to("avx2") if is_limited else processor


class DirectCall:
    """Generated code holds its repr, so a graph from the cache is planned anew for the processor that runs it."""

    def __init__(self, work: str, layouts: Sequence[Layout | None], options: Sequence[Any]) -> None:
        self.work, self.layouts, self.options = work, tuple(layouts), tuple(options)

    def __repr__(self) -> str:
        return f"DirectCall({self.work!r}, {self.layouts!r}, {self.options!r})"

    def signature(self, processor: Processor) -> Signature:
        tensors = [x and torch.empty_strided(*x[1:], dtype=x[0], device="meta") for x in self.layouts]
        return signature_of(self.work, "auto", processor, tensors, self.options, False)

    @functools.cached_property
    def _program(self) -> Program | None:
        return bare_program(self.signature(current_processor(CPU)))

    def __call__(self, count: int, *addresses: int) -> bool:
        """Whether it has written the output. If not, the operator knows what to do."""
        if not count or current_backend() != "auto" or (program := self._program) is None:
            return False
        return program.run(count, addresses)
