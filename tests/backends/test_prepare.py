import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
from triton.runtime import _allocation

import torch_layered_mm as lmm
from benchmarks.standin import standing_in
from tests.gpu.kernels.operands import check_product, dense
from torch_layered_mm.backends import cache, current_backend
from torch_layered_mm.gpu import prepare as gpu


@pytest.fixture(autouse=True)
def no_cached_plans():
    cache.forget_plans()


@pytest.fixture
def preparations(monkeypatch):
    calls, prepare = [], gpu.prepare
    monkeypatch.setattr(gpu, "prepare", lambda signature: calls.append(signature) or prepare(signature))
    return calls


def test_a_repeated_call_plans_once_and_the_cache_is_bounded(preparations, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHED_CALLS", 2)
    with lmm.backend("interpreter"):
        for m in (2, 3, 8, 4, 16, 2):
            check_product(torch.device("cpu"), dense(m, 8), dense(4, 8))
    assert [signature.machine.m for signature in preparations] == [4, 8, 16, 4]


def test_the_key_holds_the_card_the_precision_and_the_alignment(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(lambda before=matmul.fp32_precision: setattr(matmul, "fp32_precision", before))
    x, shifted = torch.ones(64, 64), torch.ones(64 * 64 + 1)[1:].view(64, 64)

    def kernel(launches, lhs, precision="ieee"):
        matmul.fp32_precision = precision
        lmm.mm(lhs, x, strategy="simple:block=16x16x16,split_k=1")
        return launches[-1][0].hash

    with standing_in("a100") as launches:
        kernels = [kernel(launches, x), kernel(launches, shifted), kernel(launches, x, "tf32")]
        assert kernel(launches, x) == kernels[0]
    with standing_in("h100") as launches:
        assert len({*kernels, kernel(launches, x)}) == 4


def test_an_empty_output_launches_nothing():
    with standing_in("h100") as launches:
        assert lmm.mm(torch.ones(0, 8), torch.ones(8, 4)).shape == (0, 4)
    assert launches == []


@pytest.mark.parametrize("backend", ["interpreter", "triton"])
def test_eight_threads_make_the_first_call_together(backend):
    lhs, rhs, barrier = dense(20, 48), dense(24, 48), threading.Barrier(8)

    def call(_):
        barrier.wait()
        with lmm.backend(backend):
            return lmm.mm(lhs.data, rhs.data.T)

    with standing_in("h100") as launches, ThreadPoolExecutor(8) as pool:
        results = list(pool.map(call, range(8)))
    assert len({result.data_ptr() for result in results}) == 8
    if backend == "triton":
        assert len(launches) == 8
    else:
        assert all(torch.equal(result.double(), lhs.values @ rhs.values.T) for result in results)


def test_scratch_memory_is_lent_for_the_launch_only(monkeypatch):
    x, before, during = torch.ones(128, 64).half(), _allocation._allocator.get(), []
    with standing_in("h100") as launches:
        monkeypatch.setattr(
            type(triton.runtime.driver.active),
            "log",
            Spy(lambda: during.append(_allocation._allocator.get()(256, 128, 0))),
        )
        lmm.mm(x, x.T, strategy="specialized")
        monkeypatch.undo()
    assert launches == [] and during[0].nbytes == 256
    assert _allocation._allocator.get() is before


class Spy:
    def __init__(self, look):
        self.append = lambda _: look()


def test_the_backend_is_the_thread_s_then_the_environment_s(monkeypatch):
    monkeypatch.setenv("LAYERED_MM_BACKEND", "interpreter")
    with lmm.backend("auto"), ThreadPoolExecutor(1) as pool:
        assert (current_backend(), pool.submit(current_backend).result()) == ("auto", "interpreter")
    monkeypatch.setenv("LAYERED_MM_BACKEND", "cuda")
    with pytest.raises(lmm.InvalidInputError, match="LAYERED_MM_BACKEND is 'cuda'; expected one of auto"):
        lmm.mm(torch.ones(2), torch.ones(2))
    with pytest.raises(lmm.InvalidInputError, match="backend is 'fast'"), lmm.backend("fast"):
        pass


def test_triton_does_not_fall_back_for_cpu_tensors():
    with lmm.backend("triton"), pytest.raises(lmm.UnavailableError, match="driver"):
        lmm.mm(torch.ones(2), torch.ones(2))


def test_a_backend_chosen_inside_a_compiled_function_is_used_or_refused(preparations):
    def product(x):
        with lmm.backend("interpreter"):
            return lmm.mm(x, x)

    assert torch.compile(product, backend="eager")(torch.ones(2, 2)).tolist() == [[2, 2], [2, 2]]
    assert len(preparations) == 1
    torch.compiler.reset()
    with pytest.raises(Exception, match="around the compiled call"):
        torch.compile(product, backend="eager", fullgraph=True)(torch.ones(2, 2))
