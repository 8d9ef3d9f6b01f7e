"""The generated kernels against float64, on each instruction set."""

import functools
import itertools
import math

import pytest
import torch

import torch_layered_mm as lmm
from tests.cpu import fuzz
from tests.cpu.bounds import check
from tests.gpu.kernels.operands import ACTIVATIONS, Operand, column_major, dense, integers, quantized
from tests.quant.reference import ALL_BITS, LAYERED, RUNS, code_value, decode, scale_values

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16


def plain(data):
    return Operand(data.double(), data)


def parts(codes, scale, scheme, zero=None):
    return Operand(decode(codes, scale, zero, scheme), codes, scale, zero, scheme)


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("value", "precision"),
    [(value, "ieee") for value in ALL_BITS]
    + [
        (value, precision)
        for value in ALL_BITS
        if "int" in value or value in ("e2m1", "iq4")
        for precision in ("int16", "int8")
    ],
)
def test_every_code_in_every_place_of_a_word(instruction_set, value, precision):
    bits, count = ALL_BITS[value], 32 // ALL_BITS[value]
    codes = torch.arange(2**bits).repeat_interleave(count)
    filler = (codes + 1) % 4  # finite in every format, since it meets zeros
    fields = torch.where(torch.eye(count).bool().repeat(2**bits, 1), codes[:, None], filler[:, None])
    words = (fields << bits * torch.arange(count)).sum(-1, keepdim=True).int().view(torch.uint8)
    zero = {"rhs_zero": torch.zeros(())} if value[0] == "u" else {}
    x = torch.eye(count) * (127 if precision == "int8" else 1)
    got = lmm.mm(
        x,
        words.T,
        rhs_scale=torch.ones(()),
        rhs_scheme=f"{value}-tensor",
        strategy=f"auto:precision={precision}",
        **zero,
    )
    want = torch.tensor([code_value(value, code) for code in codes.tolist()]) * x[0, 0]
    got = got[torch.arange(len(codes)) % count, torch.arange(len(codes))]
    assert_same(got, want.float())


@pytest.mark.parametrize("dtype", [BF16, F16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_every_dense_value(instruction_set, dtype):
    every = torch.arange(256**dtype.itemsize).to(torch.int16 if dtype.itemsize == 2 else torch.uint8).view(dtype)
    one = torch.ones(1, 1).to(dtype)
    assert "vector kernel" in str(lmm.explain(one, every[None], gpu="cpu"))
    assert_same(lmm.mm(one, every[None], out_dtype=F32)[0], every.float())


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn], ids=["e8m0", "e4m3"])
@pytest.mark.parametrize("precision", ["ieee", "int16"])
def test_every_scale_of_one_byte(instruction_set, dtype, precision):
    scale, ones = torch.arange(256, dtype=torch.uint8).view(dtype), torch.ones(256, 16, dtype=torch.int8)
    got = lmm.mm(
        torch.eye(16)[:1],
        ones.T,
        None,
        None,
        scale[None],
        rhs_scheme="int8-g16",
        strategy=f"auto:precision={precision}",
    )
    assert_same(got[0], scale_values(scale).float())


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_the_output_is_rounded_to_nearest_even(instruction_set, dtype):
    upper = torch.arange(0, 2**32, 2**12).int()
    bias = torch.cat([upper, upper + 1, upper - 1])[:: 7 if instruction_set == "neon" else 1].view(F32)
    assert_same(lmm.mm(torch.zeros(1, 1, dtype=dtype), torch.zeros(1, len(bias), dtype=dtype), bias)[0], bias.to(dtype))


@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name])
def test_activations_over_the_whole_range(instruction_set, activation):
    edges = torch.tensor([0, math.nan, math.inf, 3e38])
    y = torch.cat([torch.linspace(0, 12, 5000), torch.logspace(-44, 38, 1000), edges])
    y = torch.stack([torch.cat([y, -y]), torch.ones(2 * len(y))], -1).flatten()
    got = lmm.mm(torch.zeros(1, 1).half(), torch.zeros(1, len(y)).half(), y, activation=activation, out_dtype=F32)[0]
    want = ACTIVATIONS[activation](y.double())
    if activation == "gelu":  # PyTorch's 1 + erf cancels in the negative tail, and its own inf is sometimes NaN
        want = y.double() * torch.special.erfc(-y.double() / math.sqrt(2)) / 2
    torch.testing.assert_close(got.double(), want, rtol=3e-7, atol=3e-8, equal_nan=True)


