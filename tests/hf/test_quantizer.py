import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, MixtralConfig, MixtralForCausalLM

import torch_layered_mm as lmm
from tests.checkpoints.helpers import SAMPLES, TOKENS, gpt2, llama, logits
from tests.quant.reference import assert_close
from torch_layered_mm.hf.quantizer import LayeredConfig


def mixtral():
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    return MixtralForCausalLM(MixtralConfig(**sizes, num_hidden_layers=1, num_local_experts=2, vocab_size=16)).eval()


CASES = {
    "llama": (llama, "uint4-g16", {"overrides": {"*.down_proj": "nvfp4", "lm_head": None}, "search": True}),
    "w8a8": (llama, "int8-channel", {"activation_scheme": "int8-channel"}),
    "int16": (llama, "int4-g16", {"strategy": "auto:precision=int16"}),
    "dense with a strategy": (llama, None, {"strategy": "auto:batch_invariant"}),
    "tied": (lambda: llama(tie_word_embeddings=True), "int4-g16-mn", {}),
    "tied and quantized": (lambda: llama(tie_word_embeddings=True), "int4-g16", {"overrides": {"lm_head": "mxfp8"}}),
    "conv1d": (gpt2, "e4m3-tensor", {"overrides": {"*.attn.c_proj": None}}),
    "dense conv1d": (gpt2, None, {}),
    "experts": (mixtral, "int4-g16", {}),
}


def reloaded(folder):
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, device_map="auto")
    assert not any(info.values())
    return model.cpu(), lmm.load_pretrained(folder)


@pytest.mark.parametrize("case", CASES)
def test_quantizing_on_load_saving_and_reloading(case, tmp_path):
    make, scheme, options = CASES[case]
    model = make()
    model.save_pretrained(tmp_path / "dense")
    loaded = AutoModelForCausalLM.from_pretrained(
        tmp_path / "dense", quantization_config=LayeredConfig(scheme, **options)
    )
    size = lmm.quantize_model(model, scheme, **options).bytes_after
    model.save_pretrained(tmp_path / "one")
    loaded.save_pretrained(tmp_path / "shards", max_shard_size="3KB")
    for other in (loaded, *reloaded(tmp_path / "one"), *reloaded(tmp_path / "shards")):
        assert_close(logits(other), logits(model), 1e-6)
        assert repr(other) == repr(model) and lmm.quantize_model(other, None).bytes_after == size


def test_a_fused_model_reloads(tmp_path):
    model = llama()
    lmm.quantize_model(model, "nvfp4")
    assert len(lmm.fuse_swiglu(model)) == 2
    model.save_pretrained(tmp_path)
    for other in reloaded(tmp_path):
        assert torch.equal(logits(other), logits(model))


def test_a_checkpoint_of_format_version_1_loads():
    folder = SAMPLES / "version1"
    expected = torch.tensor(json.loads((folder / "logits.json").read_text()))
    for model in reloaded(folder):
        assert_close(logits(model)[0, -1], expected, 1e-4)


@pytest.mark.parametrize("place", ["config", "metadata", "tensor"])
def test_a_newer_or_damaged_checkpoint_is_refused(place, tmp_path):
    config, path = (SAMPLES / "version1/config.json").read_text(), SAMPLES / "version1/model.safetensors"
    with safe_open(path, "pt") as file:
        table, tensors = file.metadata()["layered_mm"], load_file(path)
    newer = ('"format_version": 1', '"format_version": 2')
    (tmp_path / "config.json").write_text(config.replace(*newer) if place == "config" else config)
    if place == "tensor":
        del tensors["model.layers.0.self_attn.q_proj.weight_zero"]
    save_file(tensors, tmp_path / path.name, {"layered_mm": table.replace(*newer) if place == "metadata" else table})
    for load in (lmm.load_pretrained, AutoModelForCausalLM.from_pretrained):
        with pytest.raises(
            lmm.InvalidInputError, match="weight_zero is missing" if place == "tensor" else "format_version"
        ):
            load(tmp_path)


def test_without_the_quantizer_transformers_fails_loudly(tmp_path, monkeypatch):
    model = llama()
    lmm.quantize_model(model, "int8-channel")
    model.save_pretrained(tmp_path)
    monkeypatch.delitem(sys.modules["transformers.quantizers.auto"].AUTO_QUANTIZATION_CONFIG_MAPPING, "layered_mm")
    with pytest.raises(RuntimeError, match="mismatch"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_generate_eager_and_compiled(backend):
    torch.compiler.reset()
    model = llama(num_hidden_layers=1)
    lmm.quantize_model(model, "int4-g16")
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    expected = model.generate(TOKENS, **options)
    model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
    assert torch.equal(model.generate(TOKENS, cache_implementation="static", **options), expected)


def test_the_core_package_does_not_import_transformers():
    code = "import sys, torch, torch_layered_mm as lmm; lmm.quantize_model(torch.nn.Linear(8, 8), 'int4-g8'); "
    subprocess.run([sys.executable, "-c", code + "assert 'transformers' not in sys.modules"], check=True)


@pytest.fixture
def lora():
    spec = importlib.util.spec_from_file_location("lora", Path(__file__).parents[2] / "examples/lora.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_adapters_train_through_packed_weights(lora):
    model = llama()
    lmm.quantize_model(model, "int4-g16")
    lora.add_adapters(model)
    losses = lora.train(model, [TOKENS], 20)
    assert losses[-1] < 0.6 * losses[0]


@pytest.mark.full
def test_the_lora_example(lora):
    losses = lora.main([])
    assert max(losses[-2:]) < 0.5 * min(losses[:2])
