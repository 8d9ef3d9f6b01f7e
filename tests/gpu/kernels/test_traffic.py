"""Decoding is bound by memory, so it may read each weight only once."""

import numpy as np
import pytest

from tests.gpu.kernels.operands import check_product, dense, quantized


def interpreted_reads(monkeypatch):
    """The address of every element that the interpreter loads."""
    from triton.runtime.interpreter import InterpreterBuilder

    addresses, load = [], InterpreterBuilder.create_masked_load

    def counted(builder, pointers, mask, *rest):
        addresses.append(pointers.data.ravel()[mask.data.ravel() != 0])
        return load(builder, pointers, mask, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counted)
    return addresses


@pytest.mark.parametrize("scheme", ["int4-g128", "int2-g128", "e4m3-channel", "nvfp4"])
def test_decoding_reads_each_weight_byte_once(device, request, monkeypatch, scheme):
    if device.type == "cuda":
        pytest.skip("a card doesn't show its loads")
    lhs, rhs, reads = dense(1, 512), quantized(128, 512, scheme=scheme), interpreted_reads(monkeypatch)
    check_product(device, lhs, rhs)
    if request.config.getoption("ptx", None):
        traffic = request.getfixturevalue("ptx_gpu").launches[0].traffic
        beside = 2 * lhs.data.nbytes + 32 * rhs.scale.nbytes * (scheme == "e4m3-channel") + 2 * rhs.scale.nbytes
        assert rhs.data.nbytes <= traffic.bytes_read <= rhs.data.nbytes + beside
        assert traffic.sectors == traffic.ideal_sectors
    else:
        offsets = np.concatenate(reads).astype(np.int64) - rhs.data.data_ptr()
        assert sorted(offsets[(offsets >= 0) & (offsets < rhs.data.nbytes)]) == list(range(rhs.data.nbytes))