@pytest.mark.parametrize("precision", ["ieee", "int16", "int8"])
@pytest.mark.parametrize("value", LAYERED)
@pytest.mark.slow
def test_every_code_of_two_planes_and_every_sub_scale(instruction_set, value, precision):
    weight = quantized(72, 288, scheme=f"{value}-g{256 if value in RUNS else 32}", scale_dtype=F16)
    if (sub_scale := weight.sub_scale) is not None:
        weight = weight._replace(
            sub_scale=(torch.arange(sub_scale.numel()) * 9973).view_as(sub_scale).to(sub_scale.dtype)
        )
        weight = weight._replace(values=decode(*weight[1:]))
    rows = torch.eye(288) * (127 if precision == "int8" else 1)
    for x in (rows, rows[:1], rows[157:158], rows[-1:]):
        check(plain(x), weight, exact=True, precision=precision)


@pytest.mark.parametrize("scheme", ["int6-g16", "int5-g32", "uint6-g16", "int6k16-g256", "e2m1-g32"])
def test_narrow_sums_that_wrap_on_their_way_end_right(instruction_set, scheme):
    weight = quantized(16, 256, scheme=scheme)
    for column, (low, high) in enumerate(itertools.product((0, 0xFF, 0x77), (0, 0x55, 0xAA, 0xFF))):
        weight.data[column] = low
        if weight.high_codes is not None:
            weight.high_codes[column] = high
    weight = weight._replace(values=decode(*weight[1:]))
    check(plain(torch.tensor([[127.0], [-127.0]]).expand(2, 256)), weight, exact=True, precision="int8")
    lowest = parts(torch.full((2, 256), -128, dtype=torch.int8), torch.ones(2, 1), "int8-channel")
    check(lowest, weight, exact=True, out_dtype=F32)


@pytest.mark.parametrize("scheme", ["int4-g128", "uint4-g32", "uint8-b16x96", "int2-g16-mn", "mxfp4"])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_small_integers_are_exact_at_every_height_of_a_tile(instruction_set, scheme, dtype):
    weight = quantized(76, 300, scheme=scheme)
    for m in (1, 3, 15, 17):
        check(dense(m, 300, dtype=dtype), weight, exact=True, out_dtype=F32)


@pytest.mark.parametrize("weight", ["int8-channel", "uint8-g128", "int4-g32"])
def test_quantized_activations_are_exact_at_the_ends_of_their_range(instruction_set, weight):
    ends = torch.tensor([-128, 127], dtype=torch.int8)
    lhs = parts(
        torch.cat([ends[:, None].expand(2, 256), ends[torch.randint(2, (5, 256))]]), torch.ones(7, 1), "int8-channel"
    )
    rhs = quantized(40, 256, scheme=weight)
    for column, byte in enumerate((0x00, 0x7F, 0x80, 0xFF, 0x77, 0x88)):
        rhs.data[column] = byte
    rhs = parts(rhs.data, rhs.scale.abs() * 0 + 1, weight, rhs.zero)
    for rows in (slice(None), slice(0, 1), slice(1, 2)):
        check(parts(lhs.data[rows], lhs.scale[rows], "int8-channel"), rhs, exact=True, out_dtype=F32)


@pytest.mark.parametrize("precision", ["int16", "int8"])
@pytest.mark.parametrize("scheme", ["uint8-g128", "uint4-g128", "e2m1-g128"])
def test_the_largest_integer_sums_neither_wrap_nor_saturate(instruction_set, scheme, precision):
    x = torch.tensor([[1.0], [-1.0]]).expand(2, 256) * (2 - 2**-23)
    codes = torch.tensor([0xFF, 0x77, 0] * 6, dtype=torch.uint8)[:, None].repeat(1, 32 * ALL_BITS[scheme.split("-")[0]])
    zero = torch.zeros(18, 2) if scheme[0] == "u" else None
    for rows in (x, x[:1], x[1:]):
        check(plain(rows), parts(codes, torch.ones(18, 2), scheme, zero), precision=precision)


@pytest.mark.parametrize("precision", ["ieee", "int16", "int8"])
def test_the_whole_range_of_float32(instruction_set, precision):
    codes = quantized(20, 160, scheme="int4-g32").data
    for x_exponent, scale_exponent in [
        (-140, 100),
        (-126, 0),
        (-101, 20),
        (-99, -20),
        (120, -120),
        (124, -10),
        (0, 115),
    ]:
        x, scale = torch.randn(2, 160) * 2.0**x_exponent, (1 + torch.rand(20, 5)) * 2.0**scale_exponent
        assert check(plain(x), parts(codes, scale, "int4-g32"), precision=precision).isfinite().all()


