"""`gather_mm` in PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import torch_layered_mm as lmm
from tests.gpu.kernels.experts import expected, routed
from tests.quant.reference import assert_close, values_of

GATHER_MM = torch.ops.layered.gather_mm.default
IDS = torch.tensor([[0, 2], [2, 2], [-1, 3]])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def test_the_schema():
    assert str(GATHER_MM._schema) == (
        "layered::gather_mm(Tensor lhs, Tensor rhs, Tensor ids, Tensor? bias=None, Tensor? lhs_scale=None, "
        "Tensor? rhs_scale=None, Tensor? lhs_zero=None, Tensor? rhs_zero=None, Tensor? alpha=None, "
        "Tensor? lhs_high_codes=None, "
        "Tensor? rhs_high_codes=None, Tensor? lhs_sub_scale=None, Tensor? rhs_sub_scale=None, *, "
        "str? lhs_scheme=None, str? rhs_scheme=None, str? activation=None, ScalarType? out_dtype=None, "
        "str? strategy=None) -> Tensor"
    )


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": IDS.float()}, "ids has dtype"),
        ({"ids": IDS.T}, "ids has shape"),
        ({"ids": IDS[0]}, "ids has shape"),
        ({"ids": [0, 1]}, "ids is a list"),
        ({"ids": None}, "ids is a NoneType"),
        ({"lhs": torch.ones(1, 2, 4)}, "ids has shape"),
        ({"lhs": torch.ones(3, 1, 5)}, "same K"),
        ({"lhs": torch.ones(3, 1, 4).half()}, "same dtype"),
        ({"rhs": torch.ones(4, 6)}, "experts, K, N"),
        ({"rhs": torch.ones(0, 4, 6)}, "0 experts"),
        ({"rhs": torch.ones(1023, 4, 6)}, "1023 experts; expected 1 to 1022"),
        ({"bias": torch.ones(3, 2, 6)}, "bias has shape"),
        ({"alpha": torch.ones(3)}, "alpha has shape"),
        ({"lhs": torch.ones(3, 1, 4).byte(), "lhs_scale": torch.ones(()), "lhs_scheme": "int4-tensor-mn"}, "no -mn"),
        ({"strategy": "tma"}, "descriptors of tma"),
        ({"strategy": "auto:split_k=2"}, "split_k=2"),
        ({"strategy": "auto:x_unpack=true"}, "x_unpack=true"),
    ],
)
def test_a_bad_argument_is_named(change, message, device):
    arguments = {"lhs": torch.ones(3, 1, 4), "rhs": torch.ones(3, 4, 6), "ids": IDS}
    lmm.gather_mm(**arguments)  # its plan must not serve the next call
    with pytest.raises(lmm.LayeredError, match=message):
        lmm.gather_mm(
            **{name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in (arguments | change).items()}
        )


@pytest.mark.parametrize("activation", [None, "gelu", "swiglu"])
@pytest.mark.parametrize(("rows", "alpha"), [(1, (3, 1)), (2, (3, 4)), (2, ())])
def test_derivatives(rows, alpha, activation):
    def product(x, weight, bias, alpha):
        return lmm.gather_mm(x, weight.mT if rows == 1 else weight, IDS, bias, alpha=alpha, activation=activation)

    inputs = leaves((3, rows, 2), (3, 4, 2) if rows == 1 else (3, 2, 4), (3, 4), alpha)
    assert torch.autograd.gradcheck(product, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(product, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("scheme", ["uint4-g32", "nvfp4", "e4m3-b16x32", "int8-b2x0x0", "int4-channel-mn"])
def test_a_packed_weight_and_the_gradient_through_it(scheme, backend):
    weight, (x, bias) = lmm.quantize(torch.randn(3, 32, 64), scheme), leaves((3, 1, 64), (3, 32), dtype=torch.float32)
    with lmm.backend(backend):
        got = lmm.gather_mm(x, weight.mT, IDS, bias)
    want, grad = expected(x.double(), values_of(weight), IDS, bias), torch.randn(3, 2, 32)
    assert_close(got, want, 1e-5)
    for ours, theirs in zip(*(torch.autograd.grad(y, (x, bias), grad.to(y.dtype)) for y in (got, want)), strict=True):
        assert_close(ours, theirs, 1e-5)


def test_global_scales_and_an_order():
    parts = lmm.quantize(torch.randn(3, 8, 32), "nvfp4")
    weight = lmm.QuantizedTensor.from_parts(
        parts.codes,
        parts.scale,
        "nvfp4",
        global_scale=torch.rand(3, 8, 1),
        order=torch.randperm(32),
        dtype=torch.float32,
    )
    rows = lmm.quantize(torch.randn(3, 2, 32), "int8-tensor")
    rows = lmm.QuantizedTensor.from_parts(
        rows.codes, rows.scale, rows.scheme, global_scale=torch.rand(3, 2, 1), dtype=torch.float32
    )
    assert_close(lmm.gather_mm(rows, weight.mT, IDS), expected(values_of(rows), values_of(weight), IDS), 1e-5)
    x = torch.randn(3, 2, 8)
    assert_close(lmm.gather_mm(x, weight, IDS), expected(x.double(), values_of(weight).mT, IDS), 1e-5)


def test_a_scale_that_would_get_no_gradient_is_refused():
    weight = lmm.quantize(torch.randn(3, 8, 32), "int4-g32")
    weight.scale.requires_grad_()
    with pytest.raises(lmm.UnavailableError, match="rhs_scale requires grad"):
        lmm.gather_mm(torch.randn(3, 1, 32), weight.mT, IDS)


def test_opcheck():
    x, weight, bias = leaves((3, 1, 32), (3, 32, 8), (3, 8), dtype=torch.float32)
    torch.library.opcheck(GATHER_MM, (x, weight, IDS, bias), {"activation": "silu"})
    packed = lmm.quantize(weight, "int4-g32", dim=-2)
    torch.library.opcheck(GATHER_MM, (x, packed.codes, IDS, None, None, packed.scale), {"rhs_scheme": "int4-g32"})


def test_autocast_and_flops():
    x, weight = leaves((3, 1, 32), (3, 32, 8), dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16), FlopCounterMode(display=False) as counter:
        y = lmm.gather_mm(x, weight, IDS)
        y.sum().backward()
    assert (y.dtype, weight.grad.dtype) == (torch.bfloat16, torch.float32)
    assert counter.get_total_flops() == 3 * 2 * 6 * 32 * 8


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = torch.nn.Parameter(lmm.quantize(torch.randn(4, 32, 32), "int4-g32"), requires_grad=False)
        self.down = torch.nn.Parameter(torch.randn(4, 8, 16))

    def forward(self, x, ids):
        hidden = lmm.gather_mm(x[:, None], self.up.mT, ids, activation="swiglu")
        return lmm.gather_mm(hidden, self.down.mT, ids, alpha=0.5).sum(1)

    def exact(self, x, ids):
        hidden = expected(x[:, None].double(), values_of(self.up), ids, activation="swiglu")
        return 0.5 * expected(hidden, self.down.double(), ids).sum(1)


def test_one_compiled_graph_serves_any_number_of_tokens():
    layer = Layer()
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for index, tokens in enumerate((3, 50, 700)):
        (x,), ids = leaves((tokens, 32), dtype=torch.float32), routed(tokens, 2, experts=4)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            got = compiled(x, ids)
        assert_close(got, want := layer.exact(x, ids), 1e-5)
        for ours, theirs in zip(*(torch.autograd.grad(y.sum(), (x, layer.down)) for y in (got, want)), strict=True):
            assert_close(ours, theirs, 1e-5)
    assert compiled(torch.ones(0, 32), torch.ones(0, 2, dtype=torch.int64)).shape == (0, 8)


def test_export(tmp_path):
    layer, tokens = Layer(), torch.export.Dim("tokens")
    program = torch.export.export(layer, (torch.randn(3, 32), IDS), dynamic_shapes=({0: tokens}, {0: tokens}))
    torch.export.save(program.run_decompositions(), tmp_path / "layer.pt2")
    x, ids = torch.randn(70, 32), routed(70, 2, experts=4)
    assert_close(torch.export.load(tmp_path / "layer.pt2").module()(x, ids), layer.exact(x, ids), 1e-5)


@pytest.mark.parametrize(("offsets", "ids"), [([2, 2, 5], [0, 0, 2, 2, 2, 3]), ([4, 1, 5], [0, 0, 0, 0, 2, 3])])
def test_grouped_mm_with_empty_and_falling_groups_and_rows_past_the_last(offsets, ids):
    weight, x = lmm.quantize(torch.randn(3, 16, 32), "int4-g32"), torch.randn(6, 32)
    want = expected(x.double(), values_of(weight), torch.tensor(ids))
    x[5] = torch.nan
    got = F.grouped_mm(x.requires_grad_(), weight.mT, offs=torch.tensor(offsets, dtype=torch.int32))
    assert_close(got, want, 1e-5)
    assert not torch.autograd.grad(got.sum(), x)[0][5].any()
    with pytest.raises(lmm.InvalidInputError, match="grouped_mm"):
        F.grouped_mm(x, weight.mT)


@pytest.mark.parametrize(("tokens", "launches"), [(1, 1), (8, 1), (9, 3), (4096, 3)])
def test_launches_and_no_copy_of_the_experts(tokens, launches):
    weight = lmm.quantize(torch.empty(128, 1536, 2048, dtype=torch.bfloat16, device="meta"), "int4-g128")
    x, ids = (
        torch.empty(tokens, 1, 2048, dtype=torch.bfloat16, device="meta"),
        torch.empty(tokens, 8, dtype=torch.int64, device="meta"),
    )
    plan = lmm.explain(x, weight.mT, ids=ids, gpu="h100")
    assert sum(line.startswith("launch") for line in str(plan).splitlines()) == launches and "dense copy" not in str(
        plan
    )
    assert lmm.explain(x, weight.mT, ids=ids, gpu="h100", strategy=plan.strategy).strategy == plan.strategy
