import pytest
import torch

import torch_layered_mm as lmm
from tests.gpu.kernels.fuzz import run_case
from tests.gpu.kernels.operands import check_product, dense, quantized, require_descriptors


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_a_seeded_slice(device, first):
    assert sum(run_case(seed, device) for seed in range(first, first + 10)) >= 5


def test_unpacked_values_in_a_short_k(device):
    check_product(device, dense(7, 16), quantized(48, 16, scheme="int4-channel"))


def test_a_tile_with_one_e4m3_scale(device):
    rhs = quantized(32, 64, scheme="e2m1-b0x16", scale_dtype=torch.float8_e4m3fn)
    check_product(device, dense(16, 64), rhs, strategy="auto:block=16x32x32")


def test_a_strict_reader_keeps_steps_of_codes_inside_their_group(device):
    operands = [quantized(16, 256, scheme="int8-g32", small=True) for _ in range(2)]
    with pytest.raises(lmm.InvalidConfigError, match="reader_mode=relaxed"):
        check_product(device, *operands, strategy="double_buffering:reader_mode=strict,warps=4")


def test_float64_beside_a_quantized_operand(device):
    check_product(device, dense(20, 64, dtype=torch.float64), quantized(24, 64, scheme="e4m3-g16"))


def test_specialized_with_batches_and_both_consumers_at_work(device):
    require_descriptors(device)
    check_product(device, dense(200, 64), dense(3, 24, 64), strategy="specialized")
    with pytest.raises(lmm.UnavailableError, match="batched left operand"):
        lmm.explain(dense(3, 20, 64).data, dense(3, 64, 24).data, strategy="specialized", gpu="h100")


def test_specialized_refuses_what_must_be_converted():
    arguments = dense(32, 64, dtype=torch.int8).arguments("lhs") | quantized(32, 64, scheme="int4-g32").arguments("rhs")
    with pytest.raises(lmm.InvalidConfigError, match="unpacked or converted"):
        lmm.explain(**arguments, strategy="specialized", gpu="h100")
