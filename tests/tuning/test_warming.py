import pytest
import torch

import torch_layered_mm as lmm
from benchmarks.standin import standing_in
from tests.gpu.planning import problem_of
from torch_layered_mm.call.call import Call
from torch_layered_mm.gpu import prepare as gpu
from torch_layered_mm.gpu.tuning import table
from torch_layered_mm.tensor.unwrapping import unwrap
from torch_layered_mm.tuning.cases import make_call
from torch_layered_mm.tuning.warming import cases_of


@pytest.fixture
def model():
    model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.Linear(1024, 1024)).bfloat16()
    lmm.quantize_model(model, "int4-g128")
    return model


@pytest.mark.parametrize(
    ("scheme", "activation_scheme", "most"),
    [("int4-g128", None, 8), (None, None, 8), ("int8-channel", "int8-channel", 10)],
)
@pytest.mark.slow
def test_after_it_no_m_up_to_320_needs_another_kernel(scheme, activation_scheme, most):
    model = torch.nn.Linear(1024, 1024).bfloat16()
    lmm.quantize_model(model, scheme, activation_scheme=activation_scheme)
    with standing_in("h100") as launches, torch.no_grad():
        lmm.warmup(model, progress=False)
        warm = {metadata.hash for metadata, _ in launches}
        for m in (*range(1, 70), 127, 129, 255, 300, 320):
            for rows in ((m,), (1, m), (m, 1)):
                model(torch.empty(*rows, 1024, dtype=torch.bfloat16))
    assert {metadata.hash for metadata, _ in launches} == warm
    assert len(warm) <= most


def test_a_model_s_cases_have_the_keys_of_its_calls(model):
    (case,) = cases_of(model, [16])
    call = unwrap(Call.of(torch.empty(16, 1024, dtype=torch.bfloat16), model[0].weight.T, model[0].bias))[0]
    keys = {table.key(problem_of(each), None, False) for each in (call, make_call(case, "meta"))}
    assert keys == {"1x16x1024x1024 bfloat16 int4-g128"}


@pytest.mark.parametrize("tokens", [[], [0], 16, ["1"]])
def test_bad_tokens(model, tokens):
    with pytest.raises(lmm.InvalidInputError, match="tokens is"):
        lmm.warmup(model, tokens)


def test_on_the_cpu_no_count_of_tokens_compiles_afterwards():
    compiler = pytest.importorskip("torch_layered_mm.cpu.compiler")
    layer = lmm.Linear(96, 48, dtype=torch.bfloat16)
    lmm.quantize_model(layer, "uint2-g48")
    lmm.warmup(layer)
    compiled = compiler._compile.cache_info().misses
    for m in (*range(1, 20), 1000):
        layer(torch.ones(1, m, 96, dtype=torch.bfloat16))
    assert compiler._compile.cache_info().misses == compiled


def test_up_to_leaves_nothing_to_plan(model, monkeypatch):
    with standing_in("h100"), torch.no_grad():
        lmm.warmup(model, up_to=1300)
        monkeypatch.setattr(gpu, "prepare", None)
        for m in (2, 3, 300, 321, 513, 641, 769, 1281):
            assert model(torch.empty(1, m, 1024, dtype=torch.bfloat16)).shape == (1, m, 1024)
