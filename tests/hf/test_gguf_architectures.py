"""Each architecture's file gives the outputs of the transformers model that it was made from."""

import pytest
import torch
import transformers

import torch_layered_mm as lmm
from tests.hf.gguf_cases import CASES, DEEPSEEK_V2, VARIANTS
from tests.hf.gguf_converter import IS_OLDEST, usual_keys, write
from tests.quant.reference import assert_close
from torch_layered_mm.checkpoints.gguf.files import GgufFiles
from torch_layered_mm.hf.readers.gguf.weights import read

pytestmark = pytest.mark.usefixtures("ieee_layers")
ALL, IDS = CASES | VARIANTS, torch.randint(256, (1, 24), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def outputs(model):
    return model(IDS, use_cache=False)[0]


def load(path, **options):
    return lmm.load_pretrained(path, attn_implementation="eager", **options)


def check_sizes(path, model):
    """What `device_map="auto"` is told beforehand."""
    for weight in read(GgufFiles([path]), model).weights:
        loaded = model.get_parameter(weight.keys[0])
        assert weight.nbytes == (loaded.nbytes if isinstance(loaded, lmm.QuantizedTensor) else None), weight.keys


def check(case, folder, kind, **options):
    dense = case.written(path := folder / "m.gguf", kind, **options)
    assert_close(outputs(model := load(path)), outputs(dense), 1e-4)
    check_sizes(path, model)
    return dense, model


def dense_matrices(model):
    """Without the routers, which files don't quantize."""
    weights = {name: x for name, x in model.named_parameters() if not isinstance(x, lmm.QuantizedTensor)}
    names = (name for name, x in weights.items() if x.dim() > 1 and x.numel() > 1000 and "router" not in name)
    return {name.split(".")[-2] for name in names if not name.endswith(("gate.weight", "conv1d.weight"))}


@pytest.mark.parametrize("name", ALL)
def test_logits_and_generation_from_packed_weights(name, tmp_path):
    dense, model = check(ALL[name], tmp_path, "Q4_0", kinds={"ffn_down": "Q8_0", "attn_output": "Q8_0"})
    assert dense_matrices(model) == ({"kv_b_proj"} if name == "deepseek2" else set())
    if model.can_generate():
        options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        got, want = (torch.cat(x.generate(IDS, **options).logits) for x in (model, dense))
        assert_close(got, want, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["F32", "F16", "Q8_0"])
@pytest.mark.parametrize("name", ALL)
def test_other_types(name, kind, tmp_path):
    check(ALL[name], tmp_path, kind)


# llama.cpp assumes real models' numbers of layers for the first two, and gives the last one no logits.
@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(ALL.keys() - {"gemma3n", "deepseek2 with a softmax", "gemma-embedding"}))
def test_logits_are_llama_cpp_s(name, tmp_path):
    llama_cpp, path = pytest.importorskip("llama_cpp"), tmp_path / "m.gguf"
    scaled = r"attn_output|ffn_(up|gate)" if name in ("glm4moe", "llama with every bias") else None
    ALL[name].written(path, keys={"rope.scaling.yarn_truncate": True}, scaled=scaled)  # it always truncates
    theirs = llama_cpp.Llama(str(path), n_ctx=32, n_threads=1, n_threads_batch=1, logits_all=True, type_k=0, type_v=0)
    theirs.eval(IDS[0].tolist())
    assert_close(outputs(load(path))[0], torch.from_numpy(theirs.scores[:24]), 2e-3 if "gemma" in name else 1e-4)


@pytest.mark.parametrize(
    "name", [x if x in ("llama4", "qwen35", "gemma4") else pytest.param(x, marks=pytest.mark.slow) for x in ALL]
)
def test_in_16_bits_it_takes_its_file_s_size_and_saves(name, tmp_path):
    dense = ALL[name].written(path := tmp_path / "m.gguf", "Q8_0")
    model = load(path, dtype=torch.float16)
    assert model.get_memory_footprint() < (1.15 if name == "deepseek2" else 1.02) * path.stat().st_size
    assert (outputs(model) - outputs(dense)).norm(dim=-1).median() < 0.02 * outputs(dense).norm(dim=-1).median()
    if IS_OLDEST and name == "gemma-embedding":
        pytest.skip("this transformers halves the window again whenever it reads a saved config")
    model.save_pretrained(tmp_path / "saved")
    saved = load(tmp_path / "saved")
    assert dense_matrices(saved) == dense_matrices(model)
    assert_close(outputs(saved), outputs(model), 2e-3)


@pytest.mark.parametrize("up", ["MXFP4", "Q8_0"])
def test_gpt_oss_s_experts_stay_packed(up, tmp_path):
    _, model = check(CASES["gpt-oss"], tmp_path, "Q8_0", kinds={"up_exps": up, "_exps": "MXFP4"})
    experts = model.model.layers[0].mlp.experts
    assert experts.down_proj.nbytes == experts.down_proj.numel() * 17 // 32
    assert (experts.gate_up_proj.nbytes == 2 * experts.down_proj.nbytes) == (up == "MXFP4")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("llama with fused qkv", "Q4_0"),
        ("gpt-oss", "MXFP4"),
        ("llama4", "Q8_0"),
        ("deepseek2", "Q8_0"),
        ("glm4moe", "F32"),
    ],
)
def test_a_scale_multiplies_its_weight(name, kind, tmp_path):
    unused = {"blk.0.attn_output.input_scale": torch.tensor([3.0])}
    _, model = check(ALL[name], tmp_path, kind, scaled="blk|output", tensors=unused)
    assert kind == "F32" or model.lm_head.weight.global_scale is not None


