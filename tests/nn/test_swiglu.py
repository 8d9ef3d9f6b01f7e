import pytest
import torch

import torch_layered_mm as lmm
from tests.checkpoints.helpers import llama, logits
from tests.quant.reference import assert_close


@pytest.mark.parametrize("scheme", [None, "uint4-g16", "nvfp4", "e4m3-tensor", "int4-b16x16-mn"])
def test_fusing_keeps_the_logits(scheme):
    model = llama(mlp_bias=True)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.data.normal_()
    lmm.quantize_model(model, scheme, strategy="auto:precision=ieee")
    expected = logits(model)
    assert lmm.fuse_swiglu(model) == ["model.layers.0.mlp", "model.layers.1.mlp"]
    assert_close(logits(model), expected)
    layer = model.model.layers[0].mlp.swiglu_proj
    assert layer.activation == "swiglu" and isinstance(layer.weight, lmm.QuantizedTensor) == (scheme is not None)


def clamp(mlp):
    class Clamped(type(mlp)):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=1)) * self.up_proj(x))

    mlp.__class__ = Clamped


@pytest.mark.parametrize(
    "change",
    [
        clamp,
        lambda mlp: setattr(mlp, "act_fn", torch.nn.GELU()),
        lambda mlp: setattr(mlp.up_proj, "weight", mlp.gate_proj.weight),
        lambda mlp: mlp.up_proj.register_forward_hook(lambda module, args, y: 2 * y),
        lambda mlp: lmm.quantize_model(mlp, "int4-g16", overrides={"up_proj": "int8-channel"}),
        lambda mlp: lmm.quantize_model(mlp, "int4-g16", overrides={"up_proj": None}),
    ],
)
def test_any_other_mlp_is_left_alone(change):
    model = llama()
    change(model.model.layers[0].mlp)
    expected = logits(model)
    assert lmm.fuse_swiglu(model) == ["model.layers.1.mlp"]
    assert_close(logits(model), expected)
