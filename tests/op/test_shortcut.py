"""A call skips the dispatcher only when nothing there would see or change it."""

import itertools

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import torch_layered_mm as lmm
from torch_layered_mm.backends import cache, prepare
from torch_layered_mm.op.shortcut import layer_shortcut, shortcut

MM = torch.ops.layered.mm.default


@pytest.fixture(params=[None, "uint4-g32", "nvfp4"])
def layer(request):
    torch.manual_seed(0)
    layer = lmm.Linear(64, 32).requires_grad_(False)
    lmm.quantize_model(layer, request.param)
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad):  # a guard must notice each change too
        with mode():
            layer(torch.ones(5, 64))
    return layer


def values(layer):
    return (layer.weight.dequantize() if isinstance(layer.weight, lmm.QuantizedTensor) else layer.weight).double()


def assert_near(got, want):
    torch.testing.assert_close(got.double(), want, rtol=0, atol=1e-5)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_plain_call_takes_it(layer, mode):
    x = torch.randn(3, 64)
    want = (x.double() @ values(layer).T + layer.bias).relu()
    with mode():
        assert_near(layer_shortcut(x, layer.weight, layer.bias, "relu"), want)
        assert_near(
            shortcut("mm", [x, layer.weight.T, layer.bias, *[None] * 10], (None, None, "relu", None, None)), want
        )


def test_modes_and_the_profiler_see_the_operator(layer):
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    for mode in (Functions, Operators):
        for grad_mode in (torch.no_grad, torch.inference_mode):
            seen.clear()
            with grad_mode(), mode():
                layer(torch.ones(2, 64))
            assert seen.count(MM) == 1
    with torch.profiler.profile() as profile:
        layer(torch.ones(2, 64))
    assert "layered::mm" in [event.name for event in profile.events()]


@pytest.mark.usefixtures("ieee_layers")
def test_transforms_autocast_and_lazy_negation_apply(layer):
    x, weight = torch.randn(3, 64), values(layer)
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.bfloat16
    assert_near(layer(torch._neg_view(x)), -x.double() @ weight.T + layer.bias)
    assert_near(torch.vmap(layer)(x), x.double() @ weight.T + layer.bias)
    with forward_ad.dual_level():
        assert_near(forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x))).tangent, x.double() @ weight.T)
    layer.bias.requires_grad_()
    layer(x).sum().backward()
    assert layer.bias.grad.eq(3).all()


def test_a_result_made_without_grad_is_no_view(layer):
    with torch.no_grad(), lmm.backend("reference"):
        y = layer(torch.ones(2, 3, 64))
    assert y.add_(torch.ones((), requires_grad=True)).requires_grad


@pytest.mark.parametrize(
    ("x", "message"),
    [(torch.ones(()), "0 dimensions"), (torch.ones(2, 64).to_sparse(), "layout"), (torch.ones(2, 63), "same K")],
)
def test_errors_are_the_operator_s(layer, x, message):
    layer(torch.ones(2, 64))
    with pytest.raises(lmm.InvalidInputError, match=message):
        layer(x)


@pytest.fixture
def misses(monkeypatch):
    """The calls that no guard has served."""
    cache.forget_plans()
    found, signature_of = [], prepare.signature_of
    monkeypatch.setattr(prepare, "signature_of", lambda *args: found.append(args) or signature_of(*args))
    return found


def test_layers_that_differ_only_in_what_the_guard_sees(misses):
    x, weight = torch.randn(4, 64), torch.randn(32, 64)
    weights = [lmm.quantize(weight, "int4-g32", scale_dtype=dtype) for dtype in (torch.float16, torch.bfloat16)]
    weights.append(
        lmm.QuantizedTensor.from_parts(weights[0].codes, weights[0].scale.contiguous(), "int4-g32", dtype=x.dtype)
    )
    biases = [torch.randn(32), torch.randn(32).half(), torch.randn(64)[::2], torch.randn(1), torch.randn(4, 32)]
    for q, bias, lhs in itertools.product(weights, biases, (x, x.T.contiguous().T, x[:1].expand(4, 64))):
        assert_near(lmm.mm(lhs, q.T, bias), lhs.double() @ q.dequantize().double().T + bias)
    for q in weights:
        lmm.mm(x, q.T, biases[0])
    misses.clear()
    for q, rows in itertools.product(weights * 3, (1, 4, 2)):
        assert_near(lmm.mm(x[:rows], q.T, biases[0]), x[:rows].double() @ q.dequantize().double().T + biases[0])
    assert misses == []


@pytest.mark.parametrize("scheme", [None, "uint4-g32", "nvfp4"])
@pytest.mark.parametrize("front", ["typed", "operator"])
def test_every_epilogue_and_gather_mm_take_it(misses, monkeypatch, scheme, front):
    stack, bias = torch.randn(3, 64, 64) / 8, torch.randn(64)
    stack = lmm.quantize(stack, scheme) if scheme else stack
    dense, weight, experts = (stack.dequantize() if scheme else stack).double(), stack[0].T, stack.mT
    ours = lmm if front == "typed" else torch.ops.layered
    alpha = 0.5 if front == "typed" else torch.tensor(0.5)
    if scheme or front == "typed":
        monkeypatch.setattr("torch_layered_mm.call.call.Call.run", None)
    for tokens in (1, 5, 2, 40):
        x, ids = torch.randn(tokens, 64), torch.randint(3, (tokens, 2))
        sums = x.double() @ dense[0].T
        assert_near(ours.mm(x, weight, residual=x), sums + x)
        assert_near(ours.mm(x, weight, bias, alpha=alpha, activation="relu"), (sums / 2 + bias).relu())
        assert_near(ours.mm(x, weight, out_dtype=torch.float64), sums)
        assert_near(ours.gather_mm(x[:, None], experts, ids), torch.einsum("tk,tink->tin", x.double(), dense[ids]))
    assert len(misses) == 4


def test_a_tracer_records_the_operator(layer):
    assert MM in [node.target for node in make_fx(layer)(torch.ones(5, 64)).graph.nodes]
