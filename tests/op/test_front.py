import pytest
import torch

import torch_layered_mm as lmm
from tests.op.cases import MM, assert_near, dense, make, reference

SCHEME = lmm.Scheme("int4", (1, 4))
STRATEGY = lmm.Strategy("simple", block=(16, 16, 16), batch_invariant=True)


def test_takes_the_operators_arguments():
    call = make("both_quantized", torch.float32) | dense(torch.float32, bias=(4,), alpha=(3, 1), residual=(3, 4))
    assert torch.equal(lmm.mm(**call, activation="silu"), MM(**call, activation="silu"))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16], ids=str)
def test_a_number_for_alpha_has_the_precision_of_the_sum(dtype):
    call = make("plain", dtype)
    call["lhs"] *= 1000
    assert_near(lmm.mm(**call, alpha=1e-7 / 3 * 100), reference(**call) * 1e-7 / 3 * 100)


def test_alpha_of_an_integer_product():
    x = torch.full((1, 1), 3)
    assert lmm.mm(x, x, alpha=2**55 + 1).item() == 9 * (2**55 + 1)
    assert lmm.mm(x, x, alpha=0.5, out_dtype=torch.float32).item() == 4.5
    with pytest.raises(lmm.InvalidInputError, match=r"alpha is 0\.5; expected an integer"):
        lmm.mm(x, x, alpha=0.5)


def test_typed_arguments_trace_as_one_graph():
    call = make("int4_rhs", torch.float32)
    graphs = []

    def record(module, inputs):
        graphs.append(module.graph)
        return module

    def layer(alpha):
        return lmm.mm(**call | {"rhs_scheme": SCHEME}, alpha=alpha, strategy=STRATEGY)

    compiled = torch.compile(layer, backend=record, fullgraph=True)
    for alpha in (0.5, 0.25, 3.0):
        assert_near(compiled(alpha), reference(**call, alpha=torch.tensor(alpha)))
    (node,) = graphs[0].find_nodes(op="call_function", target=MM)
    assert node.kwargs["rhs_scheme"] == "int4-g4"
    assert node.kwargs["strategy"] == "simple:block=16x16x16,batch_invariant=true"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lhs", [[1.0]]), ("rhs", None), ("bias", 1.0), ("rhs_scale", 0.1), ("residual", 0), ("alpha", "half"),
        ("alpha", 1j), ("rhs_scheme", 4), ("activation", torch.relu), ("out_dtype", "float32"), ("strategy", 1),
    ],
)  # fmt: skip
def test_a_wrong_type_is_named(name, value):
    with pytest.raises(lmm.LayeredError, match=f"^{name} is a {type(value).__name__}; expected"):
        lmm.mm(**make("plain") | {name: value})
