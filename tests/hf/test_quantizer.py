import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    MixtralConfig,
    MixtralForCausalLM,
)

import torch_layered_mm as lmm
from tests.checkpoints.helpers import SAMPLES, TOKENS, gpt2, llama, logits
from tests.quant.reference import assert_close
from torch_layered_mm.hf import LayeredConfig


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


@pytest.mark.slow
@pytest.mark.parametrize(
    "imports",
    [
        "import torch_layered_mm as lmm",
        "import torch_layered_mm.hf, torch_layered_mm as lmm",
        "import torch_layered_mm as lmm; from transformers import LlamaModel",
        "from transformers import LlamaModel; import torch_layered_mm as lmm",
    ],
)
def test_a_checkpoint_loads_whatever_is_imported_first(imports):
    code = f"import sys; {imports}; print(lmm.load_pretrained(sys.argv[1]).lm_head.weight.scheme)"
    result = subprocess.run([sys.executable, "-c", code, SAMPLES / "version3"], capture_output=True, text=True)
    assert result.stdout == "uint4-g16\n" and "can't work" not in result.stderr


def test_a_checkpoint_of_format_version_3_loads():
    folder = SAMPLES / "version3"
    expected = torch.tensor(json.loads((folder / "logits.json").read_text()))
    for model in reloaded(folder):
        assert_close(logits(model)[0, -1], expected, 1e-4)
        assert model.model.layers[0].mlp.down_proj.calibration["input_scale"].tolist() == [0.25]
        assert model.kv_cache_scheme["num_bits"] == 8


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
    newer = ('"format_version": 1', '"format_version": 4')
    (tmp_path / "config.json").write_text(config.replace(*newer) if place == "config" else config)
    if place == "tensor":
        del tensors["model.layers.0.self_attn.q_proj.weight_zero"]
    save_file(tensors, tmp_path / path.name, {"layered_mm": table.replace(*newer) if place == "metadata" else table})
    for load in (lmm.load_pretrained, AutoModelForCausalLM.from_pretrained):
        with pytest.raises(
            lmm.InvalidInputError, match="weight_zero is missing" if place == "tensor" else "format_version"
        ):
            load(tmp_path)


@pytest.mark.slow
def test_importing_the_package_is_enough_and_without_it_transformers_says_why_it_fails(tmp_path):
    model = llama()
    lmm.quantize_model(model, "int8-channel")
    model.save_pretrained(tmp_path)
    code = f"""
import pytest, transformers
with pytest.raises(RuntimeError, match="mismatch"):
    transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})
import torch_layered_mm as lmm
assert type(transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r}).lm_head.weight) is lmm.QuantizedTensor
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0 and "`import torch_layered_mm`" in result.stderr, result.stderr


@pytest.mark.parametrize(
    "change",
    [
        lambda model: lmm.quantize_model(model.model, "int4-g16"),
        lambda model: lmm.quantize_model(model.model.layers[1].mlp, "nvfp4"),
        lambda model: lmm.fuse_swiglu(model.model),
        lambda model: lmm.fuse_swiglu(model.model.layers),
    ],
)
def test_a_model_of_which_a_part_was_converted(change, tmp_path):
    change(model := llama())
    model.save_pretrained(tmp_path)
    for other in reloaded(tmp_path):
        assert_close(logits(other), logits(model), 1e-6)


def test_a_parent_that_comes_later_saves_and_so_does_one_whose_part_is_dense_again(tmp_path):
    model, layers = llama(), llama().model.layers
    lmm.quantize_model(layers, "int4-g16")
    model.model.layers = layers
    model.save_pretrained(tmp_path / "packed")
    assert all(torch.equal(logits(other), logits(model)) for other in reloaded(tmp_path / "packed"))
    lmm.dequantize_model(layers)
    model.save_pretrained(tmp_path / "dense")
    assert "quantization_config" not in (tmp_path / "dense/config.json").read_text()
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "dense")), logits(model))


@torch.no_grad()
@pytest.mark.parametrize("tied", [False, True])
def test_another_head(tied, tmp_path):
    model = llama(tie_word_embeddings=tied)
    lmm.quantize_model(model, "int4-g16", overrides={"lm_head": "int8-channel"})
    lmm.fuse_swiglu(model)
    model.save_pretrained(tmp_path)
    want = model.model(TOKENS).last_hidden_state
    classifier = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert classifier.score.weight.requires_grad and classifier(TOKENS).logits.isfinite().all()
    for base in (AutoModel.from_pretrained(tmp_path), classifier.model):
        assert torch.equal(base(TOKENS).last_hidden_state, want)


@pytest.mark.usefixtures("ieee_layers")
def test_the_base_of_a_converted_model_is_saved_alone(tmp_path):
    lmm.quantize_model(model := llama(tie_word_embeddings=True), "int4-g16")
    model.model.save_pretrained(tmp_path)
    assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model), 1e-6)


def test_a_stale_file_is_never_taken_for_the_model(tmp_path):
    (model := llama()).save_pretrained(tmp_path)
    lmm.quantize_model(model, "int4-g16")
    model.save_pretrained(tmp_path, max_shard_size="3KB")
    assert torch.equal(logits(lmm.load_pretrained(tmp_path)), logits(model))
    if (tmp_path / "model.safetensors").exists():
        with pytest.raises(lmm.InvalidInputError, match="older than the shards"):
            AutoModelForCausalLM.from_pretrained(tmp_path)
    lmm.fuse_swiglu(model)
    model.save_pretrained(tmp_path)
    assert all(repr(other) == repr(model) for other in reloaded(tmp_path))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
@pytest.mark.slow
def test_generate_eager_and_compiled(backend):
    torch.compiler.reset()
    model = llama(num_hidden_layers=1)
    lmm.quantize_model(model, "int4-g16")
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    expected = model.generate(TOKENS, **options)
    model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
    assert torch.equal(model.generate(TOKENS, cache_implementation="static", **options), expected)


@pytest.mark.slow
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
