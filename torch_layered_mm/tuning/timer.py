"""The one timer: medians under a CUDA graph, with inputs rotated past the L2 cache."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

MAX_COPIES = 256
GRAPH_SECONDS = 2e-3  # long enough to drown the cost of starting a graph
REPLAYS = 11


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

    def one_round() -> None:
        for arguments in copies:
            function(*arguments)

    # Libraries compile and set up workspaces on a stream's first calls, which a capture forbids.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        one_round()
        rounds = min(math.ceil(GRAPH_SECONDS / _elapsed(one_round)), MAX_COPIES)
    torch.cuda.synchronize()

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(rounds):
            one_round()
    graph.replay()
    return statistics.median(_elapsed(graph.replay) for _ in range(REPLAYS)) / (rounds * len(copies))


def _elapsed(work: Callable[[], None]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return max(start.elapsed_time(end) / 1000, 1e-6)
