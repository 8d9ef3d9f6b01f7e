"""One plan serves every M of a class."""

import pytest
import torch

import torch_layered_mm as lmm
from tests.gpu.kernels.operands import check_product, dense, integers, quantized, require_descriptors
from torch_layered_mm.backends import cache
from torch_layered_mm.gpu import prepare as gpu


@pytest.mark.parametrize("lhs_scheme", [None, "int8-channel", "uint8-g32", "e4m3-g32"])
@pytest.mark.parametrize(
    "strategy", ["auto", "auto:split_k=2,block=16x32x32", "tma:block=16x32x64,x_tma_store=true", "auto:x_unpack=true"]
)
@pytest.mark.slow
def test_a_new_m_is_not_a_new_plan(device, monkeypatch, strategy, lhs_scheme):
    if "tma" in strategy:
        require_descriptors(device)
    cache.forget_plans()
    plans, prepare = [], gpu.prepare
    monkeypatch.setattr(gpu, "prepare", lambda *arguments, **named: plans.append(1) or prepare(*arguments, **named))
    weight = quantized(48, 128, scheme="int4-g32")
    for m in (40, 33, 64, 49):
        x = quantized(m, 128, scheme=lhs_scheme, small=True) if lhs_scheme else dense(m, 128)
        check_product(device, x, weight, residual=integers(m, 48), out_dtype=torch.float32, strategy=strategy)
    assert len(plans) == 1 or (lhs_scheme and "x_unpack" in strategy)  # a copy of the lhs is planned for its M


def test_quantizing_activations(device):
    for rows in ((1,), (3,), (2, 70), (40,)):
        x = torch.randn(*rows, 96)
        got, want = lmm.quantize(x.to(device), "int8-g32", check=False), lmm.quantize(x, "int8-g32")
        assert torch.equal(got.dequantize().cpu(), want.dequantize())
