"""Inputs that are rotated past the last cache, for a timing on either device, and the CPU's timer."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

MAX_COPIES = 256
CPU_CACHE = 32 << 20  # bytes; as much as one core of a server usually reaches
CPU_ROUNDS, CPU_SECONDS = 3, 0.2  # the least of each


def rotated(arguments: Sequence[Any], bytes_read: int | None = None) -> list[Sequence[Any]]:
    """Copies of the arguments, enough that those of one call have left the L2 cache when their turn comes again."""
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    cache = torch.cuda.get_device_properties(tensors[0].device).L2_cache_size if tensors[0].is_cuda else CPU_CACHE
    count = min(math.ceil(3 * cache / max(bytes_read or sum(tensor.nbytes for tensor in tensors), 1)), MAX_COPIES)
    copies = ([item.clone() if isinstance(item, Tensor) else item for item in arguments] for _ in range(count - 1))
    return [arguments, *copies]


def median_cpu_seconds(function: Callable[..., Any], copies: Sequence[Sequence[Any]]) -> float:
    """The time of one call, after a first call that compiles."""
    function(*copies[-1])
    times, turns = list[float](), itertools.cycle(copies)
    while len(times) < CPU_ROUNDS or sum(times) < CPU_SECONDS:
        arguments, start = next(turns), time.perf_counter()
        function(*arguments)
        times.append(time.perf_counter() - start)
    return statistics.median(times)
