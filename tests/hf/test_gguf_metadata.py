"""What a GGUF file says is applied, known to change nothing, or refused."""

import time

import gguf
import numpy as np
import pytest
import torch
import transformers

import torch_layered_mm as lmm
from tests.hf.gguf_models import tiny, write
from tests.quant.reference import assert_close
from torch_layered_mm.checkpoints.gguf.files import GgufFiles
from torch_layered_mm.checkpoints.gguf.header import Header, read_header
from torch_layered_mm.hf.readers.gguf.config import config_of

TOKENS = (torch.arange(24) * 7 % 16)[None]
SMALL = {"hidden_size": 64, "intermediate_size": 32}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}
YARN_KEYS = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 16}
SLIDING, FULL = "sliding_attention", "full_attention"


def ropes(full=None, local=1e4):
    return {
        FULL: dict(full or {"rope_type": "default", "rope_theta": 1e6}),
        SLIDING: {"rope_type": "default", "rope_theta": local},
    }


def check(folder, dense, metadata):
    model = lmm.load_pretrained(write(dense, folder / "m.gguf", "F32", metadata=metadata))
    assert_close(model(TOKENS).logits, dense(TOKENS).logits, 1e-4)
    model.save_pretrained(folder / "saved")
    assert_close(lmm.load_pretrained(folder / "saved")(TOKENS).logits, dense(TOKENS).logits, 1e-4)


@pytest.mark.parametrize(
    ("kind", "fields", "metadata"),
    [
        ("gemma3_text", {"num_hidden_layers": 6}, {}),
        ("gemma3_text", {"layer_types": [SLIDING, FULL]}, {"attention.sliding_window_pattern": 2}),
        ("gemma3_text", {"layer_types": [SLIDING, SLIDING]}, {"attention.sliding_window_pattern": 0}),
        ("gemma3_text", {"layer_types": [FULL, SLIDING]}, {"attention.sliding_window_pattern": [False, True]}),
        ("gemma2", {"layer_types": [FULL, SLIDING]}, {"attention.sliding_window_pattern": [False, True]}),
        ("gemma3_text", {"rope_parameters": ropes(local=50.0)}, {"rope.freq_base_swa": 50.0}),
        ("gemma3_text", {"final_logit_softcapping": 2.0}, {"final_logit_softcapping": 2.0}),
        (
            "gemma3_text",
            {"layer_types": [FULL, FULL], "rope_parameters": ropes(YARN)},
            {"attention.sliding_window": None, **YARN_KEYS},
        ),
        pytest.param(
            "gemma3_text",
            {"layer_types": [SLIDING, FULL], "rope_parameters": ropes(YARN)},
            {"attention.sliding_window_pattern": 2, **YARN_KEYS},
            marks=pytest.mark.skipif(transformers.__version__.startswith("5.0."), reason="it has no such config"),
        ),
        (
            "qwen3",
            {"rope_parameters": YARN | {"truncate": False, "beta_slow": 0.5}},
            YARN_KEYS | {"rope.scaling.yarn_truncate": False, "rope.scaling.yarn_beta_slow": 0.5},
        ),
        ("mixtral", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}, {"rope.freq_base": None}),
        ("qwen3_moe", {}, {"expert_feed_forward_length": None, "expert_shared_feed_forward_length": 0}),
        ("phi3", {"sliding_window": 4}, {"attention.sliding_window": 4}),
    ],
)
def test_a_key_is_applied(kind, fields, metadata, tmp_path):
    check(tmp_path, tiny(kind, **SMALL | {"num_hidden_layers": 2} | fields), metadata)


@pytest.mark.parametrize(("kind", "layers"), [("gemma2", 46), ("gemma3_text", 62)])
def test_the_largest_gemmas_scale_queries_by_another_size(kind, layers, tmp_path):
    path = write(tiny(kind, **SMALL, num_hidden_layers=layers, head_dim=8), tmp_path / "m.gguf", "F32")
    assert config_of(GgufFiles([path])).values["query_pre_attn_scalar"] == 64 // 4


