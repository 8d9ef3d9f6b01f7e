import pytest
import torch

import torch_layered_mm as lmm
from tests.quant.memory import peak_bytes
from tests.quant.reference import ALL_BITS, code_value, code_values, scale_values, spread, values_of
from torch_layered_mm.quant import windows

SCALES = [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.uint8]
LEVELS = ["g32", "channel", "tensor", "b5x7", "b2x8x0-mn", "b0x3x20"]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def error(q, x):
    return (values_of(q) - x).square().sum().item()


def steps(q):
    factor = 1 if q.global_scale is None else q.global_scale.double()
    return spread(scale_values(q.scale), q.scheme, q.shape) * factor


@pytest.mark.parametrize("value", ALL_BITS)
@pytest.mark.parametrize("level", LEVELS)
def test_every_value_gets_its_nearest_code_under_a_tight_scale(value, level):
    x = torch.randn(3, 16, 48) * torch.logspace(-2, 0, 16)[:, None]
    table = torch.tensor([code_value(value, code) for code in range(2 ** ALL_BITS[value])], dtype=torch.float64)
    table = table[table.isfinite()]
    for scale_dtype, store in zip(SCALES, [torch.uint8, torch.int32] * 3, strict=False):
        q = lmm.quantize(x, f"{value}-{level}", store=store, scale_dtype=scale_dtype)
        assert (q.shape, q.dtype, q.codes.dtype, q.scale.dtype) == (x.shape, x.dtype, store, scale_dtype)
        step, zero = steps(q), 0 if q.zero is None else spread(q.zero.double(), q.scheme, x.shape)
        off = (values_of(q) - x).abs() / step
        nearest = ((x / step + zero)[..., None] - table).abs().amin(-1)
        assert (off <= nearest + 1e-6 * table.max()).all()
        if "int" in value:
            assert off.max() <= 0.5001
        if scale_dtype == torch.float32:
            assert step.max() <= 1.0001 * (2 if value[0] == "u" else 1) * x.abs().max() / table.max()
        torch.testing.assert_close(q.dequantize(), values_of(q).float())


@pytest.mark.parametrize("level", LEVELS)
def test_slabs_do_not_change_the_result(level, monkeypatch):
    x = torch.randn(3, 16, 48)
    whole = lmm.quantize(x, f"uint4-{level}", search=True)
    monkeypatch.setattr(windows, "SLAB", 30)
    cut = lmm.quantize(x, f"uint4-{level}")
    monkeypatch.undo()
    assert torch.equal(values_of(cut), values_of(lmm.quantize(x, f"uint4-{level}")))
    assert error(whole, x) < error(cut, x)


@pytest.mark.parametrize("scheme", ["int4-g32", "int2-g32", "uint4-g32", "nf4-g64", "nvfp4", "e4m3-channel"])
def test_the_search_beats_plain_rounding(scheme):
    x = torch.randn(32, 256)
    assert error(lmm.quantize(x, scheme, search=True), x) < 0.97 * error(lmm.quantize(x, scheme), x)


@pytest.mark.parametrize(("value", "top"), [("int8", 127), ("int4", 7), ("int2", 1)])
def test_symmetric_range_leaves_out_the_lowest_code(value, top):
    x = torch.randn(64, 64)
    full, symmetric = (lmm.quantize(x, f"{value}-g32", symmetric_range=flag) for flag in (False, True))
    assert code_values(full.codes, full.scheme).min() == -top - 1
    assert code_values(symmetric.codes, full.scheme).min() == -top
    assert torch.equal(symmetric.scale, x.view(64, 2, 32).abs().amax(-1) / top)


def test_int4_is_no_worse_than_the_usual_scales():
    x = torch.randn(64, 128)
    ours = (values_of(lmm.quantize(x, "int4-g128")) - x).square().sum()
    for divisor in (7, 7.5):
        scale = x.abs().amax(-1, keepdim=True) / divisor
        assert ours < ((x / scale).round().clamp(-8, 7) * scale - x).square().sum()


