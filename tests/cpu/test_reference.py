import pytest
import torch
import torch.nn.functional as F

import torch_layered_mm as lmm
from tests.quant.memory import peak_bytes
from tests.quant.reference import BITS, assert_close, decode, random_parts
from torch_layered_mm.call.call import Call
from torch_layered_mm.call.checks import check
from torch_layered_mm.cpu import reference

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
SHAPES = [
    ((5, 37), (37, 9)), ((37,), (37, 9)), ((5, 37), (37,)), ((37,), (37,)), ((3, 5, 37), (37, 9)),
    ((5, 37), (3, 37, 9)), ((2, 1, 5, 37), (3, 37, 9)), ((37,), (3, 37, 9)), ((40, 2, 2), (40, 2, 2)),
    ((0, 4), (4, 3)), ((0, 2, 4), (4, 3)), ((2, 0), (0, 3)),
]  # fmt: skip


def run(*args, **kwargs):
    call = Call.of(*args, **kwargs)
    result = reference.run(call, check(call))
    assert result.is_contiguous()
    return result


def raw(side, parts, scheme):
    codes, scale, zero = (part.mT if side == "rhs" and part is not None else part for part in parts)
    return {side: codes, f"{side}_scale": scale, f"{side}_zero": zero, f"{side}_scheme": scheme}


@pytest.fixture(params=["one slab", "many slabs"])
def slabs(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "many slabs":
        monkeypatch.setattr(reference, "SLAB", 100)
        monkeypatch.setattr(reference, "_LINE", 20)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.int64], ids=str)
@pytest.mark.parametrize("strategy", [None, "auto:batch_invariant"])
def test_dense_shapes_are_exact(slabs, dtype, strategy):
    for shapes in SHAPES:
        lhs, rhs = (torch.randint(-2, 3, shape).to(dtype) for shape in shapes)
        assert torch.equal(run(lhs, rhs, strategy=strategy).double(), lhs.double() @ rhs.double())


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32])
def test_integer_sums_wrap(slabs, dtype):
    top = torch.iinfo(dtype).max
    lhs, rhs = (torch.randint(top // 2, top, shape).to(dtype) for shape in ((3, 200), (200, 4)))
    expected = (lhs.long() @ rhs.long()).int()
    assert torch.equal(run(lhs, rhs), expected)
    assert torch.equal(run(lhs, rhs, torch.tensor(2**40), out_dtype=torch.int64), expected.long() + 2**40)


@pytest.mark.parametrize("value", BITS)
@pytest.mark.parametrize("level", ["g32", "b5x7-mn", "b2x0x16"])
def test_quantized_on_either_side_or_both(slabs, value, level):
    scheme = f"{value}-{level}"
    left, right = random_parts(scheme, (3, 16, 48), torch.int32), random_parts(scheme, (3, 12, 48))
    lhs, rhs = decode(*left, scheme), decode(*right, scheme).mT
    assert_close(run(lhs.float(), **raw("rhs", right, scheme)), lhs @ rhs)
    assert_close(run(rhs=rhs, **raw("lhs", left, scheme)), lhs @ rhs, 1e-14)
    assert_close(run(**raw("lhs", left, scheme), **raw("rhs", right, scheme), out_dtype=torch.float32), lhs @ rhs)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("relu", F.relu),
        ("gelu", F.gelu),
        ("gelu_tanh", lambda y: F.gelu(y, approximate="tanh")),
        ("silu", F.silu),
        ("swiglu", lambda y: F.silu(y[..., ::2]) * y[..., 1::2]),
    ],
)
@pytest.mark.parametrize("k", [0, 30])
def test_epilogue(name, function, k):
    lhs, rhs, bias, alpha = (torch.randn(shape, dtype=torch.float64) for shape in ((2, 3, k), (k, 8), (8,), (3, 1)))
    activated = function(alpha * (lhs @ rhs) + bias)
    residual = torch.randn_like(activated)
    assert_close(run(lhs, rhs, bias, alpha=alpha, residual=residual, activation=name), activated + residual, 1e-14)


