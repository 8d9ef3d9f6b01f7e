import contextlib
from types import SimpleNamespace

import pytest
import torch

from torch_layered_mm.tuning import timer


class MockCard:
    """The part of `torch.cuda` that the timer uses. A kernel takes 100 us, or joins the graph being captured."""

    def __init__(self):
        self.milliseconds, self.capturing = 0.0, None

    def kernel(self):
        if self.capturing is None:
            self.milliseconds += 0.1
        else:
            self.capturing.kernels += 1

    def Stream(self):
        return SimpleNamespace(wait_stream=lambda stream: None)

    def Event(self, enable_timing):
        event = SimpleNamespace(synchronize=lambda: None, elapsed_time=lambda end: end.at - event.at)
        event.record = lambda: setattr(event, "at", self.milliseconds)
        return event

    def CUDAGraph(self):
        graph = SimpleNamespace(kernels=0, replay=lambda: [self.kernel() for _ in range(graph.kernels)])
        return graph

    @contextlib.contextmanager
    def graph(self, graph, stream):
        self.capturing = graph
        yield
        self.capturing = None

    stream = staticmethod(contextlib.nullcontext)
    current_stream = synchronize = staticmethod(lambda: None)


def test_the_time_is_that_of_one_call_and_every_copy_takes_its_turn(monkeypatch):
    card, captured = MockCard(), []

    def call(name):
        card.kernel()
        captured.extend([name] * (card.capturing is not None))

    monkeypatch.setattr(timer, "torch", SimpleNamespace(cuda=card))
    assert timer.median_seconds(call, ["a", "b", "c"]) == pytest.approx(1e-4)
    assert captured == ["a", "b", "c"] * 7


@pytest.mark.gpu
def test_copies_outgrow_the_l2_cache_and_keep_their_strides():
    x = torch.randn(2048, 1024, device="cuda").T
    copies = timer.rotated([x, None])
    assert (
        len({copy[0].data_ptr() for copy in copies}) * x.nbytes >= 3 * torch.cuda.get_device_properties(0).L2_cache_size
    )
    assert all(copy[0].stride() == x.stride() for copy in copies)
    assert timer.median_seconds(lambda x, _: x + 1, copies) > 0
