import math

import pytest
import torch
import torch.nn.functional as F

from tests.compile.graphs import rewritten
from tests.op.cases import ACTIVATIONS, MM, assert_near, make, reference
from torch_layered_mm.compile.rewrite import rewrite

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
FOLDED = {"relu": F.relu, "gelu": F.gelu, "gelu_tanh": ACTIVATIONS["gelu_tanh"], "silu": F.silu}


def inputs(dtype=torch.float32, rows=5):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype) for shape in ((2, rows, 24), (20, 24), (20,), (2, rows, 20))]


def check(function, tensors, expected_counts, **options):
    compiled, rewriter = rewritten(function, **options)
    actual, eager = compiled(*tensors), function(*tensors)
    assert rewriter.total == expected_counts
    assert (actual.dtype, actual.stride()) == (eager.dtype, eager.stride())
    assert_near(actual, function(*(x.double() for x in tensors)), tensors[0].dtype)
    return rewriter


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_whole_epilogue_becomes_one_node(dtype):
    def layers(x, w, b, r):
        return torch.stack([r + f(F.linear(x, w * i, b)) for i, f in steps])

    steps = list(enumerate(FOLDED.values(), 2))
    counts = {"rewrote addmm": 4, "folded residual": 4} | {f"folded {name}": 1 for name in FOLDED}
    (graph,) = check(layers, inputs(dtype), counts).graphs
    assert [node.kwargs for node in graph.nodes if node.target is MM] == [{"activation": name} for name in FOLDED]
    assert {node.target.__name__ for node in graph.nodes if node.op == "call_function"} <= {
        "mm.default", "reshape.default", "permute.default", "mul.Tensor", "cat.default",
    }  # fmt: skip


def by_hand(y, cubic=0.044715):
    return 0.5 * y * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (y + cubic * torch.pow(y, 3.0))))


MM_ONLY, ADDMM = {"rewrote mm": 1}, {"rewrote addmm": 1}
BIAS, RESIDUAL, RELU = {"folded bias": 1}, {"folded residual": 1}, {"folded relu": 1}

