import contextlib

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode

import torch_layered_mm as lmm
from tests.op.cases import CASES, MM, as_function, assert_near, dense, floats, make, packed, reference
from torch_layered_mm.call.call import TENSORS, Arguments

F32 = torch.float32
# Between them these use every argument of the schema.
QUICK_OPCHECK = ["two_levels", "transposed", "swiglu", "vector_lhs", "strategy", "int4_rhs", "both_quantized"]


def test_the_schema_is_the_published_one():
    assert str(MM._schema) == (
        "layered::mm(Tensor lhs, Tensor rhs, Tensor? bias=None, Tensor? lhs_scale=None, Tensor? rhs_scale=None, "
        "Tensor? lhs_zero=None, Tensor? rhs_zero=None, Tensor? alpha=None, Tensor? residual=None, "
        "Tensor? lhs_high_codes=None, "
        "Tensor? rhs_high_codes=None, Tensor? lhs_sub_scale=None, Tensor? rhs_sub_scale=None, *, "
        "str? lhs_scheme=None, str? rhs_scheme=None, str? activation=None, ScalarType? out_dtype=None, "
        "str? strategy=None) -> Tensor"
    )
    assert tuple(argument.name for argument in MM._schema.arguments) == Arguments._fields
    assert {torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag} <= set(MM.tags)


@pytest.mark.parametrize("name", [n if n in QUICK_OPCHECK else pytest.param(n, marks=pytest.mark.full) for n in CASES])
def test_opcheck(name):
    call = make(name, F32)
    for key in floats(call):
        call[key].requires_grad_()
    tensors = tuple(call.pop(key, None) for key in TENSORS)
    assert set(torch.library.opcheck(MM, tensors, call).values()) == {"SUCCESS"}


def test_opcheck_covers_every_argument():
    assert {key for name in QUICK_OPCHECK for key in make(name)} == set(Arguments._fields)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_opcheck_of_narrow_dense_operands(dtype):
    # test_schema compares the inputs before and after with `allclose`, which has no float8 kernel on the CPU.
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    checks += ["test_schema"] * (dtype == torch.int8)
    operands = tuple(dense(dtype, lhs=(3, 4), rhs=(4, 2)).values())
    assert set(torch.library.opcheck(MM, operands, test_utils=checks).values()) == {"SUCCESS"}


def test_opcheck_of_the_scale_gradients():
    call = packed("lhs", (4, 8), "uint4-g4", F32)
    args = (torch.randn(4, 3), call["lhs"], call["lhs_scale"], call["lhs_zero"], torch.randn(3, 8), None, None)
    results = torch.library.opcheck(torch.ops.layered._scale_grads, (*args, "uint4-g4", None, None))
    assert set(results.values()) == {"SUCCESS"}


def described(tensor):
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device


def convert(call, function):
    return {name: function(x) if torch.is_tensor(x) else x for name, x in call.items()}


AWKWARD = {
    "n_2880": lambda t: dense(t, lhs=(3, 32)) | packed("rhs", (32, 2880), "int4-g32", t),
    "one_row": lambda t: dense(t, lhs=(1, 4), rhs=(4, 3)),
    "one_column": lambda t: dense(t, lhs=(2, 1, 3, 4), rhs=(4, 1)),
    "expanded": lambda t: {"lhs": torch.ones(1, dtype=t).expand(2, 3, 4), "rhs": torch.ones(4, 6, dtype=t)[:, 1:]},
    "column_major_terms": lambda t: convert(dense(t, lhs=(4, 3), rhs=(5, 4), bias=(5, 3), residual=(5, 3)), torch.t),
    "no_rows": lambda t: dense(t, lhs=(0, 4), rhs=(4, 3)),
    "no_k": lambda t: dense(t, lhs=(2, 0), rhs=(0, 3), bias=(3,)),
}


