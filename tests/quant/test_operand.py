import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.quant.reference import ALL_BITS, LATTICES, LAYERED, bits_of, decode, random_parts
from torch_layered_mm.quant.formats import FORMATS
from torch_layered_mm.quant.operand import Operand
from torch_layered_mm.quant.scales import decode_scale


def operand(codes, scale, zero, scheme):
    return Operand(codes, scheme, {"scale": scale} if zero is None else {"scale": scale, "zero": zero})


def test_the_reference_knows_every_format():
    assert {name: format.bits for name, format in FORMATS.items() if name not in LATTICES} == {
        value: bits_of(value) for value in (*ALL_BITS, *LAYERED)
    }


@pytest.mark.parametrize("value", ALL_BITS)
def test_every_byte_of_every_format(value):
    codes, scale = torch.arange(256, dtype=torch.uint8)[None], torch.full((1, 1), 0.5)
    zero = torch.full((1, 1), 1.5) if value[0] == "u" else None
    actual = operand(codes, scale, zero, f"{value}-tensor").dequantize(torch.float64)
    torch.testing.assert_close(actual, decode(codes, scale, zero, f"{value}-tensor"), rtol=0, atol=0, equal_nan=True)


def test_every_e8m0_scale():
    scale = torch.arange(256, dtype=torch.uint8)
    expected = scale.view(torch.float8_e8m0fnu).float()
    torch.testing.assert_close(decode_scale(scale, torch.float32), expected, rtol=0, atol=0, equal_nan=True)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.data())
def test_any_window_of_any_scheme(data):
    shape = (3, 32, 48)
    blocks = data.draw(st.lists(st.sampled_from([0, 1, 2, 5, 16, 32, 100]), min_size=2, max_size=3))
    value, mn = data.draw(st.sampled_from(list(ALL_BITS))), data.draw(st.sampled_from(["", "-mn"]))
    scheme = f"{value}-b{'x'.join(map(str, blocks))}{mn}"
    store = data.draw(st.sampled_from([torch.uint8, torch.int32]))
    scale_dtype = data.draw(st.sampled_from([torch.float16, torch.uint8, torch.float8_e4m3fn, torch.float8_e8m0fnu]))
    ends = [data.draw(st.sets(st.integers(0, size), min_size=2, max_size=2)) for size in shape]
    window = tuple(slice(*sorted(pair)) for pair in ends)
    parts = random_parts(scheme, shape, store, scale_dtype)
    assert torch.equal(operand(*parts, scheme).dequantize(torch.float64, window), decode(*parts, scheme)[window])
