"""What only a simulator can count."""

import pytest

from tests.kernels.operands import check_product, dense, quantized


@pytest.mark.parametrize("scheme", ["int4-g128", "int2-g128", "e4m3-channel", "nvfp4"])
def test_decoding_reads_each_weight_byte_once_in_full_sectors(device, request, scheme):
    if not request.config.getoption("ptx", None):
        pytest.skip("needs ptxrun")
    lhs, rhs = dense(1, 512), quantized(128, 512, scheme=scheme)
    check_product(device, lhs, rhs)
    traffic = request.getfixturevalue("ptx_gpu").launches[0].traffic
    beside = 2 * lhs.data.nbytes + 32 * rhs.scale.nbytes * (scheme == "e4m3-channel") + 2 * rhs.scale.nbytes
    assert rhs.data.nbytes <= traffic.bytes_read <= rhs.data.nbytes + beside
    assert traffic.sectors == traffic.ideal_sectors
