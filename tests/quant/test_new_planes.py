"""A format whose codes lie in two planes takes one row."""

import pickle

import pytest
import torch

import torch_layered_mm as lmm
from torch_layered_mm.checkpoints import load_file, save_file
from torch_layered_mm.quant.formats import FORMATS, LookUp, Signed, Unsigned

ROWS = [Signed("odd5", 5), Unsigned("odd6", 6), LookUp("odd3", 3, table=(0.0, 1, 3, 7, -1, -2, -4, -8))]


@pytest.fixture(params=ROWS, ids=lambda format: format.name)
def format(request, monkeypatch):
    monkeypatch.setitem(FORMATS, request.param.name, request.param)
    return request.param


@pytest.fixture(params=[torch.uint8, torch.int32], ids=str)
def packed(format, request):
    x = torch.randn(6, 128, generator=torch.Generator().manual_seed(0))
    return x, lmm.quantize(x, f"{format.name}-g32", store=request.param)


def values_by_hand(q, format):
    low = 2 if format.bits == 3 else 4

    def fields(words, bits):
        rows = (int.from_bytes(row.numpy().tobytes(), "little") for row in words.contiguous())
        return torch.tensor([[row >> at * bits & 2**bits - 1 for at in range(q.shape[1])] for row in rows])

    codes = fields(q.codes, low) + (fields(q.high_codes, format.bits - low) << low)
    if format.table:
        codes = torch.tensor(format.table)[codes]
    else:
        codes = codes - (q.zero.repeat_interleave(32, 1) if format.has_zero else codes // 16 * 32)
    return codes * q.scale.repeat_interleave(32, 1)


def test_it_is_stored_at_its_own_width_and_rounds_to_the_nearest(format, packed):
    x, q = packed
    assert q.shape == x.shape and (q.codes.nbytes + q.high_codes.nbytes) * 8 == x.numel() * format.bits
    assert torch.equal(q.dequantize(), values_by_hand(q, format))
    assert ((q.dequantize() - x).abs() <= (2 if format.table else 0.501) * q.scale.repeat_interleave(32, 1)).all()


def test_views_cuts_and_joins(packed):
    _, q = packed
    dense, index = q.dequantize(), torch.arange(128).flip(0)[:64]
    for change in (
        lambda x: x[2:5, 32:96],
        lambda x: x.T[64:],
        lambda x: x[3],
        lambda x: torch.cat([x[4:], x[:2]]),
        lambda x: torch.cat([x[:, 96:], x[:, :64]], 1),
        lambda x: torch.stack([x, x])[1],
        lambda x: x.index_select(1, index),
        lambda x: x.clone().copy_(x),
    ):
        assert isinstance(got := change(q), lmm.QuantizedTensor) and torch.equal(got.dequantize(), change(dense))


def test_it_is_pickled_and_saved(packed, tmp_path):
    _, q = packed
    save_file({"q": q}, tmp_path / "q.safetensors")
    for other in (pickle.loads(pickle.dumps(q)), load_file(tmp_path / "q.safetensors")["q"]):
        assert other.nbytes == q.nbytes and torch.equal(other.dequantize(), q.dequantize())


def test_what_would_lose_a_plane_is_refused(format):
    q = lmm.quantize(torch.randn(4, 32), f"{format.name}-channel")
    with pytest.raises(lmm.InvalidInputError, match="splits a word"):
        q[:, :2]
    with pytest.raises(lmm.InvalidInputError, match="expected a multiple of"):
        lmm.quantize(torch.randn(4, 2), f"{format.name}-channel")
    with pytest.raises(lmm.InvalidInputError, match="rhs_high_codes is missing"):  # the schema has no place for it
        torch.ones(2, 32) @ q.T
