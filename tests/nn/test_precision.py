"""Beside a quantized weight, a layer's float32 input is multiplied as int16 on the CPU."""

import pytest
import torch
import torch.nn.functional as F

import torch_layered_mm as lmm
from tests.quant.reference import assert_close, values_of
from torch_layered_mm.cpu.processor import host
from torch_layered_mm.nn.precision import layer_strategy

pytestmark = pytest.mark.skipif(not host().instruction_sets, reason="needs the CPU kernels")
INT16 = "auto:precision=int16"


def layer_of(scheme="int4-g32", **options):
    torch.manual_seed(0)
    layer = lmm.Linear(256, 48, bias=False, **options)
    lmm.quantize_model(layer, scheme)
    return layer


@pytest.mark.parametrize("scheme, span", [("int4-g32", 32), ("uint4-g128", 128), ("int8-channel", 128)])
@pytest.mark.parametrize("rows", [1, 9])
def test_the_error_is_bounded_by_each_span_s_own_peak(scheme, span, rows):
    layer, x = layer_of(scheme), torch.randn(rows, 256)
    x[0, 3] = 3e4  # an outlier coarsens only its own span of its own row
    values, got = values_of(layer.weight), layer(x)
    assert torch.equal(got, lmm.mm(x, layer.weight.T, strategy=INT16))
    peaks = x.double().abs().unflatten(1, (-1, span)).amax(2).repeat_interleave(span, 1)
    bound = (peaks / 2**15 + x.abs() * 2**-21) @ values.abs().T
    assert ((got - x.double() @ values.T).abs() <= bound).all()


def test_only_a_layer_without_a_precision_rounds():
    layer, x = layer_of(), torch.randn(5, 256)
    exact = lmm.mm(x, layer.weight.T)
    assert_close(exact, x.double() @ values_of(layer.weight).T, 1e-6)
    assert torch.equal(F.linear(x, layer.weight), exact) and not torch.equal(layer(x), exact)
    assert layer.strategy is None and "strategy" not in repr(layer)
    for own in ("auto", "auto:batch_invariant", "simple"):
        assert torch.equal(layer_of(strategy=own)(x), layer(x))
    for own in ("auto:precision=ieee", "auto:precision=int8"):
        assert torch.equal(layer_of(strategy=own)(x), lmm.mm(x, layer.weight.T, strategy=own))


def test_other_calls_keep_their_strategy():
    packed, x = layer_of().weight, torch.ones(256)
    for rows, weight in ((x, packed.dequantize()), (x.double(), packed), (x.half(), packed), (x.to("meta"), packed)):
        assert layer_strategy(rows, weight, None) is None


@pytest.mark.parametrize("odd", [torch.nan, torch.inf, 1e-38])
def test_a_row_that_integers_cannot_hold_is_multiplied_in_float32(odd):
    layer, x = layer_of(), torch.randn(3, 256)
    before = layer(x)
    x[1, :32] = 0
    x[1, 7] = odd
    torch.testing.assert_close(layer(x)[1], lmm.mm(x, layer.weight.T)[1], rtol=0, atol=0, equal_nan=True)
    assert torch.equal(layer(x)[::2], before[::2])


@pytest.mark.parametrize("scheme, tolerance", [("int4-g32", 1e-6), ("int8-b32x32", 1e-4)])
@pytest.mark.parametrize("size", [1, 1e-20])
def test_gradients(scheme, tolerance, size):
    layer, x, grad = layer_of(scheme), torch.randn(5, 256, requires_grad=True), torch.randn(5, 48) * size
    assert torch.equal(layer(x), layer(x.detach()))
    assert_close(torch.autograd.grad(layer(x), x, grad)[0], grad.double() @ values_of(layer.weight), tolerance)


@pytest.mark.parametrize("strategy", [None, "auto:batch_invariant", "auto:precision=ieee"])
def test_compiled_and_exported_layers_round_alike(strategy):
    torch.compiler.reset()
    layer, x = layer_of(strategy=strategy, activation="swiglu"), torch.randn(5, 256)
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x))
    assert torch.equal(torch.export.export(layer, (x,)).module()(x), layer(x))


@pytest.mark.parametrize("gpu", ["h100", "mi300x"])
@pytest.mark.parametrize("strategy", [None, "simple_unit"])
def test_a_program_that_was_exported_on_the_cpu_gets_the_same_gpu_plan(gpu, strategy):
    weight, x = layer_of().weight, torch.randn(5, 256)
    own, added = (
        lmm.explain(x, weight.T, strategy=s, gpu=gpu) for s in (strategy, layer_strategy(x, weight, strategy))
    )
    assert own.strategy == added.strategy
