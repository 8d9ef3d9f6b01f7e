import pytest
import torch

import torch_layered_mm as lmm
from tests.op.cases import MM, as_function, assert_near, dense, floats, make, packed, reference

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
HALVES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("name", ["gelu", "int4_rhs", "int2_lhs_mn"])
def test_follows_the_active_dtype(name, dtype, where):
    call = make(name, torch.float32, where)
    (ours, leaves), (plain, twins) = (as_function(op, call, floats(call)) for op in (MM, reference))
    with torch.autocast(where, dtype):
        out = ours(*leaves)
    # Only the dense operands are cast: the scales and the epilogue keep every bit.
    cast = {side: call[side].to(dtype) for side in ("lhs", "rhs") if call[side].is_floating_point()}
    assert out.dtype == dtype
    assert torch.equal(out, MM(**call | cast))
    out.sum().backward()
    plain(*twins).sum().backward()
    for leaf, twin in zip(leaves, twins, strict=True):
        assert_near(leaf.grad, twin.grad, dtype)


def test_unifies_mixed_operands():
    with torch.autocast("cpu", torch.bfloat16):
        assert MM(torch.randn(2, 3, dtype=torch.float16), torch.randn(3, 2)).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("operands", "out_dtype", "expected"),
    [
        (torch.float64, None, torch.float64),
        (torch.int8, None, torch.int32),
        (torch.float8_e4m3fn, None, torch.float16),
        (torch.float8_e4m3fn, torch.float32, torch.float32),
        (torch.float32, torch.float32, torch.float32),
    ],
    ids=str,
)
def test_output_dtype(operands, out_dtype, expected):
    with torch.autocast("cpu", torch.float16):
        assert MM(**dense(operands, lhs=(2, 3), rhs=(3, 2)), out_dtype=out_dtype).dtype == expected


def test_two_quantized_operands():
    call = packed("lhs", (2, 8), "int8-channel", torch.float32) | packed("rhs", (8, 2), "int4-g4", torch.float32)
    with torch.autocast("cpu", torch.float16):
        out = MM(**call)
    assert torch.equal(out, MM(**call, out_dtype=torch.float16))


def test_precision_is_for_the_float32_that_is_cast_away():
    lhs, rhs = torch.randn(2, 3, requires_grad=True), torch.randn(3, 2)
    with torch.autocast("cpu", torch.bfloat16):
        out = MM(lhs, rhs, strategy="auto:precision=tf32")
        with pytest.raises(lmm.InvalidConfigError, match="precision=tf32"):
            MM(lhs.bfloat16(), rhs.bfloat16(), strategy="auto:precision=tf32")
    out.sum().backward()
    assert_near(lhs.grad, rhs.double().sum(1).expand(2, 3), torch.bfloat16)
