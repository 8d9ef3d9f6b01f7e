"""A table of 16 values takes one row, even one with no zero and no symmetry."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import torch_layered_mm as lmm
from tests.quant.reference import assert_close
from torch_layered_mm.quant.formats import FORMATS, LookUp

VALUES = torch.tensor([5.0, -40, -29, -20, -13, -7, -3, 2, 9, 14, 20, 27, 35, 44, 54, 65])


@pytest.fixture(autouse=True)
def odd_table(monkeypatch):
    monkeypatch.setitem(FORMATS, "odd4", LookUp("odd4", 4, table=tuple(VALUES.tolist())))


@pytest.mark.parametrize("search", [False, True])
def test_quantizing_finds_the_nearest_value(search):
    x = torch.randn(8, 32, generator=torch.Generator().manual_seed(0))
    packed = lmm.quantize(x, "odd4-channel", search=search)
    nearest = ((x / packed.scale)[..., None] - VALUES).abs().argmin(-1)
    assert_close(packed.dequantize(), VALUES[nearest] * packed.scale)
    assert (packed.dequantize() - x).norm() < 0.15 * x.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("backend", [None, "auto", "reference"])
def test_every_backend_multiplies_it(device, backend, dtype):
    torch.manual_seed(0)
    codes, x = torch.randint(16, (2, 24, 42)), torch.randint(16, (3, 84))
    for lhs_scheme in (None, "odd4-channel"):  # with two, nothing clears what lies past K by itself
        lhs = x.to(dtype) if lhs_scheme is None else (x[:, 0::2] | x[:, 1::2] << 4).byte()
        tensors = [lhs, (codes[0] | codes[1] << 4).byte().T, None, lhs_scheme and torch.ones(3, 1), torch.ones(1, 24)]
        with lmm.backend(backend) if backend else contextlib.nullcontext():
            placed = (part if part is None or backend else part.to(device) for part in tensors)
            got = lmm.mm(*placed, lhs_scheme=lhs_scheme, rhs_scheme="odd4-channel", out_dtype=torch.float32)
        want = (x.float() if lhs_scheme is None else VALUES[x]) @ VALUES[codes.permute(1, 2, 0).flatten(1)].T
        assert torch.equal(got.cpu(), want)


@pytest.mark.parametrize("constant", [-0.5, 0.0, 3.0])
def test_a_constant_block_comes_back(constant):
    x = torch.full((2, 16), constant)
    assert torch.equal(lmm.quantize(x, "odd4-g8").dequantize(), x)


def test_padding_adds_zeros_or_is_refused():
    packed = lmm.quantize(torch.randn(2, 12), "odd4-g8")
    assert torch.equal(F.pad(packed, (0, 0, 0, 1)).dequantize(), F.pad(packed.dequantize(), (0, 0, 0, 1)))
    with pytest.raises(lmm.InvalidInputError, match="would not add zeros"):
        F.pad(packed, (0, 4))
