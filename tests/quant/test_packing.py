import numpy
import pytest
import torch

from torch_layered_mm.quant.packing import pack, unpack


@pytest.mark.parametrize(
    ("bits", "store", "codes", "words"),
    [
        (4, torch.uint8, [1, 2, 15, 0], [0x21, 0x0F]),
        (2, torch.uint8, [0, 1, 2, 3], [0b11100100]),
        (4, torch.int32, [1, 2, 3, 4, 5, 6, 7, 8], [0x87654321 - 2**32]),
        (8, torch.int32, [1, 2, 3, 4], [0x04030201]),
    ],
)
def test_values_fill_a_word_from_its_low_bits(bits, store, codes, words):
    codes, words = torch.tensor(codes, dtype=torch.uint8), torch.tensor(words, dtype=store)
    assert torch.equal(pack(codes, bits, store=store), words)
    assert torch.equal(unpack(words, bits), codes)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("store", [torch.uint8, torch.int32])
@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("shape", [(16, 32, 16), (16, 0, 16)])
def test_signed_codes_round_trip_along_any_axis(bits, store, dim, shape):
    codes = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, dtype=torch.int8)
    words = pack(codes, bits, dim, store)
    assert words.nbytes * 8 == codes.numel() * bits
    assert torch.equal(unpack(words, bits, dim, signed=True), codes)


@pytest.mark.parametrize("bits", [2, 4])
def test_every_byte_against_numpy(bits):
    torch_testing = pytest.importorskip("torch_testing", reason="the GPU report runs on machines without it")
    words = torch.arange(256).to(torch.uint8)
    fields = numpy.unpackbits(words.numpy(), bitorder="little").reshape(-1, bits)
    torch_testing.assert_equal(unpack(words, bits), torch.tensor(numpy.packbits(fields, -1, bitorder="little")[:, 0]))
    torch_testing.assert_within(unpack(words, bits, signed=True), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
