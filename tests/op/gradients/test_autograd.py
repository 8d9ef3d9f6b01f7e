import threading
import weakref

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torch_layered_mm as lmm
from tests.op.cases import CASES, F64, IN_FLOAT32, MM, as_function, assert_near, dense, floats, make, packed, reference
from torch_layered_mm.backends import current_backend
from torch_layered_mm.op.gradients import scale_grads

# Two quantized operands are summed in float32, which is too coarse for finite differences.
IN_FLOAT64 = [name for name in CASES if name not in IN_FLOAT32]


def dense_names(call):
    return [name for name in floats(call) if not name.endswith(("_scale", "_zero"))]


class Products(TorchDispatchMode):
    """Records each product with the backend that it is given, and runs it on the CPU path."""

    def __init__(self):
        super().__init__()
        self.calls, self.backends = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func not in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default, torch.ops.aten.addmm.default)
        if func is MM:
            self.calls.append((args, kwargs))
            self.backends.append(current_backend())
        with lmm.backend("auto"):
            return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", IN_FLOAT64)
def test_gradcheck(name):
    call = make(name)
    function, leaves = as_function(MM, call, floats(call))
    assert gradcheck(function, leaves, check_forward_ad=True, check_batched_grad=True, fast_mode=True)


@pytest.mark.parametrize("name", IN_FLOAT64)
def test_gradgradcheck(name):
    call = make(name)
    function, leaves = as_function(MM, call, dense_names(call))
    assert gradgradcheck(function, leaves, check_fwd_over_rev=True, fast_mode=True)


