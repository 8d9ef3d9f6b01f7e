import pytest
import torch

import torch_layered_mm as lmm
from tests.gpu.kernels.operands import ACTIVATIONS, check_product, dense, integers, quantized


@pytest.mark.parametrize("split_k", [1, 3])
@pytest.mark.parametrize("scheme", [None, "int4-g32"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_term_in_its_order(device, activation, scheme, split_k):
    torch.manual_seed(0)
    rhs = quantized(44, 320, scheme=scheme) if scheme else dense(44, 320)
    terms = {
        "alpha": integers(5, 1) / 16,
        "bias": integers(44, dtype=torch.bfloat16),
        "residual": integers(2, 5, 22 if activation == "swiglu" else 44, dtype=torch.float16),
    }
    strategy = f"auto:split_k={split_k}"
    check_product(
        device, dense(2, 5, 320), rhs, **terms, activation=activation, out_dtype=torch.float32, strategy=strategy
    )


@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_a_wide_block_is_written_in_pieces(device, activation):
    terms = {"bias": integers(300), "residual": integers(70, 150 if activation else 300)}
    strategy = "auto:block=128x256x32"
    check_product(device, dense(70, 64), dense(300, 64), **terms, activation=activation, strategy=strategy)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_activations_over_the_whole_range(device, activation, dtype):
    far = torch.tensor([20, 1e2, 1e4, 1e10, 1e30, 1e-10, 1e-30], dtype=dtype)
    x = torch.cat([torch.linspace(-9, 9, 1009, dtype=dtype), far, -far, torch.tensor([torch.nan])])[:, None]
    got = lmm.mm(x.to(device), torch.ones(1, 1, dtype=dtype, device=device), activation=activation).cpu()
    eps = torch.finfo(dtype).eps
    torch.testing.assert_close(
        got.double(), ACTIVATIONS[activation](x.double()), rtol=4 * eps, atol=4 * eps, equal_nan=True
    )


def test_an_integer_output(device):
    terms = {name: integers(12, dtype=torch.int32) for name in ("alpha", "bias", "residual")}
    lhs, rhs = dense(9, 64, dtype=torch.int8), dense(12, 64, dtype=torch.int8)
    assert check_product(device, lhs, rhs, **terms, activation="relu").dtype == torch.int32
