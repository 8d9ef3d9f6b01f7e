"""Layers that serving engines fuse share NVFP4's global scale."""

import pytest
import transformers

import torch_layered_mm as lmm
from tests.checkpoints.helpers import llama
from tests.quant.reference import values_of
from torch_layered_mm.cli import main
from torch_layered_mm.hf import LayeredConfig


def in_memory(folder):
    model = lmm.load_pretrained(folder)
    lmm.quantize_model(model, "nvfp4")
    return model


def on_loading(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=LayeredConfig("nvfp4"))


def by_the_command(folder):
    assert main(["quantize", str(folder), str(folder / "out"), "--scheme", "nvfp4"]) == 0
    return lmm.load_pretrained(folder / "out")


@pytest.mark.parametrize("quantized", [in_memory, on_loading, by_the_command])
def test_fused_layers_share_a_global_scale(quantized, tmp_path):
    dense = llama()
    dense.model.layers[1].self_attn.k_proj.weight.data *= 5
    dense.save_pretrained(tmp_path, max_shard_size="8KB")
    model = quantized(tmp_path)
    for prefix, names in (("self_attn", ("q_proj", "k_proj", "v_proj")), ("mlp", ("gate_proj", "up_proj"))):
        keys = [f"model.layers.1.{prefix}.{name}.weight" for name in names]
        largest = max(dense.get_parameter(key).abs().max().item() for key in keys)
        for key in keys:
            got, want = model.get_parameter(key), dense.get_parameter(key)
            assert got.global_scale.item() == pytest.approx(largest / (6 * 448))
            assert (values_of(got) - want).norm() < 0.11 * want.norm()
