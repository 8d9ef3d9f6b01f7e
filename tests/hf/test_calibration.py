"""Calibrated scales come out of a save and of an export as they went into the load."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import torch_layered_mm as lmm
from tests.checkpoints.helpers import LAYER, Checkpoint, llama

STATIC = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False, "strategy": "tensor"}


def mixtral():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, num_hidden_layers=1, vocab_size=16))


def read(folder):
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


def write_calibrated(model, folder):
    lmm.quantize_model(model, "e4m3-tensor")
    lmm.export_pretrained(model, folder)
    tensors, config = read(folder)
    names = [key.replace("weight_scale", "input_scale") for key in tensors if key.endswith("weight_scale")]
    names += [f"model.layers.0.self_attn.{x}_scale" for x in "kv"]
    scales = {name: torch.tensor([0.01 * at]) for at, name in enumerate(names, 1)}
    scales |= {name: scales[name.replace("up_", "gate_")].clone() for name in scales if "up_proj" in name}
    config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = STATIC
    config["quantization_config"]["kv_cache_scheme"] = STATIC
    save_file(tensors | scales, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return scales


@pytest.mark.filterwarnings("ignore:the export is valid")
@pytest.mark.parametrize("through_our_format", [False, True])
@pytest.mark.parametrize("build", [llama, mixtral])
def test_input_and_cache_scales_survive(build, through_our_format, tmp_path):
    scales = write_calibrated(build(), tmp_path / "first")
    model = lmm.load_pretrained(tmp_path / "first")
    if through_our_format:
        lmm.fuse_swiglu(model)
        model.save_pretrained(tmp_path / "ours")
        model = lmm.load_pretrained(tmp_path / "ours")
    lmm.export_pretrained(model, tmp_path / "last")
    tensors, config = read(tmp_path / "last")
    assert tensors.keys() == read(tmp_path / "first")[0].keys()
    torch.testing.assert_close({name: tensors[name] for name in scales}, scales, rtol=0, atol=0)
    assert config["quantization_config"]["kv_cache_scheme"] == STATIC
    assert all(x["input_activations"] == STATIC for x in config["quantization_config"]["config_groups"].values())


def test_modelopt_s_input_scale_becomes_a_divisor(tmp_path):
    checkpoint, layer = Checkpoint("modelopt-nvfp4"), LAYER.replace("self_attn.v_proj", "mlp.down_proj")
    model = lmm.load_pretrained(checkpoint.write(tmp_path))
    (scale,) = model.get_submodule(LAYER).calibration.values()
    # Alone in nvfp4, v_proj can't be exported. down_proj is fused with nothing.
    model.set_submodule(layer, model.get_submodule(LAYER))
    model.set_submodule(LAYER, torch.nn.Linear(4, 4))
    lmm.export_pretrained(model, tmp_path / "out")
    tensors, config = read(tmp_path / "out")
    assert scale == checkpoint.tensors[f"{LAYER}.input_scale"]
    assert tensors[f"{layer}.input_global_scale"].item() == pytest.approx(1 / scale.item())
    assert config["quantization_config"]["config_groups"]["group_0"]["input_activations"]["strategy"] == "tensor_group"
