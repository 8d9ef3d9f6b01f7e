import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import torch_layered_mm as lmm
from tests.checkpoints.helpers import LAYER, TOKENS, Checkpoint, gpt2, llama, logits, read_sample
from tests.quant.memory import peak_bytes
from tests.quant.reference import assert_close
from torch_layered_mm.checkpoints import files


def refusal(folder):
    with pytest.raises(lmm.InvalidInputError) as caught:
        lmm.load_pretrained(folder)
    assert str(folder) in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("make", [llama, gpt2, lambda: llama(tie_word_embeddings=True)])
def test_a_dense_checkpoint(make, tmp_path):
    dense = make()
    dense.generation_config.max_new_tokens = 3
    dense.save_pretrained(tmp_path)
    model = lmm.load_pretrained(str(tmp_path))
    assert type(model.lm_head) is lmm.Linear and not model.training
    assert_close(logits(model), logits(dense))
    assert torch.equal(model.generate(TOKENS), dense.generate(TOKENS))
    assert logits(lmm.load_pretrained(tmp_path, dtype=torch.bfloat16, device_map="cpu")).dtype == torch.bfloat16


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
@pytest.mark.parametrize("scheme", [None, "int4-g20"])
def test_a_subfolder_and_a_variant(tmp_path, scheme, shard_size):
    models = {"base": llama(), "other": llama()}
    models["other"].lm_head.weight.data *= 2
    for variant, model in models.items():
        lmm.quantize_model(model, scheme)
        model.save_pretrained(tmp_path / "inner", variant=variant, max_shard_size=shard_size)
    for variant, model in models.items():
        assert torch.equal(logits(lmm.load_pretrained(tmp_path, subfolder="inner", variant=variant)), logits(model))
    with pytest.raises(lmm.InvalidInputError, match=r"model\.third\.safetensors"):
        lmm.load_pretrained(tmp_path, subfolder="inner", variant="third")


def test_a_quantized_conv1d_under_the_base_models_names(tmp_path):
    parts, expected, quantization = read_sample("awq")
    dense = type(gpt2())(type(gpt2().config)(n_embd=32, n_inner=96, n_head=2, n_layer=1, vocab_size=16)).eval()
    dense.transformer.h[0].mlp.c_proj.weight.data = expected.T.float().contiguous()
    tensors = {
        name: tensor for name, tensor in dense.transformer.state_dict().items() if name != "h.0.mlp.c_proj.weight"
    }
    save_file(
        {**tensors, **{f"h.0.mlp.c_proj.{key}": part for key, part in parts.items()}}, tmp_path / "model.safetensors"
    )
    (tmp_path / "config.json").write_text(json.dumps({**dense.config.to_dict(), "quantization_config": quantization}))
    model = lmm.load_pretrained(tmp_path, dtype=torch.float32)
    assert isinstance(model.transformer.h[0].mlp.c_proj.weight, lmm.QuantizedTensor)
    assert_close(logits(model), logits(dense), 1e-3)


def test_json_with_a_byte_order_mark_and_windows_line_ends(tmp_path):
    clean = logits(lmm.load_pretrained(Checkpoint("gptq-4").write(tmp_path, shards=2)))
    (tmp_path / "generation_config.json").write_text('{\n"max_new_tokens": 2}')
    for path in tmp_path.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    model = lmm.load_pretrained(tmp_path)
    assert torch.equal(logits(model), clean) and model.generation_config.max_new_tokens == 2


