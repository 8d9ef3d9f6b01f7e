"""The inline PTX on every code in every place, with no compiler and no simulator."""

import numpy as np
import pytest
import torch

from tests.gpu.lower import machine
from tests.quant.reference import ALL_BITS, LOW_BITS, bits_of, code_value
from torch_layered_mm.gpu.lower import ptx
from torch_layered_mm.gpu.target.device import GPUS
from torch_layered_mm.quant.formats import FORMATS

HALVES = [torch.float16, torch.bfloat16]


def decoded(format, dtype, gpu, biased):
    """The codes of many words, and what the PTX makes of each."""
    rng = np.random.default_rng(0)  # every byte in every place, beside varied neighbours
    octets = np.stack([rng.permutation(np.arange(4096) % 256) for _ in range(4)], 1).astype(np.uint8)
    decoder, bits = ptx.decoder(format, dtype, GPUS[gpu], "biased" if biased else "value"), format.bits
    registers = machine.run(decoder.text, decoder.constraints.count("=r"), octets.view("<u4")[:, 0])
    pairs = torch.stack([machine.floats(x >> shift, dtype) for x in registers for shift in (0, 16)], 1)
    if bits < 8:  # the registers go by a pair's place in its byte, and then by byte
        pairs = pairs.view(-1, 4 // bits, 4, 2).transpose(1, 2).flatten(1)
    codes = (octets[:, :, None] >> np.arange(0, 8, bits) & 2**bits - 1).reshape(len(octets), -1)
    return torch.from_numpy(codes), pairs - decoder.bias


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("gpu", ["a100", "h100"])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("value", ALL_BITS)
def test_every_code(value, dtype, gpu, biased):
    codes, got = decoded(FORMATS[value], dtype, gpu, biased)
    table = torch.tensor([code_value(value, code) for code in range(2 ** ALL_BITS[value])]).to(dtype).double()
    torch.testing.assert_close(got, table[codes], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("write", "operation"), [(ptx.add, torch.add), (ptx.multiply, torch.mul)])
def test_arithmetic_in_pairs(write, operation, dtype):
    first, second = np.random.default_rng(0).integers(2**32, size=(2, 4096), dtype=np.uint64)
    (result,) = machine.run(write(dtype), 1, first, second)
    for shift in (0, 16):
        got, *operands = (machine.floats(x >> shift, dtype).to(dtype) for x in (result, first, second))
        torch.testing.assert_close(got, operation(*operands), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("value", "form"),
    [(value, form) for value in LOW_BITS for form in ("value", "biased", "upright", "fused")]
    + [(value, "fused") for value in ("int2", "uint2", "int4", "uint4")],
)
def test_eight_codes_at_a_time(value, form, dtype):
    bits, low = bits_of(value), LOW_BITS.get(value, bits_of(value))
    codes = np.random.default_rng(0).integers(2**bits, size=(8192, 8))
    planes = [(codes % 2**low << low * np.arange(8)).sum(1), (codes >> low << (bits - low) * np.arange(8)).sum(1)]
    decoder, step = ptx.decoder(FORMATS[value], dtype, GPUS["a100"], form), 0.375 if form == "fused" else 1
    floats = [np.full(8192, x, np.float32).view(np.uint32) for x in (step, -decoder.bias * step)] * (form == "fused")
    registers = machine.run(decoder.text, 4, *planes[: 1 + (low < bits)], *floats)
    got = torch.stack([machine.floats(x >> shift, dtype) for x in registers for shift in (0, 16)], 1)
    table = torch.tensor([code_value(value, code) * step for code in range(2**bits)], dtype=torch.float64)
    assert torch.equal(got - decoder.bias * (form != "fused"), table[codes])
