"""Small constant tensors, kept by dtype and device. Making one copies from the host, which a CUDA graph can't hold."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from ..torch_private import is_tracing

_kept: dict[tuple[tuple[float, ...], torch.dtype, torch.device], Tensor] = {}


def constant(values: tuple[float, ...], dtype: torch.dtype, beside: Tensor) -> Tensor:
    """For use with `beside`, and on its device. It must not be written."""
    device = beside.device
    if is_tracing() or type(beside) is not Tensor:  # a tracer wants its own kind of tensor
        return torch.tensor(values, dtype=dtype, device=device)
    if (found := _kept.get(key := (values, dtype, device))) is not None:
        return found
    if beside.is_cuda and torch.cuda.is_current_stream_capturing():  # its memory is the graph's, so it isn't kept
        return torch.stack([torch.full((), value, dtype=dtype, device=device) for value in values])
    # It outlives the call, so this thread's modes, transforms and memory pool must have no part in it.
    with ThreadPoolExecutor(1) as thread:
        return _kept.setdefault(key, thread.submit(torch.tensor, values, dtype=dtype, device=device).result())