@pytest.mark.parametrize("precision", ["ieee", "int16", "int8"])
@pytest.mark.parametrize("m", [4, 9])
def test_nan_and_inf_spread_as_in_matmul_and_other_outputs_keep_their_bits(kernels, precision, m):
    x, weight = torch.randn(m, 202), quantized(40, 202, scheme="int4-g32")
    clean = check(plain(x), weight, precision=precision, activation="relu")
    x[0, 201], x[1, 5], x[2, 64:66] = math.inf, math.nan, torch.tensor([math.inf, -math.inf])
    weight.scale[7, 1], weight.scale[8, 6] = math.nan, math.inf
    got = check(plain(x), parts(weight.data, weight.scale, weight.scheme), precision=precision, activation="relu")
    assert got[0].isinf().any() and got[1].isnan().all()
    assert torch.equal(got[3:, 9:], clean[3:, 9:])


@pytest.mark.parametrize("dtype", [BF16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("turn", [lambda x: x, column_major], ids=["along K", "along N"])
def test_nan_beside_a_ragged_edge_stays_there(instruction_set, dtype, turn):
    wide = turn(torch.full((40, 70), math.nan).to(dtype))
    wide[:35, :35] = integers(35, 35, dtype=dtype)
    x = integers(2, 35, dtype=dtype)
    assert_same(lmm.mm(x, wide[:35, :35].T, out_dtype=F32), x.float() @ wide[:35, :35].float().T)


def test_float32_is_not_rounded_unless_asked(kernels):
    x, weight = torch.zeros(1, 128), lmm.quantize(torch.eye(128)[1:], "int4-g128", scale_dtype=torch.uint8).T
    x[0, :2] = torch.tensor([2.0**20, 1 + 2**-23])
    assert lmm.mm(x, weight)[0, 0] == x[0, 1]
    assert lmm.mm(x, weight, strategy="auto:precision=int16")[0, 0] == 0
    assert lmm.mm(x.bfloat16(), weight)[0, 0] == 0
    assert lmm.mm(x.bfloat16(), weight, strategy="auto:precision=ieee")[0, 0] == 1


def test_codes_at_their_zero_give_exactly_zero(instruction_set):
    codes, zero = torch.full((16, 256), 201, dtype=torch.uint8), torch.full((16, 2), 201.0)
    x = torch.rand(3, 256).bfloat16() + 1
    assert not check(plain(x), parts(codes, torch.rand(16, 2), "uint8-g128", zero)).any()


def test_no_overflow_before_scaling(kernels):
    weight = parts(torch.full((1, 64), 100, dtype=torch.int8), torch.full((1, 1), 2**-10).half(), "int8-tensor")
    for precision in ("ieee", None):
        assert check(plain(torch.full((1, 64), 200.0).half()), weight, exact=True, precision=precision) == 1250


def test_a_long_sum_of_fp8_is_exact(kernels):
    ones = plain(torch.ones(16, 16384).to(torch.float8_e4m3fn))
    check(ones, ones, exact=True, out_dtype=F32)


@pytest.mark.parametrize("at_start", [False, True])
def test_no_read_past_a_second_plane_or_the_sub_scales(kernels, at_start):
    for n, k, m in itertools.product((1, 16, 34), (32, 160, 256), (1, 5)):
        weight = quantized(n, k, scheme="uint5k32-g256")
        check(dense(m, k, dtype=BF16), weight, exact=True, at_start=at_start, out_dtype=F32)


@pytest.mark.parametrize("k", [1, 2, 34, 126, 128, 130, 384, 640])
@pytest.mark.parametrize("at_start", [False, True])
def test_no_read_past_any_edge(kernels, k, at_start):
    for n in (2, 16, 34):
        for scheme in ("uint4-g32", "int4-g32-mn"):
            weight, terms = quantized(n, 2 * k, scheme=scheme), {"bias": integers(n), "residual": integers(5, n)}
            check(dense(5, 2 * k), weight, exact=True, at_start=at_start, **terms)
            check(dense(1, 2 * k, dtype=BF16), weight, exact=True, at_start=at_start, out_dtype=F32)


@pytest.mark.parametrize("where", ["lhs", "rhs", "scale", "batch", "residual"])
def test_offsets_past_two_to_the_31(kernels, where):
    def far(x, dim=0):
        strides = list(x.stride())
        strides[dim] = 2**30 + 64
        return torch.empty(2**31 + 2**13, dtype=x.dtype).as_strided(x.shape, strides).copy_(x)

    x, weight, residual = dense(3, 3, 32), quantized(3, 32, scheme="int4-g16"), integers(3, 3, dtype=BF16)
    lhs = far(x.data, int(where == "lhs")) if where in ("lhs", "batch") else x.data
    codes, scale = (
        far(weight.data) if where == "rhs" else weight.data,
        far(weight.scale) if where == "scale" else weight.scale,
    )
    term = far(residual) if where == "residual" else residual
    got = lmm.mm(lhs, codes.T, rhs_scale=scale.T, rhs_scheme="int4-g16", residual=term, out_dtype=F32)
    assert_same(got.double(), x.values @ weight.values.T + residual)


def test_seventy_thousand_batches(kernels):
    check(dense(70000, 2, 2), quantized(70000, 2, 2, scheme="int4-g16"), exact=True)


def test_strides_of_zero(kernels):
    x, weight = dense(1, 64), quantized(1, 64, scheme="int4-g32")
    rows = Operand(x.values.expand(2, 7, 64), x.data.expand(2, 7, 64))
    check(rows, Operand(*(part.expand(40, -1) for part in weight[:3]), None, "int4-g32"), exact=True)
    check(plain(torch.ones((), dtype=BF16).expand(7, 64)), quantized(40, 64, scheme="int4-b32x1-mn"), exact=True)


def test_empty_sizes(kernels):
    weight, bias = lmm.quantize(torch.randn(32, 64), "int4-g32"), torch.randn(32)
    for shape in ((3, 2, 64), (0, 2, 64), (3, 0, 64)):  # they share a plan
        assert lmm.mm(torch.ones(shape), weight.T).shape == (*shape[:-1], 32)
    assert_same(lmm.mm(torch.ones(2, 0), weight[:, :0].T, bias, activation="relu"), bias.relu().expand(2, 32))


@pytest.mark.parametrize("scheme", ["int4-g32", "nvfp4"])
def test_vectors_on_either_side(kernels, scheme):
    x, q = torch.randn(64), lmm.quantize(torch.randn(3, 40, 64), scheme)
    values = q.dequantize().double()
    for got, want in (
        (x @ q.mT, x.double() @ values.mT),
        (q @ x, values @ x.double()),
        (q[0, 0] @ q.mT, values[0, 0] @ values.mT),
        (q[0, 0] @ x, values[0, 0] @ x.double()),
    ):
        torch.testing.assert_close(got.double(), want, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("dtype", "scheme"), [(F32, "nf4-g64"), (BF16, "uint4-g32"), (BF16, None)])
def test_a_row_s_bits_depend_neither_on_m_nor_on_the_threads(kernels, dtype, scheme, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    x, weight = torch.randn(300, 1000).to(dtype), torch.randn(200, 1000).to(dtype)
    weight = lmm.quantize(weight, scheme) if scheme else weight

    def rows(x, threads):
        torch.set_num_threads(threads)
        return lmm.mm(x, weight.T, activation="gelu", out_dtype=F32, strategy="auto:batch_invariant")

    whole = rows(x, 1)
    for part in (slice(None), 7, slice(3, 5), slice(1, 16), slice(None, None, 3)):
        assert torch.equal(rows(x[part], 3), whole[part])


@pytest.mark.parametrize("precision", ["int16", "int8"])
@pytest.mark.parametrize(
    "scheme",
    [
        "int2-g16",
        "uint2-g64",
        "int4-g16",
        "iq4-g32",
        "uint4-g64",
        "e2m1-g128",
        "int8-g16",
        "uint8-channel",
        "int3-g16",
        "int5-g32",
        "uint6-g128",
        "uint2k16-g256",
        "int6k16-g256",
    ],
)
def test_one_row_has_the_bits_that_it_has_among_others(instruction_set, scheme, precision):
    """It has a K loop of its own, whose shuffles depend on how many spans a vector holds."""
    x, weight = torch.randn(2, 432), lmm.quantize(torch.randn(41, 432), scheme).T
    both, one = (lmm.mm(rows, weight, strategy=f"auto:precision={precision}") for rows in (x, x[:1]))
    assert torch.equal(one, both[:1])
    torch.testing.assert_close(one.double(), x[:1].double() @ weight.dequantize().double(), rtol=0, atol=0.6)


@pytest.mark.parametrize(
    "scheme",
    ["int4-g128", "nvfp4", "int8-channel", "uint4-g32", "e4m3-b128x128", "int5-g32", "uint2k16-g256", "int6k16-g256"],
)
def test_the_backward_pass_reads_the_same_codes(instruction_set, scheme):
    weight = quantized(70, 272, scheme=scheme)
    turned = weight.map(torch.t)._replace(values=weight.values.T, scheme=str(lmm.Scheme.parse(scheme).transposed()))
    check(dense(6, 70), turned, exact=True, out_dtype=F32)


@pytest.mark.parametrize("family", range(16))
def test_a_sample_of_the_fuzzer(instruction_set, family):
    place = {"avx2": 0, "avx512": 1, "avx512-vnni": 2, "neon": 3, "avx-vnni": 64}[instruction_set]
    first = (family * 4 + place) * fuzz.FAMILY
    for seed in range(first, first + 4):
        fuzz.run_case(seed)
