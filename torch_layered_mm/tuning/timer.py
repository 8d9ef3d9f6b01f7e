"""The one timer: medians under a CUDA graph, with inputs rotated past the L2 cache."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

MAX_COPIES = 256
GRAPH_MILLISECONDS = 2  # long enough to drown the cost of starting a graph


def rotated(arguments: Sequence[Any]) -> list[Sequence[Any]]:
    """Copies of the arguments, enough that those of one call have left the L2 cache when their turn comes again."""
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    if not tensors[0].is_cuda:
        return [arguments]
    cache = torch.cuda.get_device_properties(tensors[0].device).L2_cache_size
    count = min(math.ceil(3 * cache / max(sum(tensor.nbytes for tensor in tensors), 1)), MAX_COPIES)
    copies = ([item.clone() if isinstance(item, Tensor) else item for item in arguments] for _ in range(count - 1))
    return [arguments, *copies]


def median_seconds(function: Callable[..., Any], copies: Sequence[Sequence[Any]]) -> float:
    """The time of one call on the current GPU."""
    from triton.testing import do_bench_cudagraph

    def one_round() -> None:
        for arguments in copies:
            function(*arguments)

    return do_bench_cudagraph(one_round, GRAPH_MILLISECONDS, return_mode="median") / 1000 / len(copies)