def test_scout_s_rope_factors(tmp_path):
    case = CASES["llama4"]
    plain = case.written(tmp_path / "plain.gguf").model.rotary_emb.inv_freq
    divisors = torch.where(2 * torch.pi / plain > 64, 16.0, 1.0)
    dense = case.written(path := tmp_path / "m.gguf", tensors={"rope_freqs.weight": divisors})
    dense.model.rotary_emb.inv_freq /= divisors
    assert_close(outputs(load(path)), outputs(dense), 1e-4)


@pytest.mark.skipif(not IS_OLDEST, reason="this transformers has it right")
def test_deepseek_v2_where_transformers_gets_it_wrong(tmp_path):
    keys = usual_keys(transformers.DeepseekV2Config()) | DEEPSEEK_V2.keys | {"block_count": 1}
    keys |= {"attention.head_count": 4, "leading_dense_block_count": 1}
    with pytest.raises(lmm.InvalidInputError, match=r"is a DeepSeek-V2.*expected a newer transformers"):
        load(write(tmp_path / "m.gguf", "deepseek2", keys, {"token_embd.weight": torch.ones(4, 4)}))


def test_an_embedder_s_last_layers_come_with_a_warning(tmp_path):
    tensors = {"dense_2.weight": torch.randn(96, 64), "dense_3.weight": torch.randn(64, 96)}
    CASES["gemma-embedding"].written(path := tmp_path / "m.gguf", keys={"dense_2_feat_in": 64}, tensors=tensors)
    with pytest.warns(UserWarning, match="Apply model.dense_2 and then model.dense_3"):
        model = load(path)
    pooled = outputs(model).mean(1)
    assert_close(
        model.dense_3(model.dense_2(pooled)), pooled @ tensors["dense_2.weight"].T @ tensors["dense_3.weight"].T
    )


def test_suppressed_tokens_are_never_sampled(tmp_path):
    CASES["glm4"].written(path := tmp_path / "m.gguf", keys={"tokenizer.ggml.suppress_tokens": [3, 4]})
    load(path).save_pretrained(tmp_path / "saved")
    for model in (load(path), load(tmp_path / "saved")):
        assert model.generate(IDS, max_new_tokens=1, sequence_bias=[[[3], 1e4], [[5], 1e3]])[0, -1] == 5


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("granite", "rope.scaling.finetuned", False),
        ("granite", "logit_scale", None),
        ("granite", "expert_count", 4),
        ("glm4", "nextn_predict_layers", 2),
        ("glm4", "ssm.state_size", 16),
        ("glm4moe", "expert_gating_func", 1),
        ("glm4moe", "expert_group_count", 3),
        ("glm4moe", "expert_group_used_count", 5),
        ("deepseek2", "attention.temperature_scale", 0.1),
        ("deepseek2", "attention.key_length", 48),
        ("deepseek2 with a softmax", "expert_weights_norm", True),
        ("qwen35", "ssm.time_step_rank", 5),
        ("qwen35", "attention.recurrent_layers", [True]),
        ("gemma4", "feed_forward_length", [96, 192, 192, 192]),
        ("gemma4", "attention.head_count_kv", [2, 2, 1, 2]),
        ("gemma4", "attention.sliding_window_pattern", [False, True] * 2),
        ("gemma4", "rope.scaling.factor", 2.0),
        ("gemma3n", "attention.shared_kv_layers", 3),
        ("gemma3n", "altup.active_idx", 4),
        ("gemma-embedding", "attention.causal", True),
        ("llama4", "attention.sliding_window", 16),
        ("gpt-oss", "rope.freq_base_swa", 50.0),
    ],
)
def test_a_key_is_refused(name, key, value, tmp_path):
    ALL[name].written(path := tmp_path / "m.gguf", keys={key: value})
    with pytest.raises(lmm.InvalidInputError, match=key):
        load(path)


@pytest.mark.parametrize(
    ("name", "tensor", "value", "cause"),
    [
        ("glm4", "blk.0.ffn_up.scale", torch.ones(2), "has shape"),
        ("glm4", "blk.0.ffn_gate.input_scale", torch.ones(1), "has no place"),
        ("glm4", "blk.2.attn_norm.weight", torch.ones(64), "has no place"),
        ("glm4moe", "blk.1.ffn_up_exps.scale", torch.ones(3), "has shape"),
        ("glm4moe", "blk.1.exp_probs_b.bias", None, "is missing"),
        ("llama with fused qkv", "blk.0.attn_qkv.weight", torch.ones(288, 64), "has shape"),
        ("llama with fused qkv", "blk.0.attn_qkv.weight", torch.ones(128, 64), "has shape"),
        ("deepseek2", "blk.1.attn_v_b.weight", None, "is missing"),
        ("gemma4", "rope_freqs.weight", torch.full((32,), 2.0), "stretches"),
        ("gemma4", "rope_freqs.weight", None, "is missing"),
    ],
)
def test_a_tensor_is_refused(name, tensor, value, cause, tmp_path):
    ALL[name].written(path := tmp_path / "m.gguf", tensors={tensor: value})
    with pytest.raises(lmm.InvalidInputError, match=f"tensor {tensor} {cause}"):
        load(path)


def test_an_architecture_that_transformers_lacks(tmp_path, monkeypatch):
    has = type(transformers.CONFIG_MAPPING).__contains__
    monkeypatch.setattr(
        type(transformers.CONFIG_MAPPING), "__contains__", lambda x, y: y != "gemma4_text" and has(x, y)
    )
    with pytest.raises(
        lmm.InvalidInputError, match=r"architecture is 'gemma4', and transformers .* has no gemma4_text"
    ):
        load(write(tmp_path / "m.gguf", "gemma4", {}, {"token_embd.weight": torch.ones(4, 4)}))
