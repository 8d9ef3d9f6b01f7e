"""Holds quantized weights out of the way until all of them exist and the model can change at once."""

import contextlib
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from ..errors import UnavailableError
from ..tensor import QuantizedTensor


class Staging(contextlib.ExitStack):
    """Past `budget` bytes, an accelerator's weights wait in host memory and the host's in a temporary folder."""

    def __init__(self, budget: int) -> None:
        super().__init__()
        self._budget, self._count = budget, 0
        self._folder: Path | None = None

    def hold(self, weight: QuantizedTensor) -> Callable[[], torch.Tensor]:
        """Returns a function that gives the weight back."""
        self._budget -= weight.nbytes
        if self._budget >= 0 or weight.is_meta:
            return lambda: weight
        if not weight.is_cpu:
            device, parked = weight.device, weight.cpu()
            return lambda: parked.to(device)
        self._count += 1
        try:
            self._folder = self._folder or Path(self.enter_context(tempfile.TemporaryDirectory(prefix="layered-mm-")))
            file = self._folder / f"{self._count}.pt"
            torch.save(weight, file)
        except (OSError, RuntimeError) as error:
            raise UnavailableError(
                f"the quantized weights wait in a temporary folder, and writing there failed ({error}); expected "
                "TMPDIR to name a folder with room for them"
            ) from error
        return lambda: torch.load(file, weights_only=True)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Puts off Ctrl-C until the block ends."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or previous is None:
        yield
        return
    received = []
    signal.signal(signal.SIGINT, lambda *_: received.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if received:
            signal.raise_signal(signal.SIGINT)
