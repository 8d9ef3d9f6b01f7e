"""Tensors that no kernel may read are refused by name: freed ones, nested ones, and those that are too long."""

import pytest
import torch

import torch_layered_mm as lmm

X, WEIGHT = torch.ones(3, 128), torch.ones(64, 128)


def view_of(x):
    """At an offset into its storage, as a slice of a flat parameter is."""
    return x.new_empty(x.numel() + 4096)[4096:].view(x.shape).copy_(x)


def layer(scheme=None):
    lmm.quantize_model(made := lmm.Linear(128, 64), "int4-g32", activation_scheme=scheme)
    return made


def check_refused(x, call, name, keeps=False):
    """On a repeated call, which only a guard sees, and then again, when that has failed."""
    call(x := view_of(x))
    x.untyped_storage().resize_(x.untyped_storage().nbytes() - 1 if keeps else 0)
    for _ in range(2):
        try:  # `pytest.raises` would print the tensor if this failed
            call(x)
        except lmm.InvalidInputError as error:
            assert f"{name} has no memory" in str(error)
        else:
            pytest.fail("it ran", pytrace=False)


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("backend", ["auto", "reference", "interpreter"])
@pytest.mark.parametrize("name", ["lhs", "rhs", "rhs_scale", "bias", "alpha", "residual"])
def test_a_freed_argument(name, backend, keeps):
    if backend == "interpreter":
        pytest.importorskip("triton")
    given = {
        "lhs": X, "rhs": torch.ones(64, 16, dtype=torch.uint8), "rhs_scale": torch.ones(4, 16), "bias": torch.ones(16),
        "alpha": torch.ones(()), "residual": torch.ones(3, 16),
    }  # fmt: skip
    with lmm.backend(backend):
        check_refused(given[name], lambda x: lmm.mm(**given | {name: x}, rhs_scheme="int4-g32"), name, keeps)


@pytest.mark.parametrize("scheme", ["int8-channel", "int8-tensor", "nvfp4"])
def test_a_freed_input_of_the_activation_quantizer(scheme):
    check_refused(X, layer(scheme), "x")


def test_what_is_read_before_the_operator():
    packed, scaled = lmm.quantize(WEIGHT, "int4-g32"), lmm.quantize(WEIGHT, "nvfp4")

    def rebuilt(codes, **parts):
        return lmm.QuantizedTensor.from_parts(codes, packed.scale, "int4-g32", dtype=torch.float32, **parts)

    check_refused(X, lambda x: lmm.quantize(x, "int4-g32"), "x")
    check_refused(X, torch.autocast("cpu")(layer()), "lhs")
    check_refused(X, lambda x: x @ rebuilt(packed.codes, order=torch.arange(128).flip(0)).T, "lhs")
    check_refused(torch.ones(64), lambda alpha: lmm.mm(X, scaled.T, alpha=alpha), "alpha")
    check_refused(packed.codes, lambda codes: rebuilt(codes).dequantize(), "codes")
    check_refused(torch.zeros(3).long(), lambda ids: lmm.gather_mm(X, WEIGHT.T[None], ids), "ids")


def test_a_storage_that_is_filled_again_serves():
    x, call = view_of(X), layer()
    want, size = call(x), x.untyped_storage().nbytes()
    x.untyped_storage().resize_(0)
    x.untyped_storage().resize_(size)
    assert torch.equal(call(x.copy_(X)), want)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_a_nested_tensor(layout, mode):
    nested, ids = torch.nested.nested_tensor([X, X[:2]], layout=layout), torch.zeros(2).long()
    calls = [layer(), layer("int8-channel"), layer("int8-tensor"), layer("nvfp4"), lmm.Linear(128, 64)]
    calls += [lambda x: lmm.mm(x, WEIGHT.T, alpha=2), lambda x: lmm.mm(X, x), lambda x: lmm.explain(x, WEIGHT.T)]
    for call in (*calls, lambda x: lmm.gather_mm(x, WEIGHT.T[None], ids)):
        with mode(), pytest.raises(lmm.InvalidInputError, match="is a nested tensor"):
            call(nested)


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("name", ["M", "N", "K"])
def test_a_size_of_two_to_the_31(name, backend):
    m, n, k = (2**31 if name == each else 64 for each in "MNK")
    for one in (torch.ones(()), torch.ones((), device="meta")):
        with lmm.backend(backend), pytest.raises(lmm.InvalidInputError, match=f"{name} is {2**31}"):
            lmm.mm(one.expand(m, k), one.expand(k, n))


def test_too_many_rows_for_a_call_that_was_prepared_with_few():
    weight, rows = torch.ones(1, 2**16, dtype=torch.int8), torch.empty(2**31, 1, dtype=torch.int8)  # never touched
    lmm.mm(rows[:2], weight)
    with pytest.raises(lmm.InvalidInputError, match=f"M is {2**31}"):
        lmm.mm(rows, weight)
    with pytest.raises(lmm.InvalidInputError, match=f"M is {2**31}"):
        layer("int8-channel")(X[:1].expand(2**31, 128))
