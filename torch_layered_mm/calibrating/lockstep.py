"""Calls of one model that advance together, a layer at a time, whatever its `forward` does between the layers.

Python can only suspend a call in a thread. But no two threads work at once, so nothing races and every sum has one
order. The layers themselves are computed by the thread that drives the calls.
"""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from torch import nn

MAX_POOL_THREADS = 1024  # in all, since OpenMP gives each thread that calls it a pool of its own

_current = threading.local()


class Stop(NamedTuple):
    """A layer's call, which waits for its result."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: dict[str, Any] | None  # it is a thread's own setting


class _Abandoned(BaseException):
    """Unwinds a call that is not needed to its end."""


class Run:
    def __init__(self, call: Callable[[], Any], device: torch.device, threads: int) -> None:
        self.stop: Stop | None = None
        self.result: Any = None
        self._results, self._stops = SimpleQueue[Any](), SimpleQueue[Any]()
        self._device, autocast = device, _autocast(device)
        stream = None if device.type == "cpu" else torch.accelerator.current_stream(device)

        def work() -> None:
            try:
                _current.run = self
                self._next_result()
                if stream is not None:
                    torch.accelerator.set_stream(stream)  # and with it the device
                if threads != torch.get_num_threads():
                    torch.set_num_threads(threads)
                with torch.no_grad(), torch.autocast(**autocast):
                    self.result = call()
                self._stops.put(None)
            except BaseException as error:
                self._stops.put(error)

        self._thread = threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True)
        self._thread.start()

    def resume(self, result: Any = None) -> None:
        """Until the next layer, or the end. What the call raises is raised here."""
        self.stop = None
        self._results.put([result])
        del result
        if isinstance(stop := self._stops.get(), BaseException):
            raise stop
        self.stop = stop

    def wait(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._stops.put(Stop(module, args, kwargs, _autocast(self._device)))
        return self._next_result()

    def abandon(self) -> None:
        self._results.put([])
        self._thread.join()

    def _next_result(self) -> Any:
        if not (message := self._results.get()):
            self._results.put([])  # for a model that catches this, and calls another layer
            raise _Abandoned
        return message.pop()


def current_run() -> Run | None:
    return getattr(_current, "run", None)


@contextlib.contextmanager
def started(calls: Sequence[Callable[[], Any]], device: torch.device) -> Iterator[list[Run]]:
    """Each at its first layer. None goes on afterwards."""
    threads, runs = torch.get_num_threads(), []
    with contextlib.ExitStack() as stack:
        if (each := min(threads, max(MAX_POOL_THREADS // len(calls), 1))) != threads:
            stack.callback(torch.set_num_threads, threads)  # a thread's setting is also that of later threads
        for call in calls:
            runs.append(run := Run(call, device, each))
            stack.callback(run.abandon)
            run.resume()
        yield runs


def _autocast(device: torch.device) -> dict[str, Any]:
    kind = device.type
    return {"device_type": kind, "dtype": torch.get_autocast_dtype(kind), "enabled": torch.is_autocast_enabled(kind)}
