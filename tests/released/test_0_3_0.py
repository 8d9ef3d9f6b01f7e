"""What 0.3.0 stored. The samples are that release's own output."""

from pathlib import Path

import torch

import torch_layered_mm as lmm
from tests.released.make_samples import IDS, STACK
from torch_layered_mm.tensor.stored import as_tensors

SAMPLES = Path(__file__).with_name("samples") / "0.3.0"


def test_a_pickled_embedding_looks_up_and_loads_parts():
    model = torch.load(SAMPLES / "embedding.pt", weights_only=False)
    assert isinstance(model[0].weight, lmm.QuantizedTensor)
    torch.testing.assert_close(model(IDS), STACK[0][IDS], rtol=0, atol=1 / 254)
    model[0].load_state_dict(as_tensors(lmm.quantize(STACK[1], "int8-g32")))
    torch.testing.assert_close(model(IDS), STACK[1][IDS], rtol=0, atol=1 / 254)
