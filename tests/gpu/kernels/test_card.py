"""Faults that only a real card can show."""

import pytest
import torch

import torch_layered_mm as lmm
from tests.gpu.kernels.operands import check_product, dense, quantized

pytestmark = pytest.mark.gpu


def problem(m, n, k, device="cuda"):
    lhs, rhs = dense(m, k), quantized(n, k, scheme="int4-g128")
    weight = {"rhs": rhs.data.to(device).T, "rhs_scale": rhs.scale.to(device).T, "rhs_scheme": rhs.scheme}
    return lhs.data.to(device), weight | {"out_dtype": torch.float64}, lhs.values @ rhs.values.T


def test_a_side_stream():
    x, weight, want = problem(4, 256, 1024)
    lmm.mm(x, **weight)
    late, stream = torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)  # a launch on another stream would overtake the copy
        got = lmm.mm(late.copy_(x), **weight)
    torch.cuda.synchronize()
    assert torch.equal(got.cpu(), want)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_card_than_the_current_one():
    for device in ("cuda:0", "cuda:1"):
        x, weight, want = problem(4, 256, 1024, device)
        assert torch.equal(lmm.mm(x, **weight).cpu(), want)
        assert torch.cuda.current_device() == 0
    with pytest.raises(lmm.InvalidInputError, match="device"):
        lmm.mm(x.to("cuda:0"), **weight)


def test_a_first_call_in_a_capture_and_two_graphs_together():
    problems, graphs, outputs = [problem(3, 200, 2176) for _ in range(2)], [], []
    for x, weight, _ in problems:
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            outputs.append(lmm.mm(x, **weight))
    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(20):
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    assert all(torch.equal(got.cpu(), want) for got, (_, _, want) in zip(outputs, problems, strict=True))


def test_the_interpreter_refuses_gpu_tensors():
    x = torch.ones(4, 4, device="cuda")
    with lmm.backend("interpreter"), pytest.raises(lmm.InvalidInputError, match="CPU tensors"):
        lmm.mm(x, x)


@pytest.mark.parametrize("scheme", [None, "int4-g128"])
@pytest.mark.parametrize("m", [1, 16, 32, 64, 256, 2048])
def test_full_size_plans_have_no_races(device, m, scheme):
    lhs, rhs = dense(m, 2048), quantized(4096, 2048, scheme=scheme) if scheme else dense(4096, 2048)
    for _ in range(3):
        check_product(device, lhs, rhs, out_dtype=torch.float32)