@pytest.mark.parametrize(("scheme", "low", "high"), [("int4-g16", -8, 8), ("int4-g16", -7, 8), ("uint4-g16", -3, 13)])
def test_values_on_a_grid_come_back(scheme, low, high):
    x = torch.arange(low, high).repeat(2)[:16] * torch.tensor([[0.25], [3.0]])
    assert torch.equal(lmm.quantize(x, scheme).dequantize(), x)


def test_e2m1_ties_go_to_the_even_code():
    x = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]).repeat(4)
    expected = torch.tensor([6, 0, 1, 1, 2, 2, 4, 4.0]).repeat(4)
    for sign in (1, -1):
        assert torch.equal(lmm.quantize(sign * x, "mxfp4").dequantize(), sign * expected)


@pytest.mark.parametrize("value", ALL_BITS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_zeros_and_constants_come_back(value, dtype):
    x = torch.tensor([0, 0.37, -1234.5, 1e-5], dtype=dtype)[:, None].repeat(1, 40)
    for search in (False, True):
        assert torch.equal(lmm.quantize(x, f"{value}-g32", search=search).dequantize(), x)


@pytest.mark.parametrize("scheme", ["mxfp4", "mxfp8", "nvfp4"])
def test_presets(scheme):
    q = lmm.quantize(torch.randn(4, 160) * 1e-4, scheme)
    assert q.scale.dtype == (torch.float8_e4m3fn if scheme == "nvfp4" else torch.uint8)
    assert (q.global_scale is not None) == (scheme == "nvfp4")
    assert not lmm.quantize(torch.zeros(4, 160), scheme).dequantize().any()
    torch.testing.assert_close(lmm.quantize(torch.full((4, 32), 1.5), scheme).dequantize(), torch.full((4, 32), 1.5))


@pytest.mark.parametrize("scheme", ["int8-g32", "uint4-g32", "int4-g32", "e5m2-g32", "mxfp4", "nvfp4"])
@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e-30), (torch.float32, 5e37), (torch.float16, 1e-4)])
def test_extreme_magnitudes(scheme, dtype, size):
    x = (torch.randn(4, 64) * size).to(dtype)
    assert error(lmm.quantize(x, scheme), x.double()) < 0.03 * x.double().square().sum()


@pytest.mark.parametrize("scheme", ["int4-g32", "uint8-tensor", "e4m3-channel", "nf4-g32", "mxfp4", "nvfp4"])
@pytest.mark.parametrize(("bad", "name"), [(torch.nan, "NaN"), (torch.inf, "inf"), (-torch.inf, "inf")])
def test_nan_and_inf_are_refused_by_name_or_stay_visible(scheme, bad, name):
    x = torch.randn(4, 64)
    x[2, 5] = bad
    with pytest.raises(lmm.InvalidInputError, match=f"x holds {name} in 1 of"):
        lmm.quantize(x, scheme)
    assert not (lmm.quantize(x, scheme, check=False) @ torch.ones(64))[2].isfinite()


@pytest.mark.parametrize(("shape", "dim"), [((64,), 0), ((64, 6), 0), ((2, 64, 6), -2), ((0, 64), 1), ((4, 0), 1)])
@pytest.mark.parametrize("scheme", ["uint4-g32", "nvfp4", "int8-tensor"])
def test_any_k_axis(shape, dim, scheme):
    x = torch.randn(shape)
    q = lmm.quantize(x, scheme, dim=dim)
    assert torch.equal(q.dequantize(), lmm.quantize(x.movedim(dim, -1), scheme).dequantize().movedim(-1, dim))
    assert q.shape == x.shape and error(q, x) <= 0.03 * x.square().sum()


