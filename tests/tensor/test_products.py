import io
import itertools

import pytest
import torch
import torch.nn.functional as F

import torch_layered_mm as lmm
from tests.quant.reference import assert_close, random_parts, values_of
from torch_layered_mm.call.call import Call
from torch_layered_mm.tensor.unwrapping import unwrap

MM = torch.ops.layered.mm
KINDS = ["int4-g16", "uint4-b4x8-mn", "nvfp4", "order", "row factors"]


def make(kind, shape=(32, 32)):
    if kind == "dense":
        return torch.randn(shape)
    if kind not in ("order", "row factors"):
        return lmm.quantize(torch.randn(shape), kind)
    codes, scale, zero = random_parts("uint4-g16", shape)
    extra = {"order": torch.randperm(shape[-1])} if kind == "order" else {"global_scale": torch.rand(*shape[:-1], 1)}
    return lmm.QuantizedTensor.from_parts(codes, scale / 8, "uint4-g16", zero=zero, dtype=torch.float32, **extra)


PRODUCTS = {
    "linear": lambda w, x, b: F.linear(x, w, b),
    "linear by name": lambda w, x, b: F.linear(input=w, weight=x, bias=b),
    "matmul": lambda w, x, b: torch.matmul(x.expand(2, 32, 32), w.T),
    "@": lambda w, x, b: x @ w + w @ x + w.mT @ x,
    "vectors": lambda w, x, b: b @ w + w @ b + w.t() @ b + torch.mv(w, b) + torch.addmv(b, w, b),
    "mm": lambda w, x, b: torch.mm(x, mat2=w) + w.mm(x),
    "addmm": lambda w, x, b: torch.addmm(b, x, w.T, beta=0.5, alpha=2),
    "bmm": lambda w, x, b: torch.bmm(x[None], w[None]) + torch.baddbmm(b, w.expand(2, 32, 32), x.expand(2, 32, 32)),
    "aten": lambda w, x, b: torch.ops.aten.addmm(b, x, w.transpose(0, 1)) + torch.ops.aten.linear(x, w),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_and_their_gradients(kind, name):
    w, x, b = make(kind), torch.randn(32, 32, requires_grad=True), torch.randn(32, requires_grad=True)
    actual, expected = PRODUCTS[name](w, x, b), PRODUCTS[name](values_of(w), x.double(), b.double())
    assert type(actual) is torch.Tensor
    assert_close(actual, expected)
    grads = (torch.autograd.grad(y.square().sum(), (x, b), materialize_grads=True) for y in (actual, expected))
    for ours, theirs in zip(*grads, strict=True):
        assert_close(ours, theirs)
    with torch.inference_mode():
        assert_close(PRODUCTS[name](w, x, b), expected)


@pytest.mark.parametrize(("left", "right"), list(itertools.product(["dense", *KINDS], KINDS)))
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_any_pair_contracts_either_axis_with_an_epilogue(left, right, activation):
    bias, alpha, residual = torch.randn(32), torch.rand(32, 1).bfloat16(), torch.randn(32, 16 if activation else 32)
    first, second = make(left, (2, 32, 32)), make(right)
    for lhs, rhs in itertools.product((first, first.mT), (second, second.mT)):
        y = alpha.double() * (values_of(lhs) @ values_of(rhs)) + bias
        expected = (F.silu(y[..., ::2]) * y[..., 1::2] if activation else y) + residual
        assert_close(MM(lhs, rhs, bias, alpha=alpha, residual=residual, activation=activation), expected)


def test_the_output_dtype():
    half, brain = (lmm.quantize(torch.randn(8, 8, dtype=dtype), "int8-g4") for dtype in (torch.half, torch.bfloat16))
    assert (half @ brain).dtype == torch.half and (brain @ half).dtype == torch.bfloat16
    assert (torch.ones(8) @ half).dtype == torch.float32
    assert F.linear(torch.ones(8, dtype=torch.int8), half).dtype == torch.half
    assert MM(half, brain, out_dtype=torch.float32).dtype == torch.float32


@pytest.mark.parametrize("view", [lambda w: w.T, lambda w: w.transpose(0, 1), lambda w: w.clone()[:].double().T])
def test_a_trainable_scale_gets_its_gradient(view):
    w, x = make("int4-g16"), torch.randn(3, 32)
    codes = values_of(w) / w.scale.repeat_interleave(16, 1)
    w.scale.requires_grad_()
    (x @ view(w)).sum().backward()
    assert_close(w.scale.grad, (codes * x.sum(0)).view(32, 2, 16).sum(-1))


def test_the_backward_pass_keeps_only_the_packed_weight():
    w, saved = lmm.quantize(torch.randn(64, 256), "int4-g128"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        F.linear(torch.randn(1, 256, requires_grad=True), w)
    assert any(x.data_ptr() == w.codes.data_ptr() for x in saved)
    assert sum(x.nbytes for x in saved) <= w.nbytes + 1024


def test_unwrap_takes_meta_tensors():
    w = lmm.quantize(torch.empty(64, 32, device="meta"), "nvfp4")
    call = unwrap(Call.of(torch.empty(3, 32, device="meta"), w.T))[0]
    assert (call.rhs.data.shape, call.rhs.others["scale"].shape, call.rhs.scheme_text, call.epilogue.alpha.shape) == (
        (16, 64),
        (2, 64),
        "nvfp4",
        (),
    )


@pytest.mark.parametrize(
    ("product", "message"),
    [
        (lambda w, x: x[:, :16] @ w.T, "same K"),
        (lambda w, x: torch.mm(x[None], w), "expected 2 and 2 dimensions"),
        (lambda w, x: MM(x, w, rhs_scheme="int4-g16"), "rhs_scheme is given, but rhs is a QuantizedTensor"),
        (lambda w, x: F.linear(x, w[None]), "weight has 3 dimensions"),
    ],
)
@pytest.mark.parametrize("kind", ["int4-g16", "order"])
def test_bad_products(product, message, kind):
    with pytest.raises(lmm.InvalidInputError, match=message):
        product(make(kind), torch.randn(32, 32))


@pytest.mark.parametrize(
    "product",
    [
        lambda w, x: torch.matmul(x, w, out=x.new_empty(0)),
        lambda w, x: torch.mm(x[:4], w.T, out=x[8:12]).add(0).sum() + x,
        lambda w, x: x.clone().addmm_(x, w, beta=0.5),
        lambda w, x: torch.addmm(w, x, x, beta=2),
        lambda w, x: torch.baddbmm(w[None], x[None], w[None]),
        lambda w, x: MM(x, x, w),
    ],
)
@pytest.mark.parametrize("kind", ["int4-g16", "order"])
def test_out_and_packed_terms(product, kind):
    w, x = make(kind), torch.randn(32, 32)
    want = product(values_of(w), x.double())
    assert_close(product(w, x), want)


@pytest.mark.parametrize("kind", ["uint4-g16", "nvfp4", "order"])
def test_compiled_products_are_one_graph_for_every_m(kind):
    torch.compiler.reset()
    w = make(kind)

    def function(x):
        activations = lmm.quantize(x, "int8-channel", check=False)
        return F.linear(x, w) + x @ w + MM(x, w.T, activation="relu") + activations @ w.T + x @ w.dequantize()

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for m, stance in ((3, "default"), (50, "fail_on_recompile")):
        x = torch.randn(m, 32, requires_grad=True)
        with torch.compiler.set_stance(stance):
            actual = compiled(x)
        assert_close(actual, function(x))
        assert_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (actual, function(x))))


