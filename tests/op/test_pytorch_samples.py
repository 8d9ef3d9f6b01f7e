"""PyTorch's own samples of its matrix products, through the operator."""

import pytest
import torch

import torch_layered_mm as lmm
from tests.op.cases import assert_near


def _product(lhs, rhs):
    return lmm.mm(lhs, rhs)


def _added(bias, lhs, rhs, alpha=1, beta=1):
    return lmm.mm(lhs, rhs, None if beta == 0 else bias * beta, alpha=alpha)


def _linear(x, weight, bias=None):
    return lmm.mm(x, weight.t(), bias)


OURS = {
    "matmul": _product,
    "mm": _product,
    "bmm": _product,
    "addmm": _added,
    "baddbmm": _added,
    "nn.functional.linear": _linear,
}


@pytest.fixture(scope="module")
def op_db():
    # The import takes seconds and freezes the flags of `torch.backends`, so it isn't done at collection.
    frozen = torch.backends.flags_frozen()
    from torch.testing._internal.common_methods_invocations import op_db

    torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = not frozen
    return op_db


def run_samples(op_db, name, dtype, device, with_gradients):
    (info,) = (info for info in op_db if info.name == name and not info.variant_test_name)
    samples = list(info.sample_inputs(device, dtype, requires_grad=with_gradients))
    assert samples
    for sample in [*samples, *(sample.noncontiguous() for sample in samples)]:
        tensors = (sample.input, *sample.args)
        if not dtype.is_floating_point:
            # PyTorch truncates a fractional factor of an integer product, where `lmm.mm` refuses it.
            out = OURS[name](*tensors, **{key: int(factor) for key, factor in sample.kwargs.items()})
            assert torch.equal(out.cpu(), info.op(*(x.cpu().to(out.dtype) for x in tensors), **sample.kwargs))
            continue
        twins = [x.detach().double().requires_grad_(with_gradients) for x in tensors]
        out, expected = OURS[name](*tensors, **sample.kwargs), info.op(*twins, **sample.kwargs)
        assert out.dtype == dtype
        assert_near(out, expected)
        if with_gradients:
            upstream = torch.randn_like(out)
            ours = torch.autograd.grad(out, tensors, upstream, materialize_grads=True)
            for pair in zip(ours, torch.autograd.grad(expected, twins, upstream.double()), strict=True):
                assert_near(*pair)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64], ids=str)
@pytest.mark.parametrize("name", OURS)
def test_on_the_cpu_path(op_db, name, dtype):
    run_samples(op_db, name, dtype, "cpu", with_gradients=dtype.is_floating_point)


@pytest.mark.parametrize("name", OURS)
def test_on_the_kernels(op_db, name, device):
    run_samples(op_db, name, torch.float32, str(device), with_gradients=False)


@pytest.mark.full
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", OURS)
def test_on_the_kernels_with_gradients(op_db, name, dtype, device):
    run_samples(op_db, name, dtype, str(device), with_gradients=True)
