"""3, 5 and 6 bits and two levels of scales, as tensors. `reference.values_of` decodes them by hand."""

import pickle
from pathlib import Path

import pytest
import torch

import torch_layered_mm as lmm
from tests.quant.reference import LATTICES, LAYERED, LOW_BITS, RUNS, assert_close, bits_of, values_of
from torch_layered_mm.checkpoints import load_file, save_file
from torch_layered_mm.quant.levels import in_one_level
from torch_layered_mm.tensor.subclass import parts_of

HERE = Path(__file__).parent
SOME = ["int5-g32", "uint3-g32", "uint2k16-g64", "uint5k32-g64", "int6k16-g64"]


def weight(scheme, shape=(32, 128), **options):
    return lmm.quantize(torch.randn(shape, generator=torch.Generator().manual_seed(0)), scheme, **options)


@pytest.mark.parametrize("store", [torch.uint8, torch.int32], ids=str)
@pytest.mark.parametrize("value", LOW_BITS)
def test_it_is_stored_at_its_own_width_and_rounds_to_the_nearest(value, store):
    q = lmm.quantize(x := torch.randn(6, 128), f"{value}-g32", store=store)
    assert (q.codes.nbytes + q.high_codes.nbytes) * 8 == x.numel() * bits_of(value)
    assert torch.equal(q.dequantize(), values_of(q).float())
    assert ((q.dequantize() - x).abs() <= 0.501 * q.scale.repeat_interleave(32, 1)).all()


@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize("value", RUNS)
def test_two_levels_lose_little_more_than_a_float_for_each_run(value, search):
    x = torch.randn(3, 16, 288) * torch.rand(3, 16, 1)  # with a short last block
    q, one = (lmm.quantize(x, s, search=search) for s in (f"{value}-g256", f"{value.partition('k')[0]}-g{RUNS[value]}"))
    assert_close(q.dequantize(), values_of(q), 2e-7)
    assert (q.dequantize() - x).norm() < 1.05 * (one.dequantize() - x).norm() and q.nbytes < one.nbytes


@pytest.mark.parametrize("value", [*RUNS, *LATTICES])
def test_zeros_come_back_and_nan_is_refused(value):
    x = torch.zeros(2, 256)
    assert not lmm.quantize(x, f"{value}-g256").dequantize().abs().gt(1e-30).any()
    assert lmm.quantize(x[:0], f"{value}-g256").shape == (0, 256)
    x[1, 7] = torch.nan
    with pytest.raises(lmm.InvalidInputError, match="holds NaN"):
        lmm.quantize(x, f"{value}-g256")


@pytest.mark.parametrize("value", ["uint4k32", "int6k16", "iq4k32"])
def test_the_ends_of_float16_stay_finite(value):
    x = (torch.rand(8, 256) * 2 - 1).mul(1.2).clamp(-1, 1).mul(65504).half()
    assert_close(lmm.quantize(x, f"{value}-g256").dequantize(), x, 0.25)


@pytest.mark.parametrize("mn", ["", "-mn"])
@pytest.mark.parametrize("scheme", SOME)
def test_views_cuts_and_joins(scheme, mn):
    q = weight(scheme.replace("-g", "-b64x") + mn if mn else scheme, (128, 128), scale_dtype=torch.float16)
    dense, index = q.dequantize(), torch.arange(128).flip(0)[:64]
    for change in (
        lambda x: x[64:, 64:],
        lambda x: x.T[64:],
        lambda x: torch.cat([x[64:], x[:64]]),
        lambda x: torch.cat([x[:, 64:], x[:, :64]], 1),
        lambda x: torch.stack([x, x])[1],
        lambda x: x.index_select(0, index),
        lambda x: x.T.index_select(0, index),
        lambda x: x.clone().copy_(x),
        lambda x: x.clone().mul_(-4),
        *[lambda x: x[3], lambda x: x[3].index_select(0, index)] * (not mn),
    ):
        got = change(q)
        assert isinstance(got, lmm.QuantizedTensor)
        assert_close(got.dequantize(), change(dense), 2e-7 * ("k" in scheme and q.zero is not None))


@pytest.mark.parametrize("value", [*RUNS, *LATTICES])
def test_one_level_has_the_same_values(value):
    q = weight(f"{value}-g64", scale_dtype=torch.float16)
    assert_close(in_one_level(parts_of(q)).dense(torch.float32), q.dequantize(), 2e-7 * (q.zero is not None))


