import pytest
import torch

import torch_layered_mm as lmm
from torch_layered_mm.backends import find

DTYPES = {"int8": torch.int8, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


@pytest.mark.parametrize(
    ("level", "k", "dtype", "scale_dtype", "symmetric"),
    [
        ("channel", 2500, torch.bfloat16, torch.float32, False),
        ("g128", 576, torch.float16, torch.float16, True),
        ("g24", 100, torch.float32, torch.bfloat16, False),
    ],
)
@pytest.mark.parametrize("value", DTYPES)
def test_it_matches_pytorch_s_casts_and_the_cpu_path(device, value, level, k, dtype, scale_dtype, symmetric):
    torch.manual_seed(0)
    x = (torch.randn(2, 3, k) * torch.logspace(-7, 1, k)[torch.randperm(k)]).to(dtype)
    x[0, 0], x[0, 1] = 0, -3
    scheme = lmm.Scheme.parse(f"{value}-{level}")
    tensors = (x.to(device),)
    codes, scale = (part.cpu() for part in find("quantize", tensors, (str(scheme), scale_dtype, symmetric))(tensors))

    quotient = x.float() / scale.float().repeat_interleave(scheme.block[1] or k, -1)[..., :k]
    assert torch.equal(codes, (quotient.round() if value == "int8" else quotient).to(DTYPES[value]).view(torch.uint8))
    assert torch.equal(scale, lmm.quantize(x, scheme, scale_dtype=scale_dtype, symmetric_range=symmetric).scale)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_nan_and_inf_spoil_their_own_row_only(device, bad):
    x = torch.ones(3, 64)
    x[1, 40] = bad
    rows = lmm.quantize(x.to(device), "e4m3-channel", check=False)
    finite = (rows @ torch.ones(64, 8, device=device)).isfinite().cpu()
    assert finite.all(1).tolist() == finite.any(1).tolist() == [True, False, True]


def test_the_range_is_symmetric_only_when_asked(device):
    x = torch.tensor([[-1.0, 0.5] * 16], device=device)
    for symmetric, lowest in ((False, -128), (True, -127)):
        codes = lmm.quantize(x, "int8-channel", symmetric_range=symmetric, check=False).codes
        assert codes.view(torch.int8).min() == lowest


@pytest.mark.parametrize("scale_dtype", [None, torch.float32])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("value", DTYPES)
def test_the_top_of_a_dtype_stays_finite(device, value, dtype, scale_dtype):
    x = torch.tensor([[1, 0.5], [-1, 0.5], [1, -1]], dtype=dtype).repeat(1, 8) * torch.finfo(dtype).max
    got = lmm.quantize(x.to(device), f"{value}-channel", scale_dtype=scale_dtype, check=False).dequantize()
    torch.testing.assert_close(got.cpu(), x, rtol=0.02, atol=0)
