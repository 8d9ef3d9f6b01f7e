import pytest
import torch

import torch_layered_mm as lmm
from tests.op.cases import MM, assert_near, dense, packed, reference

pytestmark = pytest.mark.gpu


def layer(quantized, m):
    torch.manual_seed(0)
    call = dense(torch.bfloat16, lhs=(m, 1024), rhs=(1024, 256), bias=(256,)) | {"activation": "gelu"}
    call |= packed("rhs", (1024, 256), "int4-g128", torch.bfloat16) if quantized else {}
    return {name: x.cuda() if torch.is_tensor(x) else x for name, x in call.items()}


@pytest.mark.parametrize("m", [1, 256])
@pytest.mark.parametrize("quantized", [False, True])
def test_a_replay_reads_the_new_input(quantized, m):
    call, graph = layer(quantized, m), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = lmm.mm(**call, alpha=0.5)
    for _ in range(2):
        call["lhs"].normal_()
        graph.replay()
        assert_near(out, reference(**call, alpha=torch.tensor(0.5)))


@pytest.mark.parametrize("quantized", [False, True])
def test_a_training_step_is_captured(quantized):
    call, graph, side = layer(quantized, 64), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    x = call["lhs"].requires_grad_()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # PyTorch asks for a backward pass on a side stream before a capture
        torch.autograd.grad(MM(**call).sum(), x)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        (grad,) = torch.autograd.grad(MM(**call).sum(), x)
    x.detach().normal_()
    graph.replay()
    assert_near(grad, torch.autograd.grad(reference(**call).sum(), x)[0])
