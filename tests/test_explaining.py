import pytest
import torch

import torch_layered_mm as lmm
from benchmarks.standin import standing_in
from tests.gpu.planning import meta


@pytest.fixture
def weight():
    return lmm.quantize(torch.randn(256, 1024).bfloat16(), "int4-g128")


def test_the_strategy_gives_the_same_kernels_when_passed_back(weight):
    x = torch.ones(4, 1024).bfloat16()
    strategy = lmm.explain(x, weight.T, alpha=0.5, gpu="h100").strategy
    with standing_in("h100") as launches:
        assert lmm.explain(x, weight.T, alpha=0.5).strategy == strategy
        lmm.mm(x, weight.T, alpha=0.5)
        lmm.mm(x, weight.T, alpha=0.5, strategy=strategy)
    kernels = [(metadata.hash, arguments[:3]) for metadata, arguments in launches]
    assert len(kernels) == 4 and kernels[:2] == kernels[2:]


def test_it_shows_the_layers_the_grid_the_losers_and_the_machine_code(weight):
    text = str(lmm.explain(torch.ones(4, 1024).bfloat16(), weight.T, gpu="h100", compile=True))
    titles = [line.split("  ")[0] for line in text.splitlines()]
    assert {"batch", "global", "stage, lhs", "stage, rhs", "tile", "view line sizes", "not tma", "not naive"} <= set(
        titles
    )
    assert "grid 16 x 1 x 1" in text and "registers, 0 bytes of spills" in text
    assert "slower" not in titles


@pytest.mark.parametrize(
    ("changes", "note"),
    [
        ({"lhs": meta(4096, 1024)}, "transient dense copy of rhs"),
        ({"rhs": meta(512, 1024, dtype=torch.uint8)}, "codes of rhs are not contiguous along K"),
        ({"rhs_scale": meta(1024, 8).T}, "scales of rhs are not contiguous along N"),
        ({"lhs": meta(8, 1025)[:, :1024]}, "no 16-byte loads"),
    ],
)
def test_notes(changes, note, monkeypatch):
    monkeypatch.setattr("torch_layered_mm.gpu.target.device._installed_triton", lambda: (3, 8))  # which unpacks sooner
    usual = {"lhs": meta(8, 1024), "rhs": meta(1024, 512, dtype=torch.uint8).T, "rhs_scale": meta(8, 1024)}
    assert note in str(lmm.explain(**usual | changes, rhs_scheme="int4-g128", gpu="h100"))


def test_an_unknown_gpu():
    with pytest.raises(lmm.InvalidInputError, match="gpu is 'v100'; expected one of a100"):
        lmm.explain(meta(8, 8), meta(8, 8), gpu="v100")
