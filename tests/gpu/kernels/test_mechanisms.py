"""What only some plans use."""

import pytest
import torch

import torch_layered_mm as lmm
from tests.gpu.kernels.operands import check_product, dense, integers, quantized
from tests.quant.reference import values_of

SCHEMES = [
    "int4-g128",
    "uint4-g32",
    "int2-g64",
    "int8-channel",
    "e4m3-b16x128",
    "mxfp4",
    "nvfp4",
    "nf4-g64",
    "uint8-g96",
]


def checked_if_available(device, lhs, rhs, **options):
    try:
        check_product(device, lhs, rhs, **options)
    except lmm.UnavailableError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize(("m", "k", "warps"), [(1, 1024, 8), (3, 1312, 4)])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_k_split_among_warps(device, scheme, m, k, warps):
    options = {"bias": integers(40), "out_dtype": torch.float32, "strategy": f"auto:x_warp_split={warps}"}
    checked_if_available(device, dense(m, k), quantized(40, k, scheme=scheme), **options)


@pytest.mark.parametrize(("m", "strategy"), [(3, "auto:x_warp_split=4"), (9, None), (130, None)])
@pytest.mark.parametrize("lhs_scheme", ["int8-channel", "int8-g64"])
@pytest.mark.parametrize("scheme", ["int4-g128", "int4-channel", "int2-g64"])
def test_narrow_integers_multiply_as_int8(device, scheme, lhs_scheme, m, strategy):
    lhs, rhs = quantized(m, 576, scheme=lhs_scheme), quantized(136, 576, scheme=scheme)
    assert str(lmm.explain(**lhs.arguments("lhs"), **rhs.arguments("rhs"), gpu="h100")).count("multiplied as int8") == 2
    checked_if_available(device, lhs, rhs, out_dtype=torch.float32, strategy=strategy)


def test_a_group_shorter_than_a_line_is_widened_instead(device):
    lhs, rhs = quantized(9, 576, scheme="int8-channel"), quantized(136, 576, scheme="int2-g32")
    check_product(device, lhs, rhs, out_dtype=torch.float32)


@pytest.mark.parametrize("m", [64, 130, 300])
@pytest.mark.parametrize("scheme", ["int4-g128", "uint4-g32", "nvfp4"])
def test_fused_decoding_at_middle_sizes(device, scheme, m):
    check_product(device, dense(m, 288), quantized(136, 288, scheme=scheme), out_dtype=torch.float32)


@pytest.mark.parametrize("scheme", ["mxfp4", "mxfp8", "nvfp4"])
def test_block_scaled_instructions(device, scheme):
    lhs, rhs = (quantized(rows, 288, scheme=scheme) for rows in (130, 72))
    if scheme == "nvfp4":  # the instructions take no sign from a scale
        lhs, rhs = (
            x._replace(
                values=x.values * x.scale.double().sign().repeat_interleave(16, 1),
                scale=x.scale.double().abs().to(x.scale.dtype),
            )
            for x in (lhs, rhs)
        )
    checked_if_available(device, lhs, rhs, out_dtype=torch.float32, strategy="auto:x_scaling=native")


@pytest.mark.parametrize("split_k", [1, 3])
def test_a_dependent_launch(device, split_k):
    strategy = f"auto:x_dependent_launch=true,split_k={split_k}"
    checked_if_available(device, dense(9, 800), quantized(72, 800, scheme="int4-g32"), strategy=strategy)


@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_the_tma_store_at_ragged_edges(device, activation):
    strategy = "tma:block=128x256x64,warps=8,x_tma_store=true"
    checked_if_available(device, dense(130, 72), dense(272, 72), activation=activation, strategy=strategy)


@pytest.mark.parametrize("m", [1, 70])
@pytest.mark.parametrize("scheme", ["uint4-g32", "uint8-g32", "uint2-g16"])
def test_float16_zeros_with_fractions_keep_each_value_s_own_precision(device, scheme, m):
    torch.manual_seed(0)
    stored = lmm.quantize(torch.randn(40, 256).half(), scheme)
    zero = (stored.zero + torch.randn(stored.zero.shape) * torch.logspace(-3, 3.5, 40)[:, None]).half()
    weight = lmm.QuantizedTensor.from_parts(stored.codes, stored.scale, scheme, zero=zero, dtype=torch.float16)
    picks = torch.eye(256, dtype=torch.float16, device=device)[3 : 3 + m]
    got = lmm.mm(picks, weight.to(device).T, out_dtype=torch.float32).cpu()
    torch.testing.assert_close(got.double(), values_of(weight).T[3 : 3 + m], rtol=2**-10, atol=2**-24)