def test_the_sum_is_rounded_once(slabs):
    ones = torch.ones(1, 257, dtype=torch.bfloat16)  # 257 is no bfloat16, and 258 is
    assert run(ones, ones.T, ones[0, :1]).item() == 258


def test_no_overflow_before_scaling():
    lhs, codes = torch.full((1, 64), 200.0).half(), torch.full((64, 1), 100, dtype=torch.int8)
    assert run(lhs, codes, rhs_scale=torch.tensor(2**-10).half(), rhs_scheme="int8-tensor").item() == 1250


def test_nan_and_inf_spread_as_in_matmul(slabs):
    parts = random_parts("int4-g16", (6, 40))
    lhs = torch.ones(4, 40)
    lhs[1, 3], lhs[2, 39] = torch.nan, torch.inf
    expected = (lhs.double() @ decode(*parts, "int4-g16").T).relu().float()
    torch.testing.assert_close(run(lhs, **raw("rhs", parts, "int4-g16"), activation="relu"), expected, equal_nan=True)


def test_autocast_and_onednn_settings_do_not_narrow_float32():
    lhs, rhs = torch.randn(64, 64), torch.randn(64, 64)
    with torch.autocast("cpu"):
        assert_close(run(lhs, rhs), lhs.double() @ rhs.double())
    settings = torch.backends.mkldnn.matmul
    before, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        assert_close(run(lhs, rhs), lhs.double() @ rhs.double())
    finally:
        settings.fp32_precision = before


@pytest.mark.parametrize("scheme", [None, "int4-g32"])
@pytest.mark.parametrize("activation", [None, "gelu", "swiglu"])
def test_batch_invariance(scheme, activation):
    torch.manual_seed(0)
    weight = raw("rhs", random_parts(scheme, (38, 4500)), scheme) if scheme else {"rhs": torch.randn(4500, 38)}
    x = torch.randn(70, 4500) / 100

    def rows(x):
        return run(x, **weight, activation=activation, strategy="auto:batch_invariant")

    whole = rows(x)
    for part in (3, slice(5, 6), slice(1, 18), slice(None, None, 3)):
        assert torch.equal(rows(x[part]), whole[part])
    assert torch.equal(rows(x.T.contiguous().T.unflatten(0, (7, 10))).flatten(0, 1), whole)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
def test_an_activation_is_batch_invariant_too(activation):
    torch.manual_seed(0)
    x, weight = torch.randn(64, 8), torch.randn(8, 7)  # one row is too short for ATen's vector code
    rows = [run(row, weight, activation=activation, strategy="auto:batch_invariant") for row in (x, *x)]
    assert torch.equal(rows[0], torch.stack(rows[1:]))


@pytest.mark.parametrize("case", ["rhs", "lhs", "backward", "batched", "bfloat16"])
def test_only_a_slab_of_the_weight_is_ever_dense(case):
    parts, x = random_parts("int4-g128", (4096, 4096)), torch.randn(2, 4096)
    arguments = {
        "rhs": lambda: {"lhs": x, **raw("rhs", parts, "int4-g128")},
        "lhs": lambda: {"rhs": x.T, **raw("lhs", parts, "int4-g128")},
        "backward": lambda: {"lhs": x, "rhs": parts[0], "rhs_scale": parts[1], "rhs_scheme": "int4-b128x1-mn"},
        "batched": lambda: {"lhs": x, **raw("rhs", random_parts("int4-g128", (64, 64, 4096)), "int4-g128")},
        "bfloat16": lambda: {"lhs": x.bfloat16(), "rhs": torch.ones(4096, 4096, dtype=torch.bfloat16)},
    }[case]()
    assert 2**20 < peak_bytes(lambda: run(**arguments)) < 2**23  # the weight is 2**26 bytes in float32


def test_gelu_of_huge_values():
    x = torch.tensor([torch.inf, 3e38]).repeat(32)[:, None]
    with lmm.backend("reference"):
        assert torch.equal(lmm.mm(x, torch.ones(1, 1), activation="gelu"), x)
