import gguf
import numpy as np
import pytest
import torch
import transformers

import torch_layered_mm as lmm
from tests.checkpoints.helpers import TOKENS, logits
from tests.hf.gguf_models import TYPES, Type, random_data, tiny, write
from tests.quant.reference import assert_close, values_of
from torch_layered_mm.checkpoints import from_gguf
from torch_layered_mm.checkpoints.gguf.blocks import KINDS
from torch_layered_mm.cli import main

LONG = (torch.arange(48) % 16)[None]


@pytest.mark.parametrize("kind", TYPES)
def test_a_type_has_gguf_s_values_and_runs_on_the_cpu_kernels(kind):
    data = random_data((2, 24, 512), kind, np.random.default_rng(0))
    if kind in ("Q4_1", "Q4_K"):
        data[0, 0, :2], data[0, 1, :2] = (0, 0), (1, 0)  # beside an offset: no scale, and the smallest
    want = torch.from_numpy(gguf.dequantize(data, Type[kind])).double()
    for dtype, tolerance in ((torch.float32, 2e-7), (torch.float16, 2e-3)):
        packed, x = from_gguf(torch.from_numpy(data), kind, dtype=dtype), torch.randn(2, 512).to(dtype)
        assert_close(values_of(packed), want, tolerance)
        assert_close(x @ packed[0].T, x.double() @ want[0].T, max(1e-5, tolerance))
        assert "vector kernel" in str(lmm.explain(x, packed[0].T, gpu="cpu"))


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"Q4_1", "Q5_1"}))
def test_any_bytes_of_a_type_keep_their_exact_values_in_any_dtype(kind):
    values, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = np.random.default_rng(0).integers(256, size=(4000, size), dtype=np.uint8)
    if kind == "NVFP4":  # its scales have no sign
        blocks[:, :4] &= 0x7F
    with np.errstate(all="ignore"):
        data = blocks[np.abs(gguf.dequantize(blocks, Type[kind])).max(1) < 1e4][: 24 * 512 // values].reshape(24, -1)
    want = torch.from_numpy(gguf.dequantize(data, Type[kind]))
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        assert torch.equal(
            (packed := from_gguf(torch.from_numpy(data), kind, dtype=dtype)).dequantize(), want.to(dtype)
        )
        assert packed.nbytes <= (
            4.6 / 8 * want.numel() if kind.startswith(("IQ", "TQ")) and "4" not in kind else 1.04 * data.size
        )
    assert torch.equal(torch.eye(512) @ packed.float().T, want.T)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["Q4_1", "Q5_1"])
def test_an_offset_as_a_zero_point_takes_at_most_a_tenth_more(kind, dtype):
    data = torch.from_numpy(random_data((4, 256), kind, np.random.default_rng(0)))
    assert from_gguf(data, kind, dtype=dtype).nbytes <= 1.1 * data.nbytes


@pytest.mark.parametrize("kind", [*TYPES, "F16", "BF16"])
@pytest.mark.usefixtures("ieee_layers")
def test_logits_are_those_of_transformers_unpacking_loader(kind, tmp_path):
    model = lmm.load_pretrained(write(tiny(), tmp_path / "m.gguf", kind))
    assert {isinstance(x, lmm.QuantizedTensor) for x in model.parameters() if x.dim() == 2} == {kind in TYPES}
    assert_close(
        logits(model), logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="m.gguf")), 1e-4
    )


