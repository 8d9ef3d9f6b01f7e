import copy

import pytest
import torch

import torch_layered_mm as lmm
from tests.quant.reference import assert_close, values_of

pytestmark = pytest.mark.filterwarnings("ignore:a weight in .* has become dense")


def packed(scheme="uint4-g16", **options):
    torch.manual_seed(0)
    return lmm.quantize(torch.randn(32, 32), scheme, **options)


@pytest.mark.parametrize(
    "function",
    [lambda x: x + 1, lambda x: torch.ones(32) * x, torch.sum, lambda x: x.norm(dim=1), torch.linalg.svdvals,
     torch.zeros_like, lambda x: torch.empty(32, 32).copy_(x), lambda x: torch.ones(32, 32).add_(x)],
)  # fmt: skip
def test_arithmetic_sees_the_values_and_gives_a_dense_result(function):
    got = function(packed())
    assert type(got) is torch.Tensor
    assert_close(got, function(values_of(packed())))


@pytest.mark.parametrize(
    ("scheme", "options"),
    [("uint4-g16", {}), ("nvfp4", {}), ("int2-g16", {"dim": 0}), ("int8-tensor", {"store": torch.int32})],
)
@pytest.mark.parametrize(
    "write",
    [
        lambda x, y: x.add_(y),
        lambda x, y: x.copy_(y),
        lambda x, y: setattr(x, "data", y),
        lambda x, y: x.data.mul_(0.337),
        lambda x, y: x.data[16:].add_(y[:16]),
        lambda x, y: x.detach().T[:16].copy_(y[:16]),
        lambda x, y: x.__setitem__(slice(16), y[:16]),
        lambda x, y: x.__setitem__(torch.tensor([1, 5]), 2.5),
        lambda x, y: x.addmm_(y, y),
        lambda x, y: torch.add(y, 1, out=x),
        lambda x, y: torch._foreach_add_([x], [y]),
        lambda x, y: torch.nn.init.constant_(x, torch.inf),
    ],
)
def test_a_write_never_rounds(write, scheme, options):
    x, other = torch.nn.Parameter(packed(scheme, **options)), torch.randn(32, 32)
    twin, earlier_view = x.dequantize(), x.T
    with pytest.warns(UserWarning, match="times its bytes.*quantize_model"):
        write(x, other)
    write(twin, other)
    assert type(x) is torch.nn.Parameter and not x.requires_grad
    assert torch.equal(x, twin)
    if write.__code__.co_names != ("setattr",):  # `.data =` leaves a dense tensor's views behind too
        assert torch.equal(earlier_view, twin.T)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheme", ["uint4-g16", "nf4-g32", "nvfp4"])
def test_writing_the_values_that_it_holds_changes_nothing(scheme):
    x = packed(scheme, search=True)
    before = copy.deepcopy(x)
    x.copy_(x.dequantize()).add_(0).lerp_(before, 0.3)
    x.data = x.dequantize()
    assert torch.equal(x.codes, before.codes) and torch.equal(values_of(x), values_of(before))


def test_a_parameter_that_is_asked_to_train_becomes_dense():
    layer, x = torch.nn.Linear(32, 32), torch.randn(3, 32)
    layer.weight = weight = torch.nn.Parameter(packed())
    assert isinstance(weight, lmm.QuantizedTensor) and not weight.requires_grad
    layer.requires_grad_(True)(x).sum().backward()
    assert layer.weight is weight and type(weight) is torch.nn.Parameter
    assert_close(weight, values_of(packed()))
    assert_close(weight.grad, x.double().sum(0).expand(32, 32))


def test_a_dense_view_s_values_keep_their_dtype():
    x = packed().to(torch.bfloat16)
    view = x[:8]
    x.add_(0.37)
    assert view.dequantize().dtype == torch.bfloat16 and torch.equal(view, x[:8])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheme", ["uint4-g16", "nvfp4"])
def test_a_power_of_two_rounds_nothing(scheme):
    assert torch.equal(values_of(packed(scheme).div_(4).mul_(-2)), values_of(packed(scheme)) / -2)


def test_a_refused_write_changes_nothing():
    x = packed("int8-tensor")
    for write in (lambda: x.add_(torch.ones(3)), lambda: x.expand(2, 32, 32).add_(torch.rand(2, 1, 1))):
        with pytest.raises((RuntimeError, lmm.InvalidInputError)):
            write()
    assert isinstance(x, lmm.QuantizedTensor) and torch.equal(values_of(x), values_of(packed("int8-tensor")))