def test_keys_of_no_effect_are_passed_over(tmp_path):
    metadata = {
        "/general.type": "model", "/general.tags": ["a", "b"], "/general.sampling.temp": 0.6,
        "/quantize.imatrix.file": "x", "/mradermacher.quantized_on": "x", "/tokenizer.chat_template": "x",
        "/tokenizer.ggml.padding_token_id": 2**32 - 1, "attention.causal": True, "attention.value_length": 16,
        "attention.head_count_kv": [2], "attention.layer_norm_epsilon": 1e-5, "attention.rope_pattern": [True],
        "expert_count": 0, "expert_used_count": 0, "pooling_type": 3, "rope.scaling.type": "none",
        "rope.scaling.finetuned": True,
    }  # fmt: skip
    check(tmp_path, tiny(**SMALL), metadata)


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        *((kind, "attention.causal", False) for kind in ("llama", "qwen3", "gemma3_text")),
        ("qwen3", "/prism.hadamard.version", 1),
        ("llama", "/someone.rotation", "yes"),
        ("llama", "/block_count", 1),
        ("llama", "/qwen2.block_count", 1),
        ("llama", "/general.type", "adapter"),
        ("llama", "/tokenizer.ggml.suppress_tokens", [16]),
        ("llama", "/tokenizer.ggml.eot_token_id", "x"),
        ("llama", "logit_scale", 2.0),
        ("llama", "attention.sliding_window", 4),
        ("llama", "attention.rope_pattern", [True, False]),
        ("llama", "final_logit_softcapping", 30.0),
        ("llama", "attention.head_count_kv", 0),
        ("llama", "attention.head_count_kv", 3),
        ("llama", "attention.head_count_kv", [2, 1]),
        ("llama", "attention.key_length", 0),
        ("llama", "attention.value_length", 8),
        ("llama", "attention.layer_norm_rms_epsilon", float("nan")),
        ("llama", "rope.dimension_count", 8),
        ("llama", "rope.freq_base", 0.0),
        ("llama", "rope.scaling.factor", "two"),
        ("llama", "rope.scaling.attn_factor", 2.0),
        ("llama", "expert_used_count", 2),
        ("qwen3", "pooling_type", 4),
        ("mixtral", "expert_used_count", 4),
        ("qwen3_moe", "expert_gating_func", 2),
        ("qwen3_moe", "expert_weights_norm", False),
        ("gemma2", "rope.freq_base_swa", 50.0),
        ("gemma3_text", "attn_logit_softcapping", 50.0),
        ("gemma3_text", "attention.sliding_window_pattern", [True, False]),
    ],
)
def test_a_key_is_refused(kind, key, value, tmp_path):
    with pytest.raises(lmm.InvalidInputError, match=key.rpartition(".")[2].lstrip("/")):
        lmm.load_pretrained(write(tiny(kind, **SMALL), tmp_path / "m.gguf", "F32", metadata={key: value}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"metadata": {"block_count": 2**30}}, "is missing"),
        ({"metadata": {"rope.scaling.type": "longrope"}}, "half of one"),
        ({"tensors": {"rope_freqs.weight": torch.ones(3)}}, r"rope_freqs.weight has shape \(3,\)"),
        ({"metadata": {"/split.tensors.count": 99}}, "expects 99"),
    ],
)
def test_keys_that_disagree_with_the_tensors(change, message, tmp_path):
    with pytest.raises(lmm.InvalidInputError, match=message):
        lmm.load_pretrained(write(tiny(**SMALL), tmp_path / "m.gguf", "F32", **change))


@pytest.mark.parametrize(
    ("special", "keys", "ends"),
    [
        ((), {}, 15),
        (("<x>", "<y>"), {"eot": 12, "eom": 13}, [15, 12, 13]),
        (("<|end|>", "<|endoftext|>"), {}, [15, 12, 13]),
        (("<end_of_turn>", "<|file_sep|>"), {"eot": 12}, [15, 12, 13]),
        (("<|end|>", "<|return|>", "<|call|>"), {}, [15, 12, 13]),
        ((b"\xff", "<|im_end|>"), {"eot": 99}, [15, 13]),
    ],
)
def test_generation_stops_at_every_end(special, keys, ends, tmp_path):
    metadata = {f"/tokenizer.ggml.{kind}_token_id": number for kind, number in keys.items()}
    model = lmm.load_pretrained(write(tiny(**SMALL), tmp_path / "m.gguf", "F32", metadata=metadata, special=special))
    assert model.generation_config.eos_token_id == ends
    last = int(np.ravel(ends)[-1])
    assert model.generate(TOKENS, max_new_tokens=5, sequence_bias=[[[last], 1e4]])[0, 24:].tolist() == [last]


@pytest.mark.parametrize(("field", "change"), [(-1, -2304), (-1, 2), (-1, 32), (-2, 6)])
def test_an_offset_or_a_type_that_doesn_t_follow_from_the_rest(field, change, tmp_path):
    reader = gguf.GGUFReader(path := write(tiny(**SMALL), tmp_path / "m.gguf", "Q4_0"), "r+")
    value = next(x for x in reader.tensors if x.name == "blk.0.ffn_up.weight").field.parts[field]
    value[0] = int(value[0]) + change
    reader.data.flush()
    with pytest.raises(lmm.InvalidInputError, match=r"is damaged: tensor blk.0.ffn_\w+.weight starts at"):
        lmm.load_pretrained(path)


def with_vocabulary(path, count, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_custom_alignment(128)
    writer.add_token_list([f"é{i}" for i in range(count)])
    writer.add_token_scores([i / 2 for i in range(count)])
    for name in "ab":
        writer.add_tensor(name, np.full(3, ord(name), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_the_header_is_what_the_package_s_own_reader_gives(tmp_path, monkeypatch):
    quick, _ = read_header(path := with_vocabulary(tmp_path / "m.gguf", 50))
    assert GgufFiles([path]).read("b").tolist() == [ord("b")] * 3
    monkeypatch.delattr(Header, "_get_field_parts")
    assert quick == read_header(path)[0] and quick["tokenizer.ggml.tokens"][7] == "é7".encode()


def test_a_large_vocabulary_is_read_quickly(tmp_path):
    path, start = with_vocabulary(tmp_path / "m.gguf", 150_000), time.process_time()
    assert len(GgufFiles([path]).metadata["tokenizer.ggml.scores"]) == 150_000
    assert time.process_time() - start < 1


def test_a_header_that_is_cut_anywhere_or_has_the_other_byte_order(tmp_path):
    data = (path := with_vocabulary(tmp_path / "m.gguf", 3)).read_bytes()
    for length in range(len(data) - 128):
        path.write_bytes(data[:length])
        with pytest.raises(lmm.InvalidInputError):
            GgufFiles([path])
    with pytest.raises(lmm.InvalidInputError, match="other byte order"):
        GgufFiles([with_vocabulary(path, 3, endianess=gguf.GGUFEndian.BIG)])
