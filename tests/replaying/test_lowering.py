"""Each native operator beside PyTorch's own, on values other than those that were recorded."""

import pytest
import torch
import torch.nn.functional as F

import torch_layered_mm as lmm
from tests.replaying.helpers import Calls, tapes_of, warmed

pytest.importorskip("llvmlite")
FLOATS = [torch.float32, torch.bfloat16, torch.float16]
SPECIAL = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, -0.0, 1e-30, 3e4, -90, 1e-3])


@torch.no_grad()
def check(function, make, in_pytorch=(), **tolerances):
    torch.manual_seed(0)
    module = Calls(function)
    handle = warmed(module, *make())
    assert [name.split(".")[1] for name in tapes_of(module)[0].in_pytorch] == list(in_pytorch)
    for _ in range(2):
        torch.manual_seed(handle.replayed)
        got = module(*make())
        torch.manual_seed(handle.replayed - 1)
        torch.testing.assert_close(got, function(*make()), equal_nan=True, check_stride=True, **tolerances)
    assert handle.replayed == 3


def values(shape, dtype, special=True):
    x = 3 * torch.randn(shape)
    if special and x.numel() > len(SPECIAL):
        x.view(-1)[torch.randperm(x.numel())[: len(SPECIAL)]] = SPECIAL
    return x.to(dtype)


def unary(x):
    functions = (torch.neg, torch.sqrt, torch.rsqrt, torch.reciprocal, torch.cos, torch.sin, torch.tanh, torch.sigmoid)
    powers = [x**2, x**3, x * 0.5, 2 - x, x / 3, x + 1]
    return [function(x) for function in (*functions, F.relu)] + powers


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(), (3, 21), (2, 40, 1024)], ids=str)
def test_functions_of_one_tensor(shape, dtype):
    check(unary, lambda: [values(shape, dtype)])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_activations(dtype):
    check(lambda x: (F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh")), lambda: [values((5, 77), dtype, False)])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "view",
    [lambda y: y, lambda y: y[0, :1], lambda y: y[..., :1], lambda y: y.mT, lambda y: y[0, 0, 0]],
    ids=["alike", "a row", "a column", "turned", "one value"],
)
def test_functions_of_two_tensors(view, dtype):
    def binary(x, y, mask):
        y = view(y)
        return x + y, y - x, x * y, x / y, torch.where(mask, x, y), x.masked_fill(~mask, -torch.inf), x.clone().mul_(y)

    check(binary, lambda: [values((2, 11, 11), dtype), values((2, 11, 11), dtype), torch.rand(11, 11) < 0.5])


def test_integers_comparisons_and_casts():
    def function(i, j, x):
        mask = (i <= j) & (i != 3) | (x > 0.5)
        casts = i.float(), x.bfloat16(), x.half().float(), mask.long(), i.int(), i.bool(), i.to(torch.uint8), mask * x
        return i * j - 2**20, i / 4, i * 0.5, torch.minimum(i, j), x == x, x != x, x >= i, mask, mask + mask, *casts

    check(
        function,
        lambda: [torch.randint(-300, 300, (4, 13)), torch.randint(-9, 9, (13,)), values((4, 13), torch.float32)],
    )


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: torch.add(x, x, alpha=2), "add"),
        (lambda x: torch.div(x, 2, rounding_mode="floor"), "div"),
        (lambda x: x.long(), "_to_copy"),
        (lambda x: x.double(), "_to_copy"),
        (lambda x: x**1.5, "pow"),
        (lambda x: x.sum(), "sum"),
        (lambda x: x.cumsum(0) * 2, "cumsum"),
        (lambda x: x + torch.rand_like(x), "rand_like"),
    ],
)
def test_what_has_no_kernel_runs_in_pytorch(function, name):
    check(function, lambda: [values((4, 9), torch.float32, False)], [name])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(3, 5, 7), (2, 300, 100)], ids=str)
