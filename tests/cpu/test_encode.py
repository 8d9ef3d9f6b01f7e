import math

import pytest
import torch

import torch_layered_mm as lmm
from tests.cpu.guarded import guarded
from torch_layered_mm.backends import find

FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def both(x, scheme, **options):
    assert find("quantize", (x,), (scheme, options["scale_dtype"], False))((x,)) is not None
    ours = lmm.quantize(guarded(x), scheme, check=False, **options)
    with lmm.backend("reference"):
        return ours, lmm.quantize(x, scheme, check=False, **options)


@pytest.mark.parametrize("scheme", ["int8-channel", "e4m3-g128", "e5m2-g48"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_bits_are_those_of_pytorch_s_operations(instruction_set, scheme, dtype):
    top = math.log10(torch.finfo(dtype).max) - 1
    x = (torch.randn(2, 60, 203) * torch.logspace(-1.2 * top - 4, top, 60)[:, None]).to(dtype)
    x[0, 0], x[0, 1], x[0, 2], x[0, 3] = 0, -2.5, torch.arange(203) / 2 - 50, torch.arange(203) * 0.5 + 26
    for options in ({"scale_dtype": torch.float32}, {"scale_dtype": dtype, "symmetric_range": True}):
        ours, theirs = both(x, scheme, **options)
        assert torch.equal(ours.codes, theirs.codes) and torch.equal(ours.scale, theirs.scale)
        assert ours.scale.movedim(-1, 0).is_contiguous() and theirs.scale.movedim(-1, 0).is_contiguous()


@pytest.mark.parametrize(
    ("scheme", "dtype"), [("e4m3-channel", torch.float8_e4m3fn), ("e5m2-channel", torch.float8_e5m2)]
)
def test_fp8_rounds_as_pytorch_s_cast(kernels, scheme, dtype):
    x = torch.arange(2**16).short().view(torch.float16).float()
    x = x[x.abs() <= torch.finfo(dtype).max]
    ours = lmm.quantize(x, scheme, check=False)
    assert ours.scale == 1 and torch.equal(ours.codes, x.to(dtype).view(torch.uint8))


@pytest.mark.parametrize("scheme", ["int8-g32", "e4m3-g32"])
def test_nan_and_inf_reach_their_own_scale_alone(kernels, scheme):
    x = torch.randn(3, 70)
    x[0, 0], x[1, 69], x[2, 40] = math.nan, math.inf, -math.inf
    ours, theirs = both(x, scheme, scale_dtype=torch.bfloat16)
    assert (~ours.scale.isfinite()).nonzero().tolist() == [[0, 0], [1, 2], [2, 1]]
    torch.testing.assert_close(ours.dequantize(), theirs.dequantize(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("scheme", ["int8-channel", "e4m3-g32", "int8-g20"])
def test_a_layer_quantizes_its_input(kernels, scheme):
    layer = lmm.Linear(96, 40, activation_scheme=scheme)
    lmm.quantize_model(layer, "int8-channel")
    for shape in ((2, 1, 96), (3, 7, 96), (96,), (5, 192)):
        x = torch.randn(shape)[..., :96]
        want = lmm.quantize(x, scheme).dequantize().double() @ layer.weight.dequantize().double().T + layer.bias
        with torch.no_grad():
            torch.testing.assert_close(layer(x).double(), want, rtol=0, atol=2e-6)