@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_and_loads(strict):
    layer, x = torch.nn.Linear(32, 32), torch.randn(3, 32)
    layer.weight = torch.nn.Parameter(make("nvfp4"), requires_grad=False)
    program = torch.export.export(layer, (x,), strict=strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    assert torch.equal(torch.export.load(file).module()(x), layer(x))
    assert MM.default in [node.target for node in program.run_decompositions().graph.nodes]


def test_compiling_does_not_drop_a_scale_gradient_in_silence():
    torch.compiler.reset()
    w, x = make("int4-g16"), torch.randn(3, 32, requires_grad=True)
    w.scale.requires_grad_()
    with pytest.raises(RuntimeError, match="scale of a QuantizedTensor requires grad"):
        torch.compile(lambda x: F.linear(x, w), backend="aot_eager", fullgraph=True)(x)


@pytest.mark.parametrize("left", KINDS)
@pytest.mark.parametrize("right", KINDS)
def test_linear_with_a_quantized_input(left, right):
    x, w, bias = make(left, (2, 32, 32)), make(right), torch.randn(32)
    assert_close(F.linear(x, w, bias), values_of(x) @ values_of(w).T + bias)


def test_the_compilers_cache_tells_schemes_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    x = torch.randn(3, 32)
    for scheme in ("int4-g16", "nf4-g16"):  # their parts have the same shapes and dtypes
        torch.compiler.reset()
        w = make(scheme)
        assert_close(torch.compile(lambda x, w: F.linear(x, w), fullgraph=True)(x, w), x.double() @ values_of(w).T)
