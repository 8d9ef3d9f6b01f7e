"""Counts what a piece of code allocates, exactly and without timing anything."""

import torch
from torch.profiler import ProfilerActivity, profile


def peak_bytes(function):
    """The most bytes of new CPU tensors that are alive at once while the function runs."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        function()
    events = sorted((e.start_ns(), e.nbytes()) for e in run.profiler.kineto_results.events() if e.name() == "[memory]")
    return int(torch.tensor([0] + [size for _, size in events]).cumsum(0).max())
