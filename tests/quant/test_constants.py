import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import torch_layered_mm as lmm
from torch_layered_mm.quant.constants import constant
from torch_layered_mm.quant.parts import same_values


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "mxfp8", "nf4-g64", "iq4-g32", "uint4-g32", "int8-tensor"])
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_repeated_call_builds_no_tensor_from_a_list(scheme, backend):
    lmm.quantize_model(layer := lmm.Linear(128, 64), scheme, activation_scheme=scheme)
    ids, stack = torch.tensor([1, 0]), lmm.quantize(torch.randn(2, 16, 64), scheme)

    def call():
        rows = torch.nn.functional.embedding(ids, layer.weight).requires_grad_()
        lmm.gather_mm(layer(rows), stack.mT, ids).sum().backward()

    with lmm.backend(backend):
        call()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            call()
    assert "aten::lift_fresh" not in {event.name for event in profile.events()}


def test_what_is_kept_owes_nothing_to_the_call_that_made_it():
    values, x = (0.125, 77.0), torch.ones(2)
    with FakeTensorMode():
        constant(values, torch.float32, torch.ones(2))
    with torch.inference_mode(), torch.device("meta"):
        first = constant(values, torch.float32, x)
    assert constant(values, torch.float32, x) is first and constant(values, torch.float64, x).dtype == torch.float64
    assert type(first) is torch.Tensor and not first.is_inference() and tuple(first.tolist()) == values


@pytest.mark.gpu
def test_a_first_call_inside_a_capture():
    x, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = x * constant((3.0, 91.0), torch.float32, x)
    graph.replay()
    assert out.tolist() == [3, 91]


def test_parts_are_compared_without_rounding():
    assert same_values(torch.tensor([3], dtype=torch.uint8), torch.tensor([3.0]).half())
    assert not same_values(torch.tensor([2**24]), torch.tensor([2**24 + 1]))
    assert not same_values(torch.ones(1), torch.ones(1).double() + 1e-12)