def test_what_autogptq_wrote_before_transformers_knew_it(tmp_path):
    checkpoint = Checkpoint("gptq-4")
    del checkpoint.config["quantization_config"], checkpoint.quantization["quant_method"]
    checkpoint.tensors[f"{LAYER}.bias"] = torch.zeros(32)
    (checkpoint.write(tmp_path) / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    assert "no config says how" in refusal(tmp_path)
    (tmp_path / "quantize_config.json").write_text(json.dumps(checkpoint.quantization))
    assert_close(logits(lmm.load_pretrained(tmp_path)), logits(checkpoint.dense), 1e-4)


def test_modelopts_own_config_file(tmp_path):
    checkpoint = Checkpoint("modelopt-nvfp4")
    del checkpoint.config["quantization_config"]
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4", "group_size": 16}}')
    assert_close(logits(lmm.load_pretrained(checkpoint.write(tmp_path))), logits(checkpoint.dense), 1e-4)


def test_compressed_tensors_groups_and_g_idx(tmp_path):
    checkpoint = Checkpoint("ct-pack-4")
    groups = checkpoint.quantization["config_groups"]
    groups["group_1"] = {**groups["group_0"], "targets": ["re:.*v_proj$"]}
    groups["group_0"] = read_sample("ct-int8")[2]["config_groups"]["group_0"]
    g_idx = torch.randperm(96) // 32
    checkpoint.tensors[f"{LAYER}.weight_g_idx"] = g_idx
    weight = lmm.load_pretrained(checkpoint.write(tmp_path)).get_submodule(LAYER).weight
    scale = checkpoint.tensors[f"{LAYER}.weight_scale"].float()
    codes = (checkpoint.weight / scale.repeat_interleave(32, 1)).round()
    assert torch.equal(weight.dequantize(), codes * scale[:, g_idx])


@pytest.mark.parametrize(
    ("sample", "change", "message"),
    [
        ("gptq-4", {"bits": 8}, f"layer {LAYER}: scales is torch.float16 of shape (3, 32)"),
        ("gptq-4", {"group_size": 64}, "scales is"),
        ("gptq-4", {"checkpoint_format": "gptq_p"}, "checkpoint_format is 'gptq_p'"),
        ("gptq-4", {"quant_method": "awq"}, "g_idx is of an unknown variant"),
        ("gptq-4", {"quant_method": "hqq"}, "quant_method is 'hqq'"),
        ("awq", {"version": "GEMV"}, "version is 'GEMV'"),
        ("awq", {"modules_to_not_convert": [LAYER]}, "lists it as left dense"),
        ("ct-pack-4", {"format": "marlin-24"}, "format is 'marlin-24'"),
        ("ct-pack-4", {"transform_config": {"config_groups": {}}}, "rotations"),
        ("fp8-block", {"weight_block_size": [64, 64]}, "weight_scale is"),
        ("modelopt-nvfp4", {"quant_algo": "W4A8_AWQ"}, "quant_algo is 'W4A8_AWQ'"),
        ("bnb-nf4", {"bnb_4bit_quant_type": "fp4"}, "bitsandbytes__fp4 is missing"),
        ("bnb-nf4", {"bnb_4bit_quant_type": "af4"}, "bnb_4bit_quant_type is 'af4'"),
        ("bnb-nf4", {"bnb_4bit_use_double_quant": True}, "weight.nested_absmax is missing"),
    ],
)
def test_a_config_that_is_unknown_or_disagrees(sample, change, message, tmp_path):
    checkpoint = Checkpoint(sample)
    checkpoint.quantization.update(change)
    assert message in refusal(checkpoint.write(tmp_path))


@pytest.mark.parametrize(
    "sample", ["gptq-3-desc-act", "awq", "ct-pack-4-zero", "ct-nvfp4", "fp8-block", "bnb-nf4-double"]
)
def test_each_tensor_of_a_layer_missing_or_cut(sample, tmp_path):
    checkpoint = Checkpoint(sample)
    whole = checkpoint.tensors
    for name in [name for name in whole if name.startswith(LAYER)]:
        checkpoint.tensors = {key: tensor for key, tensor in whole.items() if key != name}
        assert f"tensor {name} is missing" in refusal(checkpoint.write(tmp_path))
        checkpoint.tensors[name] = whole[name][:-1]
        assert f"model.safetensors: layer {LAYER}: " in refusal(checkpoint.write(tmp_path))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.norm.weight", None, "tensor model.norm.weight is missing"),
        ("model.norm.weight", torch.ones(5), "tensor model.norm.weight has shape (5,)"),
        (f"{LAYER}.g_idx", torch.zeros(96).int(), "g_idx does not put 32 positions in each group"),
        (f"{LAYER}.bias", torch.ones(32), "expects no bias"),
        (f"{LAYER}.pre_quant_scale", torch.ones(96), "pre_quant_scale is of an unknown variant"),
        ("model.layers.7.mlp.up_proj.qweight", torch.ones(1).int(), "no linear layer of LlamaForCausalLM"),
        ("model.layers.0.mlp.smooth", torch.ones(1), "tensor model.layers.0.mlp.smooth has no place"),
        ("rotation", torch.ones(1), "tensor rotation has no place"),
        ("model.layers.0.mlp.experts.3.up_proj.qweight", torch.ones(1).int(), "no linear layer"),
        ("model.layers.0.mlp.experts.down_proj_blocks", torch.ones(1).byte(), "no linear layer"),
    ],
)
def test_a_wrong_tensor(name, tensor, message, tmp_path):
    checkpoint = Checkpoint("gptq-4")
    checkpoint.tensors = {
        key: value for key, value in {**checkpoint.tensors, name: tensor}.items() if value is not None
    }
    assert message in refusal(checkpoint.write(tmp_path))


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model-1.safetensors", None, "model-1.safetensors, but that shard is missing"),
        ("model-1.safetensors", lambda data: data[:-9], "model-1.safetensors is truncated or damaged"),
        ("model-1.safetensors", lambda data: data[:20], "model-1.safetensors is truncated or damaged"),
        ("model.safetensors.index.json", None, "expected weights in safetensors"),
        ("model.safetensors.index.json", lambda data: data.replace(b"norm.w", b"gone.w"), "gone.weight is missing"),
        ("model.safetensors.index.json", lambda data: data.replace(b"model-1", b"../x"), "inside the checkpoint"),
        ("config.json", None, "has no config.json"),
        ("config.json", lambda data: data[:50], "config.json can't be read"),
        ("config.json", lambda data: b"[" * 10**5, "config.json can't be read"),
        ("config.json", lambda data: b"[]", "expected a JSON object"),
        ("config.json", lambda data: data.replace(b'"llama"', b'"alpaca"'), "model_type is 'alpaca'"),
        ("config.json", lambda data: data.replace(b'"head_dim": 32', b'"head_dim": 64'), "the config expects (64, 96)"),
    ],
)
def test_a_damaged_file(file, damage, message, tmp_path):
    path = Checkpoint("gptq-4").write(tmp_path, shards=2) / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert message in refusal(tmp_path)