def test_codes_run_along_k_and_scales_along_the_free_axis():
    q = lmm.quantize(torch.randn(256, 8).T, "uint4-g128")
    assert (q.codes.stride(), q.scale.stride(), q.zero.stride()) == ((128, 1), (1, 8), (1, 8))
    assert q.zero.dtype == torch.uint8 and q.nbytes == 1024 + 64 + 16


@pytest.mark.parametrize(
    ("x", "scheme", "options", "message"),
    [
        ([1.0], "int8-tensor", {}, "x is a list"),
        (torch.ones(()), "int8-tensor", {}, "0 dimensions"),
        (torch.ones(4, 4).int(), "int8-tensor", {}, "x has dtype torch.int32"),
        (torch.ones(4, 4), "int7-g8", {}, "unknown scheme 'int7-g8'"),
        (torch.ones(4, 4), None, {}, "scheme is a NoneType"),
        (torch.ones(4, 5), "int4-g8", {}, "5 values along K; expected a multiple of 2"),
        (torch.ones(4, 8), "int4-g8-mn", {"store": torch.int32}, "4 values along the free axis"),
        (torch.ones(4, 4), "int4-b2x2x2", {}, "1 batch dimensions"),
        (torch.ones(4, 4, 4), "int4-g8", {"dim": 0}, "dim is 0"),
        (torch.ones(4, 4), "int4-g8", {"store": torch.int16}, "store is torch.int16"),
        (torch.ones(4, 4), "int4-g8", {"scale_dtype": torch.int8}, "scale_dtype is torch.int8"),
        (torch.ones(4, 4), "uint4-g8", {"symmetric_range": True}, "symmetric_range"),
        (torch.full((4, 4), 1e9), "int4-g8", {"scale_dtype": torch.float16}, "wider scale_dtype"),
    ],
)
def test_bad_input(x, scheme, options, message):
    with pytest.raises(lmm.InvalidInputError, match=message):
        lmm.quantize(x, scheme, **options)


@pytest.mark.parametrize("scheme", ["int8-channel", "uint4-g32-mn", "int4-b2x32"])
def test_the_helper_operator(scheme):
    torch.library.opcheck(torch.ops.layered.quantize.default, (torch.randn(2, 6, 80), scheme), {"check": False})


def test_the_result_is_detached():
    q = lmm.quantize(torch.randn(4, 8, requires_grad=True), "int4-g8")
    assert not q.requires_grad and not q.scale.requires_grad


@pytest.mark.parametrize("scheme", ["int4-g128", "int8-tensor"])
def test_no_float_copy_of_the_tensor_is_made(scheme):
    x = torch.randn(4096, 4096, dtype=torch.bfloat16)
    assert peak_bytes(lambda: lmm.quantize(x, scheme)) < 1.2 * x.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["int8-channel", "e4m3-g128", "uint4-g32", "nvfp4"])
def test_a_gpu_gives_the_same_values(scheme):
    x = torch.randn(64, 576)
    assert torch.equal(lmm.quantize(x.cuda(), scheme).scale.cpu().float(), lmm.quantize(x, scheme).scale.float())
    q = lmm.quantize(x.cuda(), scheme, check=False)
    torch.testing.assert_close(q.dequantize().cpu(), lmm.quantize(x, scheme).dequantize())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "scheme",
    [
        "int4-g16",
        "int8-channel",
        "uint4-g16",
        "uint8-g16",
        "e4m3-g16",
        "e5m2-g16",
        "nf4-g16",
        "mxfp4",
        "mxfp8",
        "nvfp4",
    ],
)
@pytest.mark.parametrize("options", [{}, {"search": True}, {"check": False}], ids=str)
def test_the_top_of_a_dtype_stays_finite(dtype, scheme, options):
    x = torch.rand(3, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    x[0, 0], x[1, 0], x[2, 0], x[2, 1] = 1, -1, 1, -1
    x = (x * torch.finfo(dtype).max).to(dtype)
    got = lmm.quantize(x, scheme, **options).dequantize()
    assert (got.double() - x.double()).abs().max() <= 0.26 * torch.finfo(dtype).max
