"""What 0.1.0 stored. The samples are that release's own output."""

from pathlib import Path

import pytest
import torch

import torch_layered_mm as lmm
from tests.checkpoints.helpers import llama, logits
from tests.quant.reference import assert_close, values_of
from tests.released.make_samples import X

SAMPLES = Path(__file__).with_name("samples") / "0.1.0"


@torch.no_grad()
@pytest.mark.usefixtures("ieee_layers")
def test_a_whole_pickled_model():
    pytest.importorskip("transformers", "5.27", "the pickle names that release's own classes")
    stored = torch.load(SAMPLES / "llama.pt", weights_only=False)
    assert stored.lm_head.weight is stored.model.embed_tokens.weight
    # transformers' own modules may have changed since, so its current ones run the stored layers.
    model, dense = (llama(num_hidden_layers=1) for _ in range(2))
    for name, module in stored.named_modules():
        if name.endswith(("lm_head", "embed_tokens", ".mlp")) or ".self_attn." in name:
            model.set_submodule(name, module)
    for name, weight in stored.named_parameters(remove_duplicate=False):
        values = values_of(weight) if isinstance(weight, lmm.QuantizedTensor) else weight
        for half, target in enumerate(("gate", "up")) if "swiglu" in name else ():
            dense.get_parameter(name.replace("swiglu", target)).copy_(values[half::2])
        if "swiglu" not in name:
            dense.get_parameter(name).copy_(values)
    assert_close(logits(model), logits(dense))


def scale_grads(x):
    sums = (x[:, :3] @ x).view(3, 2, 16)
    return torch.cat([(sums * (x.abs().floor() - 1).view(3, 2, 16)).sum(-1), -sums.sum(-1) * x[:, :2]])


@pytest.mark.parametrize(
    ("name", "operators", "function"),
    [
        ("Quantizing", {"quantize", "_wrap", "mm"}, lambda x: x @ values_of(lmm.quantize(X, "uint8-g16")).T),
        ("ScaleGrads", {"_scale_grads"}, scale_grads),
        ("ByDtypeName", {"_mm_by_dtype_name"}, lambda x: (x @ x.T).relu()),
    ],
)
def test_exported_programs(name, operators, function):
    program = torch.export.load(SAMPLES / f"{name}.pt2")
    targets = {str(node.target) for node in program.graph.nodes}
    assert {f"layered.{operator}.default" for operator in operators} <= targets
    assert_close(program.module()(X), function(X.double()))