def test_an_oversized_config_and_a_missing_folder(tmp_path):
    assert "is not a folder" in refusal(tmp_path / "nothing")
    with (tmp_path / "config.json").open("wb") as file:
        file.truncate(files.MAX_JSON_BYTES + 1)
    assert "the limit is" in refusal(tmp_path)


def test_a_foreign_checkpoint_can_be_saved_over_itself(tmp_path):
    model = lmm.load_pretrained(Checkpoint("gptq-3-desc-act").write(tmp_path))
    expected = logits(model)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(model), expected) and torch.equal(logits(lmm.load_pretrained(tmp_path)), expected)
    assert f"{LAYER}.weight_order" in load_file(tmp_path / "model.safetensors")


def test_the_dense_model_is_never_held(tmp_path):
    model = llama(hidden_size=256, intermediate_size=512, num_hidden_layers=4)
    report = lmm.quantize_model(model, "int4-g128")
    model.save_pretrained(tmp_path)
    assert peak_bytes(lambda: lmm.load_pretrained(tmp_path)) < 0.5 * report.bytes_before


@pytest.mark.full
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_real_model_from_the_hub(name):
    from transformers import AutoModelForCausalLM

    expected = logits(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
    assert_close(logits(lmm.load_pretrained(name, dtype=torch.float32)), expected, 1e-4)


def test_an_unknown_activation_is_named(tmp_path):
    config = Checkpoint("gptq-4").write(tmp_path) / "config.json"
    config.write_text(config.read_text().replace('"silu"', '"SILU"'))
    assert "hidden_act is 'SILU'" in refusal(tmp_path)


def test_a_quantization_config_over_dense_tensors(tmp_path):
    checkpoint = Checkpoint("awq")
    checkpoint.tensors = checkpoint.dense.state_dict()
    cache_only = {"quant_method": "compressed-tensors", "config_groups": None, "kv_cache_scheme": {"num_bits": 8}}
    checkpoint.tensors["model.layers.0.self_attn.k_scale"] = torch.ones(1)
    for config in (checkpoint.quantization, cache_only):
        checkpoint.config["quantization_config"] = config
        with pytest.warns(UserWarning, match="every weight is dense"):
            assert_close(logits(lmm.load_pretrained(checkpoint.write(tmp_path))), logits(checkpoint.dense))


def test_other_names_and_settings_for_the_same_tensors(tmp_path):
    fp8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    rounded = {"quant_method": "auto-round", "bits": 8, "group_size": 32, "extra_config": {LAYER: {"bits": 4}}}
    for sample, change, renamed in (
        ("ct-fp8-tensor", fp8, {"weight_scale": "weight_scale_inv"}),
        ("ct-fp8-tensor", {"quant_method": "modelopt", "quant_algo": "FP8"}, {}),
        ("gptq-4", {"bits": 8, "dynamic": {"-:.*mlp.*": {}, r"+:.*\.v_proj": {"bits": 4}}}, {}),
        ("gptq-4", rounded, {}),
        ("gptq-4-v2", rounded | {"packing_format": "auto_round", "extra_config": {".*attn.*": {"bits": 4}}}, {}),
        ("awq", rounded | {"packing_format": "auto_round:auto_awq"}, {}),
        ("awq", {"zero_point": False}, {}),
    ):
        checkpoint = Checkpoint(sample)
        checkpoint.quantization.update(change)
        for old, new in renamed.items():
            checkpoint.tensors[f"{LAYER}.{new}"] = checkpoint.tensors.pop(f"{LAYER}.{old}")
            checkpoint.tensors[f"{LAYER}.activation_scale"] = torch.ones(())
        weight = lmm.load_pretrained(checkpoint.write(tmp_path)).get_submodule(LAYER).weight
        assert_close(weight.dequantize(), checkpoint.weight, 2**-8)


def test_a_quantized_embedding(tmp_path):
    checkpoint, name = Checkpoint("ct-pack-4"), "model.embed_tokens"
    dense = llama(hidden_size=96, vocab_size=32)
    parts = {key.replace(LAYER, name): x for key, x in checkpoint.tensors.items() if key.startswith(LAYER)}
    checkpoint.tensors = {key: x for key, x in dense.state_dict().items() if name not in key} | parts
    checkpoint.config = dense.config.to_dict() | {"quantization_config": checkpoint.quantization}
    checkpoint.quantization["config_groups"]["group_0"]["targets"] = ["Embedding"]
    weight = lmm.load_pretrained(checkpoint.write(tmp_path), dtype=torch.float32).get_submodule(name).weight
    assert isinstance(weight, lmm.QuantizedTensor)
    assert_close(weight.dequantize(), checkpoint.weight, 2**-8)


def test_a_dense_checkpoints_spare_head_is_named_and_any_other_leftover_refused(tmp_path):
    llama().save_pretrained(tmp_path)
    tensors = load_file(path := tmp_path / "model.safetensors")
    save_file(tensors | {"value_head.weight": torch.ones(2)}, path)
    with pytest.warns(UserWarning, match="no use for value_head.weight"):
        lmm.load_pretrained(tmp_path)
    save_file(tensors | {"model.norm.bias": torch.ones(32)}, path)
    assert "model.norm.bias has no place" in refusal(tmp_path)


def test_awqs_scaled_activation_is_applied_and_saved(tmp_path):
    checkpoint, scales = Checkpoint("awq"), torch.rand(48) + 0.5
    checkpoint.tensors |= {
        "model.layers.0.mlp.act_fn.scales": scales,
        "model.layers.0.self_attn.k_scale": torch.ones(()),
    }
    model = lmm.load_pretrained(checkpoint.write(tmp_path))
    checkpoint.dense.model.layers[0].mlp.down_proj.weight.data /= scales
    assert_close(logits(model), logits(checkpoint.dense), 1e-3)
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(lmm.load_pretrained(tmp_path / "again")), logits(model))


def test_options_are_honoured_or_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Checkpoint("awq").write(tmp_path)
    model, info = lmm.load_pretrained(
        "~", rms_norm_eps=0.5, attn_implementation="eager", output_loading_info=True, trust_remote_code=True
    )
    assert model.model.norm.variance_epsilon == 0.5 and model.config._attn_implementation == "eager"
    assert not any(info.values())
    for option in ("state_dict", "config", "load_in_4bit", "no_such_option"):
        with pytest.raises(lmm.InvalidInputError, match=f"{option} is given"):
            lmm.load_pretrained(tmp_path, **{option: True})


def test_dense_weights_in_pytorchs_format(tmp_path):
    dense = llama()
    dense.config.save_pretrained(tmp_path)
    torch.save(dense.state_dict(), tmp_path / "pytorch_model.bin")
    assert_close(logits(lmm.load_pretrained(tmp_path)), logits(dense))


def test_a_model_that_is_not_cached_says_so(tmp_path):
    with pytest.raises(lmm.InvalidInputError, match="cached files"):
        lmm.load_pretrained("someone/some-model", cache_dir=tmp_path, local_files_only=True)
