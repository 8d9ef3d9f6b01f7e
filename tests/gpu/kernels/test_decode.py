"""Every code of every format, read back through an identity matrix."""

import pytest
import torch

import torch_layered_mm as lmm
from tests.gpu.kernels.operands import E2M1, FLOAT8, NF4, check_product, column_major, dense, moved, pack, quantized
from tests.quant.reference import BITS, LAYERED, RUNS, decode, values_of

HALVES = [torch.bfloat16, torch.float16]


def table(value):
    if value in FLOAT8:
        return torch.arange(256).to(torch.uint8).view(FLOAT8[value]).double()
    if value in ("e2m1", "nf4"):
        return E2M1 if value == "e2m1" else NF4
    codes = torch.arange(2 ** int(value[-1]))
    return (
        codes if value.startswith("u") else torch.where(codes < len(codes) // 2, codes, codes - len(codes))
    ).double()


def read_back(device, codes, value, dtype, scale, zero=None, level="channel", store=torch.uint8):
    """The values of (N, 32) codes."""
    parts = {"rhs_scale": scale.to(device), "rhs_zero": None if zero is None else zero.to(device)}
    words = pack(codes, (len(table(value)) - 1).bit_length(), -1, store).to(device)
    identity = torch.eye(codes.shape[1], dtype=dtype, device=device)
    return lmm.mm(identity, words.T, **parts, rhs_scheme=f"{value}-{level}", out_dtype=torch.float64).cpu().T


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("value", list(BITS))
def test_every_code_in_every_place(device, value, dtype):
    values = table(value)
    finite = values.isfinite().nonzero().flatten()
    codes = finite[(torch.arange(256)[:, None] + 7 * torch.arange(32)) % len(finite)]
    zero = torch.zeros((), dtype=torch.uint8) if value.startswith("u") else None
    got = read_back(device, codes, value, dtype, torch.ones(1, 256), zero)
    # Only nf4's values are inexact, and they may be rounded to the other operand's dtype.
    torch.testing.assert_close(
        got, values[codes], atol=0, rtol=max(torch.finfo(dtype).eps / 2, 1e-6) * (value == "nf4")
    )


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("value", list(FLOAT8))
def test_nan_and_inf_codes(device, value, dtype):
    codes = torch.zeros(256, 32, dtype=torch.long)
    codes[:, 5] = torch.arange(256)
    got = read_back(device, codes, value, dtype, torch.ones(1, 256))[:, 5]
    torch.testing.assert_close(got, table(value), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("value", "zero_dtype", "low"),
    [("uint4", torch.uint8, 0), ("uint2", torch.uint8, 0), ("uint8", torch.uint8, 0), ("uint4", torch.int8, -128),
     ("uint4", torch.int32, -200), ("uint4", torch.float32, -100)],
)  # fmt: skip
def test_zero_points_over_their_whole_range(device, value, zero_dtype, low, dtype):
    codes, zero = torch.randint(0, len(table(value)), (256, 32)), torch.arange(low, low + 256)
    got = read_back(device, codes, value, dtype, torch.ones(1, 256), zero.to(zero_dtype)[None])
    assert torch.equal(got, (codes - zero[:, None]).double())


@pytest.mark.parametrize("level", ["channel", "g16"])
@pytest.mark.parametrize("scale_dtype", [torch.float8_e8m0fnu, torch.float8_e4m3fn])
def test_every_byte_of_a_scale(device, scale_dtype, level):
    scale = torch.arange(256).to(torch.uint8).view(scale_dtype)
    scales = scale.expand(1 if level == "channel" else 2, 256)
    got = read_back(device, torch.ones(256, 32, dtype=torch.long), "int4", torch.bfloat16, scales, level=level)
    torch.testing.assert_close(got, scale.double()[:, None].expand(256, 32), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("value", ["int4", "uint8", "nf4"])
def test_a_scaled_value_is_rounded_once(device, value, dtype):
    torch.manual_seed(0)
    codes, scale = torch.randint(0, len(table(value)), (64, 32)), torch.rand(4, 64) + 0.5
    zero = torch.rand(4, 64) * 100 if value == "uint8" else None
    got = read_back(device, codes, value, dtype, scale, zero, level="g8")
    offsets = 0 if zero is None else zero.T.repeat_interleave(8, 1)
    want = (table(value)[codes] - offsets) * scale.T.repeat_interleave(8, 1)
    torch.testing.assert_close(got, want, atol=1e-7, rtol=torch.finfo(dtype).eps / 2 * 1.01)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("value", ["fp4", "iq4"])
def test_the_tables_that_checkpoints_bring(device, value, dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(16, 16)
    weight = lmm.QuantizedTensor.from_parts(codes, torch.ones(16, 1), f"{value}-channel", dtype=dtype)
    got = lmm.mm(torch.eye(32, dtype=dtype, device=device), weight.to(device).T)
    assert torch.equal(got.cpu(), values_of(weight).T.to(dtype))


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("value", LAYERED)
def test_two_planes_and_two_levels_are_rounded_once(device, value, dtype):
    """With float16 scales, as GGUF has them, and every sub-scale."""
    torch.manual_seed(0)
    weight = quantized(32, 256, scheme=f"{value}-g{256 if value in RUNS else 32}", scale_dtype=torch.float16)
    weight = weight._replace(scale=column_major(torch.rand_like(weight.scale) / 64 + 2**-7))
    if (sub_scale := weight.sub_scale) is not None:
        weight = weight._replace(
            sub_scale=(torch.arange(sub_scale.numel()) * 9973).view_as(sub_scale).to(sub_scale.dtype)
        )
    arguments = {name: moved(x, device) for name, x in weight.arguments("rhs").items()}
    picked = torch.arange(8) * 33
    got = lmm.mm(torch.eye(256, dtype=dtype, device=device)[picked], **arguments, out_dtype=torch.float64).cpu().T
    torch.testing.assert_close(got, decode(*weight[1:])[:, picked], atol=0, rtol=torch.finfo(dtype).eps / 2 * 1.01)


@pytest.mark.parametrize(
    ("scheme", "m"),
    [("int3-g128", 1), ("uint5k32-g256", 1), ("int6k16-g256", 2), ("int5-g32", 96), ("uint2k16-g256", 96)],
)
def test_two_planes_and_two_levels_forward_and_backward(device, scheme, m):
    weight = quantized(64, 544, scheme=scheme, scale_dtype=torch.float16)
    strategy = "auto:x_warp_split=4" if m < 4 else None
    check_product(device, dense(m, 544), weight, out_dtype=torch.float32, strategy=strategy)
    turned = weight.map(torch.t)._replace(values=weight.values.T, scheme=str(lmm.Scheme.parse(scheme).transposed()))
    check_product(device, dense(m, 64), turned, out_dtype=torch.float32)