@pytest.mark.parametrize("name", CASES | AWKWARD)
def test_fake_meta_and_real_agree(name):
    call = (CASES | AWKWARD)[name](torch.bfloat16)
    real = MM(**call)
    with FakeTensorMode() as mode:
        fake = MM(**convert(call, mode.from_tensor))
    meta = MM(**convert(call, lambda x: x.to("meta")))
    assert real.is_contiguous()
    assert described(fake) == described(real)
    assert described(meta)[:-1] == described(real)[:-1]
    assert_near(real, reference(**call))


@pytest.mark.parametrize("name", AWKWARD)
def test_fake_and_the_kernels_agree(name, device):
    call = convert(AWKWARD[name](F32), lambda x: x.to(device))
    with FakeTensorMode() as mode:
        fake = MM(**convert(call, mode.from_tensor))
    assert described(fake) == described(MM(**call))


def ones(*shape, dtype=F32):
    return torch.ones(shape, dtype=dtype)


INT4 = {"rhs": ones(4, 6, dtype=torch.uint8), "rhs_scale": ones(2, 6), "rhs_scheme": "int4-g4"}
INT8S = {"lhs": ones(3, 8, dtype=torch.int8), "rhs": ones(8, 6, dtype=torch.int8)}

# Changes to a valid (3, 8) @ (8, 6), and a message that has the argument, what was given and what is expected.
BAD_INPUT = {
    "k": ({"rhs": ones(7, 6)}, r"lhs .* K = 8 and rhs .* K = 7; expected the same K"),
    "packed_k": (INT4 | {"lhs": ones(3, 4)}, r"lhs .* K = 4 and rhs .* K = 8; expected"),
    "batches": ({"lhs": ones(2, 3, 8), "rhs": ones(3, 8, 6)}, r"lhs .* \(2,\) and rhs has \(3,\); expected"),
    "no_dimensions": ({"lhs": ones()}, r"lhs has 0 dimensions; expected 1 to"),
    "dtypes": ({"rhs": ones(8, 6).half()}, r"lhs has dtype torch.float32 and rhs has dtype torch.float16; expected"),
    "complex": ({"lhs": ones(3, 8, dtype=torch.cfloat)}, r"lhs has dtype torch.complex64; expected one of float64"),
    "devices": ({"rhs": ones(8, 6).to("meta")}, r"rhs is on device meta; expected cpu"),
    "bias_device": ({"bias": ones(6).to("meta")}, r"bias is on device meta; expected cpu"),
    "bias_shape": ({"bias": ones(5)}, r"bias has shape \(5,\); expected .* \(3, 6\)"),
    "bias_enlarges": ({"bias": ones(2, 3, 6)}, r"bias has shape \(2, 3, 6\); expected .* \(3, 6\)"),
    "alpha_dtype": ({"alpha": ones(dtype=torch.int64)}, r"alpha has dtype torch.int64; expected one of float64"),
    "residual": (
        {"residual": ones(3, 6), "activation": "swiglu"},
        r"residual has shape \(3, 6\); expected .* \(3, 3\)",
    ),
    "odd_swiglu": ({"rhs": ones(8, 5), "activation": "swiglu"}, r"activation is 'swiglu' .* N = 5; expected an even"),
    "activation": ({"activation": "tanh"}, r"activation is 'tanh'; expected one of relu"),
    "integer_gelu": (INT8S | {"activation": "gelu"}, r"activation is 'gelu'; expected relu or none"),
    "integer_bias": (INT8S | {"bias": ones(6)}, r"bias has dtype torch.float32; expected one of int8"),
    "out_dtype": ({"out_dtype": torch.int32}, r"out_dtype is torch.int32; expected one of float64"),
    "scale_shape": (INT4 | {"rhs_scale": ones(6, 2)}, r"rhs_scale has shape \(6, 2\); expected \(2, 6\)"),
    "scale_dtype": (INT4 | {"rhs_scale": ones(2, 6).int()}, r"rhs_scale has dtype torch.int32; expected one of"),
    "codes_dtype": (INT4 | {"rhs": ones(4, 6)}, r"rhs has dtype torch.float32; expected one of uint8, int32"),
    "no_scale": (INT4 | {"rhs_scale": None}, r"rhs_scale is missing, but rhs_scheme is int4-g4; expected one"),
    "no_scheme": ({"lhs_scale": ones(3, 1)}, r"lhs_scale is given without lhs_scheme; expected"),
    "no_zero": (INT4 | {"rhs_scheme": "uint4-g4"}, r"rhs_zero is missing, but rhs_scheme is uint4-g4; expected one"),
    "needless_zero": (INT4 | {"rhs_zero": ones()}, r"rhs_zero is given, but rhs_scheme is int4-g4; expected none"),
    "scheme": (INT4 | {"rhs_scheme": "int7-g4"}, r"rhs_scheme: unknown scheme 'int7-g4'; expected"),
    "strategy": ({"strategy": "fastest"}, r"strategy: unknown algorithm 'fastest'; expected one of auto"),
    "strategy_option": ({"strategy": "simple:warps=3"}, r"strategy: warps is 3; expected a power of two"),
}


