import math
import multiprocessing
import os

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

import torch_layered_mm as lmm
from tests.native.cases import K, Layers, assert_computes, assert_keeps_infinities, inputs, operator_calls
from tests.op.cases import CASES, MM, assert_near, make, reference
from torch_layered_mm.cpu import compiler

WRAPPERS = [pytest.param(False, id="python"), pytest.param(True, id="cpp", marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    counters.clear()
    with torch.no_grad():
        yield


def compiled_for_any_rows(model, cpp_wrapper):
    compiled = torch.compile(model, fullgraph=True, options={"cpp_wrapper": cpp_wrapper})
    example = inputs(7)
    for x in example:
        torch._dynamo.mark_dynamic(x, 0)
    compiled(*example)
    return compiled


@pytest.mark.parametrize("cpp_wrapper", WRAPPERS)
def test_a_graph_calls_the_kernels_for_any_rows_and_from_the_cache(cpp_wrapper):
    model = Layers()
    with fresh_cache():
        for hits in (0, 1):
            torch.compiler.reset()
            compiled = compiled_for_any_rows(model, cpp_wrapper)
            with operator_calls() as calls:
                for tokens in (2, 4, 5, 70):
                    assert_computes(compiled, model, tokens)
            assert calls == []
            assert counters["inductor"]["fxgraph_cache_hit"] == hits
            assert counters["stats"]["unique_graphs"] == 1 + hits
            assert all(map(torch.equal, compiled(*inputs(5))[1:], model(*inputs(5))[1:]))
            assert_keeps_infinities(compiled, model)


def test_the_backend_is_read_as_the_graph_runs():
    compiled = compiled_for_any_rows(model := Layers(), cpp_wrapper=False)
    with lmm.backend("reference"), operator_calls() as calls:
        assert_computes(compiled, model, 7)
    assert sorted(calls) == ["layered::gather_mm", "layered::mm", "layered::mm"]


def test_a_process_that_may_not_compile_takes_the_operator(monkeypatch):
    compiled = compiled_for_any_rows(model := Layers(), cpp_wrapper=False)
    monkeypatch.setattr(compiler, "can_execute", lambda: False)
    monkeypatch.setattr("torch_layered_mm.cpu.notice._said", False)
    with pytest.warns(UserWarning, match="may not make memory executable"):
        assert_computes(compiled, model, 3)


@pytest.mark.slow
@pytest.mark.parametrize("cpp_wrapper", [False, True])
def test_every_layout(cpp_wrapper):
    calls = [make(name, torch.float32) for name in CASES]
    compiled = torch.compile(lambda: [MM(**call) for call in calls], options={"cpp_wrapper": cpp_wrapper})
    for out, call in zip(compiled(), calls, strict=True):
        assert_near(out, reference(**call))


@pytest.mark.parametrize("cpp_wrapper", WRAPPERS)
def test_inside_a_branch(cpp_wrapper):
    weight = lmm.quantize(torch.randn(32, K), "int4-g32")
    parts = {"rhs": weight.codes.T, "rhs_scale": weight.scale.T, "rhs_scheme": "int4-g32"}

    def branches(flag, x):
        return torch.cond(flag, lambda x: MM(x, **parts), lambda x: MM(x, **parts, activation="relu"), (x,))

    compiled, x = torch.compile(branches, options={"cpp_wrapper": cpp_wrapper}), torch.randn(1, K)
    compiled(torch.tensor(True), x)
    with operator_calls() as calls:
        assert_near(compiled(torch.tensor(True), x), reference(x, **parts))
        assert_near(compiled(torch.tensor(False), x), reference(x, **parts).relu())
    assert calls == []


def test_sizes_that_are_not_rows_stay_with_the_operator():
    compiled = torch.compile(lambda x, y: MM(x, y), dynamic=True)
    for n, k in ((20, 33), (40, 17)):
        x, y = torch.randn(3, k).bfloat16(), torch.randn(k, n).bfloat16()
        assert_near(compiled(x, y), reference(x, y))
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.slow
def test_a_forked_child_keeps_to_one_thread():
    weight, x = lmm.quantize(torch.randn(1024, 1024), "int4-g32"), torch.randn(1, 1024)
    compiled, threads = (
        torch.compile(lambda x: lmm.mm(x, weight.T), options={"cpp_wrapper": True}),
        torch.get_num_threads(),
    )
    torch.set_num_threads(2)
    try:
        want = compiled(x).tolist()
        child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(compiled(x).tolist() != want))
        child.start()
        child.join(60)
        child.kill()
    finally:
        torch.set_num_threads(threads)
    assert child.exitcode == 0 and all(map(math.isfinite, want[0]))
