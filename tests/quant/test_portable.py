import pytest
import torch

from torch_layered_mm.quant import portable
from torch_layered_mm.quant.scheme import Scheme

BYTES = torch.arange(256, dtype=torch.uint8)[None]


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
def test_every_code_of_a_float_both_ways(name):
    scheme = Scheme.parse(f"{name}-channel")
    values = BYTES.view(scheme.format.dtype).float()
    assert_same(portable.numbers({"codes": BYTES}, scheme, torch.float32), values)
    kept = values.isfinite() & (BYTES != 0x80)
    assert_same(portable.bytes_of(values[kept], scheme.format), BYTES[kept])


def test_every_power_of_two_scale():
    step = portable.factors({"scale": BYTES}, Scheme.parse("mxfp4"), torch.float32).step
    assert_same(step, BYTES.view(torch.float8_e8m0fnu).float())
