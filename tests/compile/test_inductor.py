import logging
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache, run_and_get_code

from tests.op.cases import MM, assert_near, make, reference
from torch_layered_mm.compile import LayeredPass, inductor
from torch_layered_mm.op import cache_key
from torch_layered_mm.op.gradients.autograd import LayeredMm

HOOK = "post_grad_custom_pre_pass"
CALL = "torch.ops.layered.mm.default("


@pytest.fixture(autouse=True)
def cold_caches():
    torch.compiler.reset()
    counters.clear()
    with fresh_cache():
        yield


def layer(x, w, b, r):
    return F.gelu(F.linear(x, w, b)) + r


def inputs(dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    return [torch.randn(shape).to(device, dtype) for shape in ((2, 5, 24), (20, 24), (20,), (2, 5, 20))]


@pytest.mark.parametrize(
    "how", [{"backend": "layered"}, {"options": {HOOK: LayeredPass()}}], ids=["backend", "plain_inductor"]
)
def test_a_layer_is_one_call(how, caplog):
    logger = logging.getLogger("torch_layered_mm.compile")
    with caplog.at_level(logging.INFO, logger.name):
        out, (code,) = run_and_get_code(torch.compile(layer, fullgraph=True, **how), *inputs(torch.bfloat16))
    assert_near(out, layer(*(x.double() for x in inputs(torch.bfloat16))))
    assert code.count(CALL) == 1
    assert "extern_kernels." not in code and "cpp_fused" not in code
    assert "folded gelu: 1, folded residual: 1, rewrote addmm: 1" in caplog.messages


def test_plain_inductor_is_left_as_it_was():
    torch.compile(lambda x: x @ x, backend="layered")(torch.randn(32, 32))
    _, (code,) = run_and_get_code(torch.compile(lambda x: x @ x), torch.randn(32, 32))
    assert CALL not in code


@pytest.mark.slow
def test_the_backend_is_found_without_an_import():
    program = (
        "import sys, torch\n"
        "x = torch.ones(32, 32)\n"
        "assert 'torch_layered_mm' not in sys.modules\n"
        "compiled = torch.compile(lambda x: (x @ x).relu(), backend='layered')\n"
        "with torch.profiler.profile() as profile:\n"
        "    assert compiled(x).unique().tolist() == [32]\n"
        "assert 'layered::mm' in [event.key for event in profile.key_averages()]\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ)


def test_the_users_own_pass_still_runs():
    seen = []
    options = {HOOK: lambda graph: seen.extend(node.target for node in graph.nodes)}
    _, (code,) = run_and_get_code(torch.compile(layer, backend="layered", options=options), *inputs())
    assert torch.ops.aten.addmm.default in seen
    assert CALL in code
    assert LayeredPass(after=options[HOOK]).uuid() is None
    assert LayeredPass(after=LayeredPass()).uuid() not in (None, LayeredPass().uuid())


def test_the_cache_serves_the_same_pass_and_no_other(monkeypatch):
    def hits():
        torch.compiler.reset()
        assert_near(torch.compile(layer, backend="layered")(*inputs()), layer(*inputs(torch.float64)))
        return counters["inductor"]["fxgraph_cache_hit"]

    assert [hits(), hits()] == [0, 1]
    monkeypatch.setattr(inductor, "fingerprint", lambda: "another release")
    assert hits() == 1


def test_another_release_gets_its_own_backward(monkeypatch):
    def gradient():
        torch.compiler.reset()
        x = torch.ones(4, 4, requires_grad=True)
        torch.compile(lambda x: MM(x, weight))(x).backward(weight)
        return x.grad.unique().item()

    weight = torch.ones(4, 4)
    assert gradient() == 4
    monkeypatch.setattr(LayeredMm, "gradients", lambda call, out, grad, *rest: {"lhs": MM(MM(grad, grad), grad)})
    assert gradient() == 4  # the cache does answer, so only its key can bring the change
    monkeypatch.setattr(cache_key, "fingerprint", lambda: "another release")
    assert gradient() == 16


@pytest.mark.full
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_training_with_dynamic_m(dtype):
    call = make("uint4_words", dtype)
    torch.manual_seed(0)
    weight, bias = torch.randn(16, 16).to(dtype).requires_grad_(), torch.randn(16).to(dtype).requires_grad_()

    def model(op, x, weight, bias):
        return F.silu(op(**call | {"lhs": F.gelu(F.linear(x, weight, bias)) + x}))

    compiled = torch.compile(model, backend="layered", fullgraph=True)
    for m in (9, 40):
        x = torch.randn(2, m, 16).to(dtype).requires_grad_()
        torch._dynamo.mark_dynamic(x, 1)
        twins = [leaf.detach().double().requires_grad_() for leaf in (x, weight, bias)]
        ours = torch.autograd.grad(compiled(MM, x, weight, bias).sum(), (x, weight, bias))
        for pair in zip(ours, torch.autograd.grad(model(reference, *twins).sum(), twins), strict=True):
            assert_near(*pair)
    assert counters["stats"]["unique_graphs"] == 1


def test_a_compiled_graph_runs_the_kernels(device):
    tensors = inputs(device=device)
    assert_near(torch.compile(layer, backend="layered")(*tensors), layer(*inputs(torch.float64)))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["inductor", "layered"])
def test_reduce_overhead(backend):
    call = make("uint4_words", torch.bfloat16, "cuda")
    weight = torch.randn(16, 16, dtype=torch.bfloat16, device="cuda")

    def model(op, x, weight):
        return F.gelu(op(**call | {"lhs": x @ weight}))

    compiled = torch.compile(model, backend=backend, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # warm-up, recording, and two replays
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.randn(3, 16, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        twin = x.detach().double().requires_grad_()
        out, expected = compiled(MM, x, weight), model(reference, twin, weight.double())
        assert_near(out, expected)
        assert_near(torch.autograd.grad(out.sum(), x)[0], torch.autograd.grad(expected.sum(), twin)[0])
    assert counters["inductor"]["cudagraph_skips"] == 0