@pytest.mark.parametrize(
    "kind", ["mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "mixtral", "qwen2_moe", "qwen3_moe"]
)
@pytest.mark.usefixtures("ieee_layers")
def test_an_architecture_opens_packed_and_saves(kind, tmp_path):
    dense, kinds = tiny(kind), {"attn_v": "Q6_K", "ffn_down": "Q6_K"}
    model = lmm.load_pretrained(write(dense, tmp_path / "m.gguf", kinds=kinds))
    assert all(isinstance(x, lmm.QuantizedTensor) for x in model.parameters() if x.numel() > 1000)
    assert_close(logits(model), logits(dense), 1e-4)
    model.save_pretrained(tmp_path / "saved")
    assert_close(logits(lmm.load_pretrained(tmp_path / "saved")), logits(dense), 1e-4)


@pytest.mark.parametrize("up", ["Q4_0", "Q6_K", "MXFP4", "IQ4_XS"])
@pytest.mark.slow
def test_experts_of_two_types_and_a_quantized_router(up, tmp_path):
    dense = tiny("mixtral")
    model = lmm.load_pretrained(write(dense, tmp_path / "m.gguf", kinds={"ffn_up": up, "gate_inp": "Q8_0"}))
    assert isinstance(model.model.layers[0].mlp.experts.gate_up_proj, lmm.QuantizedTensor)
    assert_close(logits(model), logits(dense), 1e-4)


@pytest.mark.usefixtures("ieee_layers")
def test_a_type_without_a_kernel_says_how_much_it_grows(tmp_path):
    path = write(dense := tiny(), tmp_path / "m.gguf", kinds={"ffn_up": "TQ1_0"})
    with pytest.warns(UserWarning, match=r"has 0.0138 MB of TQ1_0, which take 0.0169 MB"):
        assert_close(logits(lmm.load_pretrained(path)), logits(dense), 1e-4)


def test_every_way_to_name_a_split_file(tmp_path):
    dense = tiny(tie_word_embeddings=False)
    write(dense, tmp_path / "m.gguf", split_max_tensors=5)
    first, second, third = sorted(tmp_path.iterdir())
    for name, options in ((tmp_path, {}), (tmp_path, {"gguf_file": first.name}), (str(second), {})):
        assert_close(logits(lmm.load_pretrained(name, **options)), logits(dense), 1e-4)
    third.unlink()
    with pytest.raises(lmm.InvalidInputError, match=f"has no {third.name}"):
        lmm.load_pretrained(first)
    with pytest.raises(lmm.InvalidInputError, match="split into 3 files"):
        lmm.load_pretrained(first.rename(tmp_path / "renamed.gguf"))
    with pytest.raises(lmm.InvalidInputError, match="gguf_file= to choose"):
        lmm.load_pretrained(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_it_takes_little_more_than_its_file(dtype, tmp_path):
    dense = tiny(num_hidden_layers=2)
    path = write(dense, tmp_path / "m.gguf", kinds={"0.attn_v": "Q6_K", "0.ffn_down": "Q6_K", "output.": "Q6_K"})
    model = lmm.load_pretrained(path, dtype=dtype)
    assert model.dtype == dtype and model.get_memory_footprint() < 1.05 * path.stat().st_size
    assert_close(logits(model), logits(dense), 0.04)


def frequencies(model):
    return model.model.rotary_emb.inv_freq


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 2.0,
            "original_max_position_embeddings": 32,
        },
    ],
)
@pytest.mark.usefixtures("ieee_layers")
def test_rope_scaling_is_applied(scaling, tmp_path):
    dense = tiny(rope_parameters={"rope_theta": 1e4, **scaling})
    keys = {"type": "rope_type", "factor": "factor", "original_context_length": "original_max_position_embeddings"}
    stored = {"metadata": {f"rope.scaling.{key}": scaling.get(name) for key, name in keys.items()}}
    if scaling["rope_type"] == "llama3":
        stored = {"tensors": {"rope_freqs.weight": frequencies(tiny()) / frequencies(dense)}}
    model = lmm.load_pretrained(write(dense, tmp_path / "m.gguf", **stored))
    torch.testing.assert_close(frequencies(model), frequencies(dense))
    assert_close(model(LONG).logits, dense(LONG).logits, 1e-4)


def test_phi_3_s_two_sets_of_rope_factors(tmp_path):
    factors = {"long_factor": torch.linspace(1, 9, 32), "short_factor": torch.linspace(1, 2, 32)}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **{name: x.tolist() for name, x in factors.items()}}
    dense = tiny("phi3", rope_parameters=rope, original_max_position_embeddings=16)
    metadata = {"rope.scaling.original_context_length": 16, "rope.scaling.attn_factor": 1.5**0.5}
    tensors = {f"rope_factors_{name[:-7]}.weight": x for name, x in factors.items()}
    model = lmm.load_pretrained(write(dense, tmp_path / "m.gguf", metadata=metadata, tensors=tensors))
    for tokens in (TOKENS, LONG):
        assert_close(model(tokens).logits, dense(tokens).logits, 1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tensors": {"blk.0.spare.weight": torch.ones(4)}}, "blk.0.spare.weight has no place"),
        ({"tensors": {"blk.0.attn_q.weight": None}}, "blk.0.attn_q.weight is missing"),
        ({"tensors": {"blk.0.attn_q.weight": torch.ones(8, 256)}}, r"attn_q.weight has shape \(8, 256\)"),
        ({"tensors": {"blk.0.ffn_up.weight": torch.ones(256, 256, dtype=torch.int8)}}, "blk.0.ffn_up.weight is I8"),
        ({"metadata": {"block_count": None}}, "block_count is missing"),
        ({"metadata": {"rope.scaling.type": "spiral"}}, "rope.scaling.type is 'spiral'"),
        ({"metadata": {"rope.scaling.yarn_log_multiplier": 0.1}}, "yarn_log_multiplier"),
    ],
)
def test_a_wrong_file(change, message, tmp_path):
    with pytest.raises(lmm.InvalidInputError, match=message):
        lmm.load_pretrained(write(tiny(), tmp_path / "m.gguf", **change))


def test_a_damaged_file_and_an_unknown_architecture(tmp_path):
    path = write(tiny(), tmp_path / "m.gguf")
    data = path.read_bytes()
    for damaged in (b"", data[:3], data[:300], data[: len(data) // 2], data[:-40], b"version https://git-lfs"):
        path.write_bytes(damaged)
        with pytest.raises(lmm.InvalidInputError, match=r"m\.gguf is truncated or damaged"):
            lmm.load_pretrained(path)
    path.write_bytes(data.replace(b"llama", b"llamb"))
    with pytest.raises(lmm.InvalidInputError, match="architecture is 'llamb'"):
        lmm.load_pretrained(path)


def test_the_demo_chats_with_a_file(tmp_path, capsys):
    assert main(["demo", "--model", str(write(tiny(), tmp_path / "m.gguf")), "--prompt", "abc"]) == 0
    assert "9 in uint4k32-g256" in capsys.readouterr().out
