"""The matmul kernel on dense operands: shapes, layouts, algorithms and dtypes."""

import pytest
import torch

import torch_layered_mm as lmm
from tests.gpu.kernels.operands import check_product, column_major, dense, quantized, require_descriptors
from torch_layered_mm.call.strategy import ALGORITHM_NAMES

SHAPES = [(256, 256, 256), (100, 100, 100), (100, 99, 100), (100, 100, 99), (23, 1, 17), (1, 256, 256), (1, 255, 101)]
FLOAT8S = [torch.float8_e4m3fn, torch.float8_e5m2]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("batch", [(), (2,)], ids=["plain", "batched"])
@pytest.mark.parametrize("layout", ["rr", "rc", "cr", "cc"])
@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
def test_every_layout(device, m, n, k, layout, batch):
    lhs, rhs = dense(*batch, m, k), dense(*batch, n, k)
    check_product(
        device, lhs.map(column_major) if layout[0] == "c" else lhs, rhs.map(column_major) if layout[1] == "r" else rhs
    )


@pytest.mark.parametrize("algorithm", ALGORITHM_NAMES)
def test_every_algorithm_with_tails_and_broadcasting(device, algorithm):
    if algorithm in ("tma", "specialized"):
        require_descriptors(device)
    m = 3 if "vecmat" in algorithm else 19 if "unit" in algorithm or algorithm == "naive" else 131
    check_product(
        device, dense(m, 136, dtype=torch.float16), dense(2, 35, 136, dtype=torch.float16), strategy=algorithm
    )


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float64,
        torch.float32,
        torch.float16,
        *FLOAT8S,
        torch.int8,
        torch.uint8,
        torch.int16,
        torch.int32,
        torch.int64,
    ],
)
@pytest.mark.parametrize("m", [1, 70])
def test_every_dtype(device, dtype, m):
    check_product(device, dense(m, 80, dtype=dtype), dense(24, 80, dtype=dtype))


def test_the_two_fp8_types_mix(device):
    check_product(device, dense(20, 96, dtype=FLOAT8S[0]), dense(24, 96, dtype=FLOAT8S[1]), out_dtype=torch.float32)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64])
def test_integers_use_their_whole_range_and_wrap(device, dtype):
    limits = torch.iinfo(dtype)
    lhs, rhs = (torch.randint(limits.min, limits.max, shape, dtype=dtype) for shape in ((9, 40), (40, 12)))
    got = lmm.mm(lhs.to(device), rhs.to(device)).cpu()
    assert torch.equal(got, (lhs.long() @ rhs.long()).to(got.dtype))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("m", [1, 5, 70])
def test_real_values_are_as_close_as_pytorch_s(device, dtype, m):
    lhs, rhs = torch.randn(m, 300).to(dtype), torch.randn(300, 40).to(dtype)
    want = torch.tensor(
        (lhs.double().numpy().astype("longdouble") @ rhs.double().numpy().astype("longdouble")).astype("float64")
    )
    theirs = ((lhs @ rhs).double() - want).abs().max()
    assert (lmm.mm(lhs.to(device), rhs.to(device)).cpu().double() - want).abs().max() <= 2 * theirs


@pytest.mark.parametrize(
    ("lhs", "rhs"),
    [((40,), (40,)), ((40,), (2, 40, 6)), ((2, 5, 40), (40,)), ((2, 1, 3, 40), (3, 40, 6)), ((4, 1, 40), (40, 6))],
)
def test_shapes_follow_matmul(device, lhs, rhs):
    lhs, rhs = dense(*lhs).data, dense(*rhs).data
    want = lhs.double() @ rhs.double()
    bias, residual = dense(*want.shape[-1:]).data, dense(*want.shape).data
    got = lmm.mm(lhs.to(device), rhs.to(device), bias.to(device), residual=residual.to(device))
    assert torch.equal(got.cpu(), (want + bias + residual).bfloat16())


@pytest.mark.parametrize("scheme", ["int4-g32", "uint4-b32x1-mn", "nf4-g64"])
@pytest.mark.parametrize("side", ["lhs", "rhs"])
def test_unpacking_first(device, scheme, side):
    operands = quantized(2, 1, 40, 136, scheme=scheme), dense(3, 20, 136)
    check_product(device, *(operands if side == "lhs" else operands[::-1]), strategy="auto:x_unpack=true")


@pytest.mark.parametrize(
    ("lhs", "rhs"),
    [
        ("e4m3-g128", "e4m3-b128x128"),
        ("int8-channel", "int8-channel"),
        ("int8-g32", "int8-g64"),
        ("e5m2-tensor", "e4m3-g32"),
    ],
)
def test_codes_go_to_the_tensor_cores(device, lhs, rhs):
    operands = (
        quantized(rows, 320, scheme=scheme, scale_dtype=torch.float32, small=True)
        for rows, scheme in ((130, lhs), (136, rhs))
    )
    check_product(device, *operands, out_dtype=torch.float32)


@pytest.mark.parametrize("scheme", [None, "int4-g128"])
def test_batch_invariance(device, scheme):
    x, weight = torch.randn(150, 1024).bfloat16().to(device), torch.randn(64, 1024).bfloat16().to(device)
    weight = lmm.quantize(weight, scheme) if scheme else weight

    def product(rows):
        return lmm.mm(rows, weight.T, out_dtype=torch.float32, activation="silu", strategy="auto:batch_invariant=true")

    whole = product(x)
    for rows in (slice(0, 1), slice(70, 77), slice(100, 140)):
        assert torch.equal(product(x[rows]), whole[rows])
