"""Each architecture is quantized, saved, and reloaded by both loaders."""

import pytest
import torch
import transformers

import torch_layered_mm as lmm
from tests.hf import architectures
from tests.quant.reference import assert_close

QUICK = ["t5", "mamba", "mamba2", "nomic_bert", "siglip", "gemma3", "whisper"]


def kinds_of(model):
    return {name: (type(x), x.dtype, x.shape) for name, x in model.named_parameters(remove_duplicate=False)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in QUICK else pytest.mark.full) for kind in architectures.ALL]
)
@pytest.mark.usefixtures("ieee_layers")
def test_a_round_trip(kind, dtype, tmp_path):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {kind}")
    made, inputs = architectures.build(kind)
    made.save_pretrained(tmp_path / "dense")
    dense, model = (
        type(made).from_pretrained(tmp_path / "dense", dtype=dtype),
        lmm.load_pretrained(tmp_path / "dense", dtype=dtype),
    )
    report = lmm.quantize_model(model, "uint8-g16")
    assert report.layers
    architectures.with_values_of(dense, model)
    got = architectures.output(model, inputs, dtype)
    assert_close(got, architectures.output(dense, inputs, dtype), 1e-4 if dtype == torch.float32 else 2e-2)

    model.save_pretrained(tmp_path / "packed")
    reloaded, info = type(made).from_pretrained(tmp_path / "packed", output_loading_info=True)
    assert not any(info.values())
    for other in (reloaded, lmm.load_pretrained(tmp_path / "packed")):
        assert kinds_of(other) == kinds_of(model)
        assert_close(architectures.output(other, inputs, dtype), got)  # BLAS rounds by where a dense weight lies
