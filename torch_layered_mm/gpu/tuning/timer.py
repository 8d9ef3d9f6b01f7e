"""Times a call on a GPU, under a CUDA graph."""

from collections.abc import Callable, Sequence
from typing import Any

GRAPH_MILLISECONDS = 2  # long enough to drown the cost of starting a graph


def median_seconds(function: Callable[..., Any], copies: Sequence[Sequence[Any]]) -> float:
    """The time of one call on the current GPU."""
    from triton.testing import do_bench_cudagraph

    def one_round() -> None:
        for arguments in copies:
            function(*arguments)

    return do_bench_cudagraph(one_round, GRAPH_MILLISECONDS, return_mode="median") / 1000 / len(copies)