GRAPHS = {
    "separate_bias": (lambda x, w, b, r: (x @ w.T + b).relu(), MM_ONLY | BIAS | RELU),
    "bias_after_activation": (lambda x, w, b, r: (x @ w.T).relu() + b, MM_ONLY | RELU | RESIDUAL),
    "term_before_activation": (lambda x, w, b, r: (x @ w.T + r).relu(), MM_ONLY | RESIDUAL | RELU),
    "two_terms_before_activation": (lambda x, w, b, r: (F.linear(x, w, b) + r).relu(), ADDMM | RESIDUAL),
    "activation_after_residual": (lambda x, w, b, r: F.silu((x @ w.T).relu() + r), MM_ONLY | RELU | RESIDUAL),
    "two_activations": (lambda x, w, b, r: F.silu((x @ w.T).relu()), MM_ONLY | RELU),
    "three_terms": (lambda x, w, b, r: F.linear(x, w, b) + r + r.cos(), ADDMM | RESIDUAL),
    "two_products": (lambda x, w, b, r: x @ w.T + x.cos() @ w.T, {"rewrote mm": 2} | RESIDUAL),
    "in_place": (lambda x, w, b, r: F.linear(x, w, b).relu_().add_(r), ADDMM | RELU | RESIDUAL),
    "bmm": (lambda x, w, b, r: torch.bmm(x.mT, r) + b, {"rewrote bmm": 1} | BIAS),
    "baddbmm": (lambda x, w, b, r: torch.baddbmm(b, x.mT, r, alpha=0.3), {"rewrote baddbmm": 1}),
    "beta_0": (lambda x, w, b, r: torch.addmm(b / 0, x[0], w.T, beta=0), ADDMM),
    "gelu_by_hand": (lambda x, w, b, r: by_hand(x @ w.T), MM_ONLY | {"folded gelu_tanh": 1}),
    "silu_by_hand": (lambda x, w, b, r: (y := x @ w.T) * y.sigmoid() * r, MM_ONLY | {"folded silu": 1}),
    "any_reshape": (lambda x, w, b, r: (x @ w.T).view(4, 50).relu() + r.view(4, 50), MM_ONLY | RELU | RESIDUAL),
    # What must be left alone.
    "beta_2": (lambda x, w, b, r: torch.addmm(b, x[0], w.T, beta=2), {"left addmm": 1}),
    "almost_gelu": (lambda x, w, b, r: by_hand(x @ w.T, cubic=0.0447), MM_ONLY),
    "quick_gelu": (lambda x, w, b, r: (y := x @ w.T) * (1.702 * y).sigmoid(), MM_ONLY),
    "shifted_relu": (lambda x, w, b, r: (x @ w.T + 1e-9).relu(), MM_ONLY),
    "through_integers": (lambda x, w, b, r: (x @ w.T).int().relu().float(), MM_ONLY),
    "product_has_another_reader": (lambda x, w, b, r: (y := x @ w.T).relu() * y.sum(), MM_ONLY),
    "activation_has_an_inner_reader": (lambda x, w, b, r: (y := x @ w.T) * (s := y.sigmoid()) * s.sum(), MM_ONLY),
    "sum_has_another_reader": (lambda x, w, b, r: ((y := x @ w.T) + r) * y, MM_ONLY),
    "added_to_itself": (lambda x, w, b, r: (y := x[0] @ w.T) + y, MM_ONLY),
    "scaled_term": (lambda x, w, b, r: torch.add(x @ w.T, r, alpha=2), MM_ONLY),
    "enlarging_term": (lambda x, w, b, r: x[0] @ w.T + r, MM_ONLY),
    "integer_term": (lambda x, w, b, r: x @ w.T + r.int(), MM_ONLY),
    "term_would_need_a_copy": (lambda x, w, b, r: x @ w.T + r[0], MM_ONLY),
    "row_of_another_width": (lambda x, w, b, r: (x @ w.T).view(20, 10) + b[:10], MM_ONLY),
    "other_strides": (lambda x, w, b, r: r[0].T.contiguous().T + x[0] @ w.T, MM_ONLY),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_what_is_folded(name):
    function, counts = GRAPHS[name]
    check(function, inputs(), counts)


@pytest.mark.parametrize("dtype", [torch.float64, torch.int32, torch.complex64], ids=str)
@pytest.mark.filterwarnings("ignore:Torchinductor does not support")
def test_other_dtypes_are_left_alone(dtype):
    x, w, *_ = inputs(dtype)
    compiled, rewriter = rewritten(lambda: x @ w.T)
    assert torch.equal(compiled(), x @ w.T)
    assert rewriter.total == {"left mm": 1}


def test_nothing_moves_past_a_mutation():
    def function(x, w, r):
        y = torch.mm(x, w)
        x.zero_()
        return y + r

    tensors = [torch.randn(4, 4) for _ in range(3)]
    module = torch.fx.experimental.proxy_tensor.make_fx(function, tracing_mode="fake")(*tensors)
    assert rewrite(module.graph) == {"rewrote mm": 1}


def test_dynamic_sizes():
    def function(x, w, b, r):
        return F.gelu(F.linear(x, w, b)) + r

    compiled, rewriter = rewritten(function, dynamic=True)
    _, w, b, _ = inputs()
    w, b = torch.nn.Parameter(w, requires_grad=False), torch.nn.Parameter(b, requires_grad=False)
    for rows in (5, 3, 70):
        x, _, _, r = inputs(rows=rows)
        assert_near(compiled(x, w, b, r), function(*(t.double() for t in (x, w, b, r))))
    assert rewriter.counts == [ADDMM | {"folded gelu": 1} | RESIDUAL]


def test_autocast_keeps_a_float32_residual_stream():
    def function(x, w, b, r):
        with torch.autocast("cpu", torch.bfloat16):
            return r + F.silu(F.linear(x, w, b))

    compiled, rewriter = rewritten(function)
    out = compiled(*inputs())
    assert out.dtype == torch.float32
    assert_near(out, function(*inputs(torch.float64)), torch.bfloat16)
    assert rewriter.total == ADDMM | {"folded silu": 1} | RESIDUAL


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("uint4_words", {"folded bias": 1, "folded gelu": 1, "folded residual": 1}),
        ("both_quantized", {"folded bias": 1, "folded gelu": 1, "folded residual": 1}),
        ("int4_rhs", {"folded residual": 1}),  # it has an activation already
        ("swiglu", {}),  # and this a residual too
    ],
)
def test_folds_into_the_models_own_calls(name, counts):
    call = make(name, torch.bfloat16)
    out = reference(**call)
    bias, residual = torch.randn(out.shape[-1]).bfloat16(), torch.randn(out.shape).bfloat16()
    compiled, rewriter = rewritten(lambda: F.gelu(MM(**call) + bias) + residual)
    assert_near(compiled(), F.gelu(out + bias) + residual)
    assert rewriter.total == counts


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_training(activation):
    def function(x, w, b, r):
        return FOLDED[activation](F.linear(x, w, b)) @ w + x

    compiled, rewriter = rewritten(function)
    leaves, twins = ([x.requires_grad_() for x in inputs(dtype)] for dtype in (torch.float32, torch.float64))
    compiled(*leaves).square().sum().backward()
    function(*twins).square().sum().backward()
    for leaf, twin in zip(leaves[:3], twins, strict=False):
        assert_near(leaf.grad, twin.grad)
    forward, backward = rewriter.counts
    # gelu's gradient reads its input, which therefore has to be written; relu's reads its output.
    assert forward == MM_ONLY | ADDMM | RESIDUAL | (RELU if activation == "relu" else {})
    assert backward["rewrote mm"] == 4