def assert_gradients_match(call, names, dtype, forward_dtype=None):
    function, leaves = as_function(MM, call, names)
    plain, wide = as_function(reference, call | {name: call[name].double() for name in names}, names)
    out, expected = function(*leaves), plain(*wide)
    assert_near(out, expected, forward_dtype or dtype)
    upstream = torch.randn_like(out)
    pairs = torch.autograd.grad(out, leaves, upstream), torch.autograd.grad(expected, wide, upstream.double())
    for leaf, actual, wanted in zip(leaves, *pairs, strict=True):
        assert actual.dtype == leaf.dtype
        assert_near(actual, wanted, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_gradients_match_float64(name, dtype):
    call = make(name, dtype)
    assert_gradients_match(call, floats(call), dtype)


@pytest.mark.parametrize("name", CASES)
def test_each_gradient_alone(name):
    """What is saved depends on what is wanted."""
    call = make(name, torch.float32)
    for wanted in floats(call):
        assert_gradients_match(call, [wanted], torch.float32)


@pytest.mark.parametrize("name", ["gelu", "int4_rhs", "uint4_words", "int2_lhs_mn", "both_quantized"])
def test_gradients_on_the_kernels(name, device):
    call = make(name, torch.float32, device)
    # With no dense operand a kernel may round the values to bfloat16. The backward products have one: the gradient.
    forward_dtype = torch.bfloat16 if name == "both_quantized" else None
    assert_gradients_match(call, floats(call), torch.float32, forward_dtype)


def test_mixed_precisions():
    torch.manual_seed(0)
    call = dense(torch.bfloat16, lhs=(300, 8), rhs=(8, 4)) | dense(torch.float32, bias=(4,), alpha=(), residual=(4,))
    assert_gradients_match(call | {"out_dtype": torch.float32}, floats(call), torch.bfloat16)
    # A float32 bias's gradient isn't rounded to the output's dtype on the way.
    bias = call["bias"].requires_grad_()
    MM(call["lhs"][:257], call["rhs"], bias).sum().backward()
    assert bias.grad.tolist() == [257] * 4


def test_a_broadcast_operands_gradient_is_rounded_once():
    """The batches give 257 and -256, and bfloat16 has no 257."""
    lhs = torch.ones(2, 1, 1, 1, dtype=torch.bfloat16, requires_grad=True)
    rhs = torch.tensor([[[256, 1]], [[-256, 0]]], dtype=torch.bfloat16)
    MM(lhs, rhs).sum().backward()
    assert lhs.grad.flatten().tolist() == [1, 1]


def test_epilogue_of_an_integer_product():
    torch.manual_seed(0)
    call = {name: torch.randint(-9, 9, (4, 4), dtype=torch.int8) for name in ("lhs", "rhs")}
    call |= dense(torch.float32, alpha=(4, 1), bias=(4,)) | {"out_dtype": torch.float32, "activation": "silu"}
    assert_gradients_match(call, ["alpha", "bias"], torch.float32)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_scale_beside_a_narrow_dense_operand(dtype):
    torch.manual_seed(0)
    call = packed("rhs", (8, 4), "int4-g4", torch.float32) | {"out_dtype": torch.float32}
    assert_gradients_match(call | {"lhs": torch.randint(-4, 4, (3, 8)).to(dtype)}, ["rhs_scale"], torch.float32)


def test_a_small_alpha_does_not_flush_a_float16_gradient():
    x = torch.ones(1, 8, dtype=torch.float16, requires_grad=True)
    weight = torch.full((8, 4), 2.0**14, dtype=torch.float16)
    out = lmm.mm(x, weight, alpha=2.0**-20)
    out.backward(torch.full_like(out, 2.0**-8))
    assert x.grad.unique().tolist() == [2.0**-12]


@pytest.mark.parametrize("scheme", ["uint4-g6", "uint4-b5x4", "uint4-b2x0", "uint4-b0x4", "int4-b7x1-mn"])
@pytest.mark.parametrize("slab", [1, 3 * 20, 11 * 20])
def test_scale_gradients_come_a_slab_at_a_time(scheme, slab, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(scale_grads, "GRAD_SLAB", slab)
    sizes, values_grad = [], scale_grads.values_grad

    def spy(*args):
        sizes.append((result := values_grad(*args)).numel())
        return result

    monkeypatch.setattr(scale_grads, "values_grad", spy)
    call = dense(lhs=(2, 3, 20)) | packed("rhs", (20, 24), scheme)
    assert_gradients_match(call, floats(call), F64)
    assert sum(sizes) == 20 * 24
    assert max(sizes) <= max(slab, 20)


@pytest.mark.parametrize("shapes", [((0, 4), (4, 6)), ((3, 0), (0, 6)), ((3, 4), (4, 0)), ((0, 3, 4), (4, 6))])
@pytest.mark.parametrize("scheme", [None, "uint4-g2"])
def test_empty_sizes(shapes, scheme):
    call = dense(lhs=shapes[0], rhs=shapes[1], bias=shapes[1][-1:]) | {"activation": "gelu"}
    call |= packed("rhs", shapes[1], scheme) if scheme else {}
    function, leaves = as_function(MM, call, floats(call))
    assert gradcheck(function, leaves)


@pytest.mark.parametrize("name", IN_FLOAT64)
def test_torch_func(name):
    call = make(name)
    names = floats(call)
    (ours, leaves), (plain, _) = as_function(MM, call, names), as_function(reference, call, names)
    leaves = tuple(leaf.detach() for leaf in leaves)
    every, tangents = tuple(range(len(leaves))), tuple(map(torch.randn_like, leaves))
    for transform in (
        lambda f: grad(lambda *args: f(*args).sin().sum(), every)(*leaves),
        lambda f: jvp(f, leaves, tangents),
        lambda f: jacrev(f, every)(*leaves),
        lambda f: jacfwd(f, every)(*leaves),
    ):
        torch.testing.assert_close(transform(ours), transform(plain))


@pytest.mark.parametrize("outer", [jacfwd, jacrev])
@pytest.mark.parametrize("inner", [jacfwd, jacrev])
@pytest.mark.parametrize("name", ["plain", "swiglu", "int4_rhs"])
def test_second_derivatives_in_every_order(name, outer, inner):
    call = make(name)
    names = dense_names(call)
    every, leaves = tuple(range(len(names))), [call[name] for name in names]
    ours, plain = (outer(inner(as_function(op, call, names)[0], every), every)(*leaves) for op in (MM, reference))
    torch.testing.assert_close(ours, plain)


def test_per_sample_gradients():
    call = make("gelu_tanh")

    def per_sample(op):
        def loss(rhs, lhs):
            return op(**call | {"lhs": lhs, "rhs": rhs}).square().sum()

        return vmap(grad(loss), (None, 0))(call["rhs"], call["lhs"])

    torch.testing.assert_close(per_sample(MM), per_sample(reference))


def test_a_tangent_passes_under_no_grad():
    call = make("plain")
    tangent = torch.randn_like(call["lhs"])
    with torch.no_grad(), forward_ad.dual_level():
        out = MM(forward_ad.make_dual(call["lhs"], tangent), call["rhs"])
        torch.testing.assert_close(forward_ad.unpack_dual(out).tangent, tangent @ call["rhs"])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["gelu", "relu_alone", "int4_rhs"])
def test_activation_checkpointing(name, reentrant):
    call = make(name)
    (ours, leaves), (plain, twins) = (as_function(op, call, floats(call)) for op in (MM, reference))
    checkpoint(ours, *leaves, use_reentrant=reentrant).square().sum().backward()
    plain(*twins).square().sum().backward()
    torch.testing.assert_close([leaf.grad for leaf in leaves], [twin.grad for twin in twins])


def test_a_scales_gradient_is_first_order():
    call = make("int4_rhs")
    function, (scale,) = as_function(MM, call, ["rhs_scale"])
    (first,) = torch.autograd.grad(function(scale).sum(), scale, create_graph=True)
    with pytest.raises(lmm.UnavailableError, match="first-order"):
        first.sum().backward()
    with pytest.raises(lmm.UnavailableError, match="first-order"):
        hessian(lambda scale: function(scale).sum())(scale.detach())


@pytest.mark.parametrize("name", ["lhs", "rhs", "rhs_scale"])
def test_float8_has_no_gradient(name):
    call = dense(torch.float8_e4m3fn, lhs=(2, 4), rhs=(4, 2), rhs_scale=(1, 2)) | {"rhs_scheme": "e4m3-channel"}
    function, (leaf,) = as_function(MM, call, [name])
    with pytest.raises(lmm.UnavailableError, match=f"{name} has dtype torch.float8_e4m3fn"):
        function(leaf).sum().backward()
    with pytest.raises(lmm.UnavailableError, match=f"{name} has dtype torch.float8_e4m3fn"):
        jvp(function, (leaf.detach(),), (leaf.detach(),))


def test_backward_reads_the_same_packed_data():
    call = make("int4_rhs", torch.float32) | {"activation": None}
    strategy = "simple:block=16x16x32,split_k=2,precision=tf32,batch_invariant=true"
    function, leaves = as_function(MM, call | {"strategy": strategy}, ["lhs"])
    with Products() as products:
        function(*leaves).sum().backward()
    _, (args, options) = products.calls
    assert args[1].data_ptr() == call["rhs"].data_ptr()
    assert args[0].stride() == (0, 0, 0)  # the gradient of a sum is not copied
    assert options["rhs_scheme"] == "int4-b4x1-mn"
    assert options["strategy"] == "auto:precision=tf32,batch_invariant=true"


@pytest.mark.parametrize("on_another_thread", [False, True])
@pytest.mark.parametrize(("forward", "backward"), [("interpreter", "auto"), ("auto", "interpreter")])
def test_backward_uses_the_backend_of_its_forward(forward, backward, on_another_thread):
    function, leaves = as_function(MM, make("gelu"), ["lhs", "rhs"])
    with lmm.backend(forward), Products():
        loss = function(*leaves).sum()
    products, after = Products(), []

    def run():
        with lmm.backend(backward), products:
            loss.backward()
            after.append(current_backend())

    if on_another_thread:
        (thread := threading.Thread(target=run)).start()
        thread.join()
    else:
        run()
    assert products.backends == [forward] * 3
    assert after == [backward]


@pytest.mark.parametrize("stored", ["in_out", "out_in"])
def test_a_shared_weights_gradient_is_one_product_in_its_layout(stored):
    weight = torch.randn(4, 6) if stored == "in_out" else torch.randn(6, 4).T
    with Products() as products:
        (weight_grad,) = torch.autograd.grad(MM(torch.randn(2, 3, 4), weight.requires_grad_()).sum(), weight)
    assert [tensor.dim() for tensor in products.calls[1][0][:2]] == [2, 2]
    assert weight_grad.stride() == weight.stride()


def test_a_frozen_weight_keeps_no_activations():
    call = make("uint4_words")
    hidden = call.pop("lhs").requires_grad_() * 2
    out, alive = MM(hidden, **call), weakref.ref(hidden)
    del hidden
    assert alive() is None
    assert out.grad_fn.name() == "LayeredMmBackward"


def test_the_output_has_the_same_bits_with_gradients_and_can_be_changed_in_place():
    call = make("gelu", torch.bfloat16)
    function, leaves = as_function(MM, call, floats(call))
    out = function(*leaves)
    assert torch.equal(out, MM(**call))
    out.mul_(2).sum().backward()
    assert_near(leaves[-1].grad, torch.full((3, 4), 4.0))


def test_an_input_changed_in_place_is_noticed():
    call = make("plain")
    out = MM(call["lhs"].requires_grad_(), call["rhs"])
    call["rhs"].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
