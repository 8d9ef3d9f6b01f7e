"""Keeps what a backward pass needs in a temporary file, since it grows with a model's depth."""

import contextlib
import ctypes
import platform
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

_TRIM_BYTES = 16 << 20


@contextlib.contextmanager
def saved_on_disk(model: nn.Module) -> Iterator[None]:
    held = {x.untyped_storage() for x in model.parameters() if type(x) is nn.Parameter}
    has_glibc = platform.libc_ver()[0] == "glibc"
    with tempfile.TemporaryFile() as file:

        def pack(x: Tensor) -> Any:
            if type(x) is not Tensor or x.layout != torch.strided or x.nbytes < 4096 or x.untyped_storage() in held:
                return x.detach()
            start, copy = file.seek(0, 2), torch.empty_like(x, device="cpu").copy_(x.detach())
            file.write(_bytes_of(copy))
            if has_glibc and file.tell() // _TRIM_BYTES > start // _TRIM_BYTES:
                ctypes.CDLL(None).malloc_trim(0)  # the graph's small nodes keep it from using freed memory again
            return start, torch.empty_like(copy, device="meta"), x.device

        def unpack(saved: Any) -> Tensor:
            if isinstance(saved, Tensor):
                return saved
            start, blank, device = saved
            file.seek(start)
            file.readinto(_bytes_of(x := torch.empty_like(blank, device="cpu")))
            return x.to(device)

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield


def _bytes_of(x: Tensor) -> Any:
    """Of one that leaves no gaps."""
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8).numpy().data
