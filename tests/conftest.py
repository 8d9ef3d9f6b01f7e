"""Kernel tests are written once. The `device` fixture runs them under ptxrun, on a GPU or in the interpreter."""

import os

import hypothesis
import pytest
import torch

import torch_layered_mm as lmm
from torch_layered_mm.nn import experts, linear

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    shard, count = map(int, os.environ.get("LAYERED_MM_TEST_SHARD", "0/1").split("/"))  # the GPU report sets it
    items[:] = items[shard::count]
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True, scope="session")
def no_tuning_table(tmp_path_factory):
    """The user's own table must not steer the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LAYERED_MM_TUNING_DIR", str(tmp_path_factory.mktemp("tuning")))
        yield


@pytest.fixture
def ieee_layers(monkeypatch):
    """Layers without a strategy get `precision=ieee`, also those that a test loads, to compare them as true float32."""
    for module in (linear, experts):
        monkeypatch.setattr(module, "layer_strategy", lambda x, weight, strategy: strategy or "auto:precision=ieee")


def poisoned(*args, **kwargs):
    """All bits set: NaN for floats, so an element that a kernel leaves unwritten shows."""
    tensor = torch.empty(*args, **kwargs)
    tensor.view(-1).view(torch.uint8).fill_(0xFF)
    return tensor


@pytest.fixture
def device(request, monkeypatch):
    """Sets the backend that runs the kernels, and returns the device for the test's tensors."""
    launching = pytest.importorskip("torch_layered_mm.gpu.runtime.launching", reason="the kernels need Triton")
    monkeypatch.setattr(launching, "empty", poisoned)
    if request.config.getoption("ptx", None):
        backend, name = "triton", "cpu"
    else:
        backend, name = ("auto", "cuda") if torch.cuda.is_available() else ("interpreter", "cpu")
    with lmm.backend(backend):
        yield torch.device(name)