def test_rows(shape, dtype):
    def function(x, weight, bias):
        norms = F.layer_norm(x, x.shape[-1:], weight, bias), F.layer_norm(x, x.shape[-1:])
        return x.sum(-1), x.mean(-1, True), x.sum(1, True), x.softmax(-1), x.softmax(0), *norms

    tolerances = {"atol": 1e-4, "rtol": 1e-5} if dtype == torch.float32 else {"atol": 0.03, "rtol": 0.016}
    check(function, lambda: [values(shape, dtype), *values((2, shape[-1]), dtype, False)], **tolerances)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("kind", ["apart", "ties", "special"])
def test_top_k(kind, dtype):
    def make():
        x = torch.rand(3, 37).argsort() // (4 if kind == "ties" else 1)
        return [values((3, 37), dtype) if kind == "special" else x.to(dtype)]

    check(lambda x: x.topk(4), make)


def test_copies_by_index():
    def function(table, ids, cache):
        cache.index_copy_(1, ids[0, :1], table[:2, None])
        selected = table.index_select(0, ids[0].int()), table.index_select(1, ids[1]), F.embedding(ids, table)
        return *selected, cache, torch.cat([table, table[:, 2:5]], -1), torch.stack([ids, ids])

    check(function, lambda: [torch.randn(9, 19), torch.randint(9, (2, 3)), torch.randn(2, 9, 19)], atol=0, rtol=0)


@torch.no_grad()
@pytest.mark.parametrize("bad", [-1, 9])
def test_an_index_out_of_range_raises_pytorch_s_error(bad):
    module = torch.nn.Embedding(9, 4)
    warmed(module, torch.tensor([1, 2]))
    with pytest.raises(IndexError):
        module(torch.tensor([1, bad]))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("rows", "count", "depth", "kind"),
    [
        (1, 8, 8, ""),
        (3, 1100, 64, "mask"),
        (21, 21, 24, "causal"),
        (2, 45, 16, "bias"),
        (2, 19, 16, "blind"),
        (1, 30, 16, "nan"),
    ],
)
def test_attention(rows, count, depth, kind, dtype):
    def make():
        q, k, v = (
            torch.randn(2, n, heads, depth).to(dtype).transpose(1, 2)
            for n, heads in ((rows, 4), (count, 2), (count, 2))
        )
        mask = (torch.rand(2, 1, rows, count) < 0.8) & (torch.arange(count) % 600 > count // 20)
        mask[0] &= kind != "blind"
        k[0, 0, 5, 0] = torch.nan if kind == "nan" else 1
        return q, k, v, {"mask": mask, "blind": mask, "bias": torch.randn(4, rows, count)[None].to(dtype)}.get(kind)

    def function(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=kind == "causal", scale=0.3, enable_gqa=True)

    check(function, make, **{} if dtype == torch.float32 else {"atol": 0.02, "rtol": 0.02})


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("rows", [1, 3, 20])
@pytest.mark.parametrize("threads", [1, 2, 3])
def test_joined_products_have_the_bits_of_eager_ones(threads, rows, dtype, request):
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(threads)
    weights = [lmm.quantize(torch.randn(n, 256).to(dtype), "uint4-g32") for n in (1000, 40, 8, 16, 24)]

    def function(x):
        first = [F.linear(x, weight) for weight in weights]
        return *first, F.linear(x.mul_(2), weights[1])

    check(function, lambda: [values((rows, 256), dtype, special=rows == 3)], atol=0, rtol=0)


def test_small_dense_and_grouped_products():
    experts = lmm.quantize(torch.randn(4, 16, 32), "int4-g16")

    def function(x, weight, ids):
        return F.linear(x, weight, x[0, :5]), x[None] @ weight.T[None], lmm.gather_mm(x, experts.mT, ids)

    check(function, lambda: [torch.randn(3, 32), torch.randn(5, 32), torch.randint(4, (3,))])