@pytest.mark.parametrize("scheme", SOME)
def test_products_on_either_side_and_their_gradients(scheme):
    q = weight(scheme)
    parts = {name: getattr(q, name) for name in ("codes", "scale", "zero", "high_codes", "sub_scale")}
    q = lmm.QuantizedTensor.from_parts(**parts, scheme=scheme, global_scale=torch.rand(32, 1), dtype=q.dtype)
    values, x = values_of(q), torch.randn(2, 5, 128, requires_grad=True)
    for product in (lambda x, w: x @ w.T, lambda x, w: (w @ x.mT).mT, torch.vmap(lambda x, w: x @ w.T, (0, None))):
        got, want = product(x, q), product(x.double(), values)
        assert_close(got, want)
        assert_close(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (got, want)))
    ids, stack = torch.tensor([1, 0, 1, 1, 0]), torch.stack([q, q.clone().mul_(2)])
    assert_close(lmm.gather_mm(x[0], stack.mT, ids), x[0].double() @ values.T * (ids[:, None] + 1))


@pytest.mark.parametrize("scheme", ["uint3-g32", "uint5k32-g64", "int6k16-g64"])
def test_scales_and_zeros_train(scheme):
    q, x = weight(scheme, (3, 128)), torch.randn(2, 128, dtype=torch.float64)
    words = {
        f"rhs_{name}": None if (part := getattr(q, name)) is None else part.T for name in ("high_codes", "sub_scale")
    }
    factors = [part.T.double().requires_grad_() for part in (q.scale, q.zero) if part is not None]

    def product(scale, zero=None):
        return lmm.mm(x, q.codes.T, rhs_scale=scale, rhs_zero=zero, rhs_scheme=scheme, **words)

    assert torch.autograd.gradcheck(product, factors, check_forward_ad=True)


@pytest.mark.parametrize("scheme", ["int5-g32", "uint5k32-g64"])
def test_it_is_traced_and_exported(scheme, tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x):
            return lmm.quantize(x, scheme) @ self.weight.T

    model, x = Model(), torch.randn(4, 128)
    model.weight = torch.nn.Parameter(weight(scheme), requires_grad=False)
    want = values_of(lmm.quantize(x, scheme)) @ values_of(model.weight).T
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "m.pt2")
    assert_close(torch.export.load(tmp_path / "m.pt2").module()(x), want)
    assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(x), want)


@pytest.mark.parametrize("value", LAYERED)
def test_it_is_pickled_and_saved(value, tmp_path):
    save_file({"q": (q := weight(f"{value}-g64"))}, tmp_path / "q.safetensors")
    for other in (pickle.loads(pickle.dumps(q)), load_file(tmp_path / "q.safetensors")["q"]):
        assert other.nbytes == q.nbytes and torch.equal(other.dequantize(), q.dequantize())


@pytest.mark.parametrize(("name", "load"), [("version3.pt", torch.load), ("version3.safetensors", load_file)])
def test_stored_samples_open(name, load):
    stored = load(HERE / name)
    for scheme in SOME:
        assert str(stored[scheme].scheme) == scheme and torch.equal(
            stored[scheme].dequantize(), stored[f"{scheme} values"]
        )


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda q: weight("int5-channel")[:, :2], "splits a word of 8"),
        (lambda q: weight("int5-channel", (4, 4)), "expected a multiple of 8"),
        (lambda q: weight("uint4k32-channel", (4, 16)), "expected a multiple of 32"),
        (lambda q: weight("uint4k32-g48"), "cuts a sub-scale's run"),
        (lambda q: weight("uint4k32-g64", scale_dtype=torch.uint8), "expected a float of 16 bits"),
        (lambda q: q[:, :32], "splits a group of 64"),
        (lambda q: raw(q, rhs_high_codes=None), "rhs_high_codes is missing"),
        (lambda q: raw(q, rhs_sub_scale=None), "rhs_sub_scale is missing"),
        (lambda q: raw(q, rhs_sub_scale=q.sub_scale), "rhs_sub_scale has shape"),
        (lambda q: raw(q, rhs_sub_scale=q.sub_scale.T.short()), "rhs_sub_scale has dtype"),
        (lambda q: raw(q, rhs_scale=q.scale.T.byte()), "rhs_scale has dtype"),
        (lambda q: raw(q, rhs_scheme="int6-g64"), "rhs_sub_scale is given"),
    ],
)
def test_refusals(use, message):
    with pytest.raises(lmm.InvalidInputError, match=message):
        use(weight("int6k16-g64"))


def raw(q, **changed):
    parts = {f"rhs_{name}": getattr(q, name).T for name in ("scale", "high_codes", "sub_scale")}
    return lmm.mm(torch.ones(2, 128), q.codes.T, **{**parts, "rhs_scheme": q.scheme, **changed})
