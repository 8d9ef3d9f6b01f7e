import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_layered_mm as lmm
from tests.compile.graphs import rewritten
from tests.quant.reference import assert_close, values_of


@pytest.mark.parametrize("scheme", [None, "uint4-g16", "nvfp4"])
def test_a_fused_activation_and_its_gradients(scheme):
    layer, x = lmm.Linear(32, 8, activation="gelu"), torch.randn(2, 3, 32, requires_grad=True)
    lmm.quantize_model(layer, scheme, strategy="auto:precision=ieee")
    actual, expected = layer(x), F.gelu(F.linear(x.double(), values_of(layer.weight), layer.bias.double()))
    assert isinstance(layer, torch.nn.Linear)
    assert_close(actual, expected)
    for leaf in (x, layer.bias):
        assert_close(*(torch.autograd.grad(y.sum(), leaf, retain_graph=True)[0] for y in (actual, expected)))


@pytest.mark.parametrize("scheme", ["int8-channel", "e4m3-g16", "mxfp8"])
def test_quantized_activations_pass_the_gradient_straight_through(scheme):
    layer, x = lmm.Linear(32, 8, bias=False), torch.randn(5, 32, requires_grad=True)
    lmm.quantize_model(layer, scheme, activation_scheme=scheme)
    expected = values_of(lmm.quantize(x, scheme)) @ values_of(layer.weight).T
    for run in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
        with torch.no_grad():
            assert_close(run(x), expected)
        assert_close(run(x), expected)
        assert_close(torch.autograd.grad(run(x).sum(), x)[0], values_of(layer.weight).sum(0).expand(5, 32))


def test_the_strategy_reaches_the_operator():
    layer = lmm.Linear(32, 8, dtype=torch.bfloat16, strategy="auto:precision=tf32")
    lmm.quantize_model(layer, "int4-g16")
    assert "scheme=int4-g16, strategy=auto:precision=tf32" in repr(layer)
    with pytest.raises(lmm.InvalidConfigError, match="precision=tf32 is for float32"):
        layer(torch.ones(32, dtype=torch.bfloat16))


@pytest.mark.parametrize(
    "options",
    [{"activation": "tanh"}, {"activation": "swiglu"}, {"activation_scheme": "int8-g8-mn"}, {"strategy": "fast"}],
)
def test_bad_options(options):
    with pytest.raises(lmm.LayeredError, match=next(iter(options))):
        lmm.Linear(8, 7, **options)


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "int8-channel", "e4m3-tensor", "uint8-b2x16"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_token_that_is_not_finite_spoils_no_other(scheme, bad):
    layer, x = lmm.Linear(32, 8), torch.randn(2, 2, 32)
    lmm.quantize_model(layer, "int8-channel", activation_scheme=scheme)
    x[0, 0] = 0
    want, x[0, 0, 5] = layer(x).flatten(0, 1), bad
    got = layer(x).flatten(0, 1)
    assert not got[0].isfinite().any() and torch.equal(got[1:], want[1:])


@torch.no_grad()
def test_each_token_has_its_own_global_scale():
    layer, x = lmm.Linear(32, 8), torch.randn(3, 32) * torch.tensor([[1e-4], [1], [1e4]])
    lmm.quantize_model(layer, "nvfp4", activation_scheme="nvfp4")
    for row, got in zip(x, layer(x), strict=True):
        want = values_of(lmm.quantize(row, "nvfp4")) @ values_of(layer.weight).T + layer.bias
        assert_close(got, want)
        assert_close(layer(row), want)
    assert_close(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x))


@pytest.mark.parametrize("scheme", ["int8-channel", "nvfp4"])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_quantized_activations_follow_autocast(scheme, requires_grad):
    layer, x = lmm.Linear(32, 8), torch.randn(3, 32, requires_grad=requires_grad)
    lmm.quantize_model(layer, "int8-channel", activation_scheme=scheme)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(x).dtype == (lmm.quantize(x, scheme) @ layer.weight.T).dtype == torch.bfloat16


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_options_are_checked_and_converted_where_they_are_set(mode):
    layer, x = lmm.Linear(64, 15), torch.randint(-127, 128, (3, 64)).float().index_fill(1, torch.tensor(0), 127)
    lmm.quantize_model(layer, "int8-channel")
    layer.strategy, layer.activation_scheme = lmm.Strategy(precision="ieee"), lmm.Scheme.parse("int8-channel")
    assert (layer.strategy, layer.activation_scheme) == ("auto:precision=ieee", "int8-channel")
    with mode():
        want = x.double() @ layer.weight.dequantize().double().T + layer.bias
        torch.testing.assert_close(layer(x).double(), want, atol=1e-3, rtol=0)
    for name, value in (("strategy", "fast"), ("activation_scheme", "int8"), ("activation", "swiglu")):
        with pytest.raises(lmm.LayeredError, match=name):
            setattr(layer, name, value)
    assert layer.activation is None and layer.strategy == "auto:precision=ieee"


def test_dequantizing_changes_only_the_exact_class():
    class Doubled(lmm.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    normed = torch.nn.utils.parametrizations.weight_norm(lmm.Linear(16, 16))
    model, x = torch.nn.Sequential(Doubled(64, 16), normed, lmm.Linear(16, 4)), torch.randn(3, 64)
    lmm.quantize_model(model, "int8-channel")
    before = model(x)
    torch.testing.assert_close(lmm.dequantize_model(model)(x), before, atol=1e-3, rtol=0)
    assert type(model[0]) is Doubled and type(model[2]) is torch.nn.Linear


def w8a8_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 16)).eval()
    lmm.quantize_model(model, "int8-channel", activation_scheme="int8-channel")
    return model, torch.randn(5, 32)


def lhs_schemes(graph):
    return [node.kwargs.get("lhs_scheme") for node in graph.nodes if node.target is torch.ops.layered.mm.default]


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_w8a8_model_multiplies_integers_unless_it_trains(strict):
    model, x = w8a8_model()
    program = torch.export.export(model, (x,), strict=strict).run_decompositions()
    assert lhs_schemes(program.graph) == ["int8-channel"] * 2
    with torch.no_grad():
        assert torch.equal(program.module()(x), model(x))
    training = torch.export.export(model.train(), (x,), strict=strict).run_decompositions()
    assert lhs_schemes(training.graph) == ["int8-channel", None]


def test_a_compiled_w8a8_model_multiplies_integers_and_keeps_its_gradients():
    model, x = w8a8_model()
    compiled, rewriter = rewritten(model)
    leaves = [x.requires_grad_(), model[0].bias, model[2].bias]
    out = compiled(x)
    assert lhs_schemes(rewriter.graphs[0]) == ["int8-channel"] * 2
    with torch.no_grad():
        assert torch.equal(out, model(x))
    ours, eager = (torch.autograd.grad(y.square().sum(), leaves) for y in (out, model(x)))
    torch.testing.assert_close(ours, eager)
