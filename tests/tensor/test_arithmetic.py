import pytest
import torch

import torch_layered_mm as lmm
from tests.quant.reference import assert_close, values_of

pytestmark = pytest.mark.filterwarnings("ignore:writing into a QuantizedTensor")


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
    [("uint4-g16", {}), ("nvfp4", {}), ("mxfp4", {"dim": 0}), ("int8-tensor", {"store": torch.int32})],
)
@pytest.mark.parametrize(
    "write",
    [
        lambda x, y: x.add_(y),
        lambda x, y: x.copy_(y),
        lambda x, y: setattr(x, "data", y),
        lambda x, y: x.data.mul_(0.337),
    ],
)
def test_a_write_rounds_again(write, scheme, options):
    x, other = packed(scheme, **options), torch.randn(32, 32)
    twin = x.dequantize()
    with pytest.warns(UserWarning, match="rounds it"):
        write(x, other)
    write(twin, other)
    assert torch.equal(values_of(x), values_of(lmm.quantize(twin, scheme, **options)))


def test_a_write_keeps_an_order_and_float_zeros():
    stored, values = packed("uint8-g16"), torch.randn(32, 32)
    parts = {"zero": stored.zero.half(), "order": torch.randperm(32), "global_scale": torch.rand(32, 1)}
    x = lmm.QuantizedTensor.from_parts(stored.codes, stored.scale, "uint8-g16", dtype=torch.float32, **parts)
    assert_close(values_of(x.copy_(values)), values, 0.01)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheme", ["uint4-g16", "nvfp4"])
def test_a_power_of_two_rounds_nothing(scheme):
    assert torch.equal(values_of(packed(scheme).div_(4).mul_(-2)), values_of(packed(scheme)) / -2)


def test_a_refused_write_changes_nothing():
    x = packed("int8-tensor")
    for write, message in ((lambda: x.add_(torch.nan), "holds NaN"), (lambda: x[:4].add_(5), "shares its scale")):
        with pytest.raises(lmm.InvalidInputError, match=message):
            write()
    assert torch.equal(values_of(x), values_of(packed("int8-tensor")))