@pytest.mark.parametrize("name", BAD_INPUT)
def test_bad_input_gets_one_error_in_every_mode(name):
    changes, message = BAD_INPUT[name]
    call = {"lhs": ones(3, 8), "rhs": ones(8, 6)} | changes
    kind = lmm.InvalidConfigError if name.startswith("strategy") else lmm.InvalidInputError
    fake_mode = FakeTensorMode()
    training = convert(call, lambda x: x.clone().requires_grad_(x.is_floating_point()))
    seen = set()
    for context, arguments in (
        (contextlib.nullcontext(), call),
        (contextlib.nullcontext(), training),
        (torch.inference_mode(), call),
        (fake_mode, convert(call, fake_mode.from_tensor)),
    ):
        with context, pytest.raises(kind, match=message) as error:
            MM(**arguments)
        seen.add(str(error.value))
    assert len(seen) == 1


def test_a_sparse_operand_is_refused():
    with pytest.raises(lmm.InvalidInputError, match=r"lhs has layout torch\.sparse_coo; expected torch\.strided"):
        MM(ones(3, 8).to_sparse(), ones(8, 6))


def test_dynamo_keeps_the_message():
    compiled = torch.compile(lambda lhs, rhs: MM(lhs, rhs), backend="eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="expected the same K"):
        compiled(ones(3, 8), ones(7, 6))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
@pytest.mark.parametrize("quantized", [False, True])
def test_one_graph_for_every_m(quantized, backend):
    torch.compiler.reset()
    torch.manual_seed(0)
    call = dense(F32, lhs=(1, 1), rhs=(16, 6), bias=(6,), alpha=()) | {"activation": "gelu"}
    call |= packed("rhs", (16, 6), "uint4-g8", F32) if quantized else {}
    (ours, leaves), (plain, _) = (as_function(op, call, floats(call)) for op in (MM, reference))
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(lambda *args: ours(*args) * 2, backend=counter, fullgraph=True)
    for m in (17, 1, 2, 3, 16, 300):
        x = torch.randn(m, 16, requires_grad=True)
        # `mark_dynamic` would leave 1 to a graph of its own, as it does for every operator.
        torch._dynamo.decorators.mark_unbacked(x, 0)
        args = (x, *leaves[1:])
        out, expected = compiled(*args), plain(*args) * 2
        assert_near(out, expected)
        for pair in zip(torch.autograd.grad(out.sum(), args), torch.autograd.grad(expected.sum(), args), strict=True):
            assert_near(*pair)
    assert counter.frame_count == 1


@pytest.mark.parametrize("name", ["broadcast", "int4_rhs"])
def test_one_graph_when_every_size_is_dynamic(name):
    torch.compiler.reset()
    call = make(name, F32)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda lhs: MM(**call | {"lhs": lhs}), backend=counter, fullgraph=True, dynamic=True)
    for m in (7, 2, 3, 300):
        x = torch.randn(*call["lhs"].shape[:-2], m, call["lhs"].shape[-1], requires_grad=True)
        out, expected = compiled(x), reference(**call | {"lhs": x})
        assert_near(torch.autograd.grad(out.sum(), x)[0], torch.autograd.grad(expected.sum(), x)[0])
    assert counter.frame_count == 1
