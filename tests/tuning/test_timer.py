import inspect

import pytest
import torch

from torch_layered_mm.gpu.tuning.timer import median_seconds
from torch_layered_mm.tuning import timer


def test_the_time_is_that_of_one_call_and_every_copy_takes_its_turn(monkeypatch):
    testing, turns = pytest.importorskip("triton.testing"), []
    signature = inspect.signature(testing.do_bench_cudagraph)

    def three_milliseconds(*arguments, **options):
        given = signature.bind(*arguments, **options).arguments
        given["fn"]()
        return {"median": 3.0}[given["return_mode"]]

    monkeypatch.setattr(testing, "do_bench_cudagraph", three_milliseconds)
    assert median_seconds(turns.append, ["a", "b", "c"]) == pytest.approx(1e-3)
    assert turns == ["a", "b", "c"]


@pytest.mark.gpu
def test_copies_outgrow_the_l2_cache_and_keep_their_strides():
    x = torch.randn(2048, 1024, device="cuda").T
    copies = timer.rotated([x, None])
    assert (
        len({copy[0].data_ptr() for copy in copies}) * x.nbytes >= 3 * torch.cuda.get_device_properties(0).L2_cache_size
    )
    assert all(copy[0].stride() == x.stride() for copy in copies)
    assert median_seconds(lambda x, _: x + 1, copies) > 0
