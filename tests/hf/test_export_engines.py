"""An export's config gives each layer of an engine the scheme that its tensors have, or the export is refused."""

import warnings

import pytest
import torch
import transformers

import torch_layered_mm as lmm
from tests.checkpoints.helpers import llama, logits
from tests.hf import architectures, test_experts
from tests.hf.engines import Export, with_one_largest_value
from tests.hf.test_export import opened_by_compressed_tensors
from tests.quant.reference import assert_close

pytestmark = [pytest.mark.filterwarnings("ignore:the export is valid"), pytest.mark.usefixtures("ieee_layers")]

SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
LAYER = "model.layers.0"
STATIC = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False, "strategy": "tensor"}


def build(kind):
    if kind == "llama":
        return llama(**SIZES)
    return test_experts.build(kind, **({"hidden_size": 128, "moe_intermediate_size": 128} if "qwen" in kind else {}))


def exported(model, folder, scheme="int4-g16", **options):
    lmm.quantize_model(model, scheme, **options)
    lmm.export_pretrained(model, folder)
    return Export(folder)


def assert_refused(model, folder, message):
    with pytest.raises(lmm.InvalidInputError, match=message):
        lmm.export_pretrained(model, folder / "out")
    assert not [*folder.iterdir()]


def assert_reads_back(model, inputs, folder):
    got, want = (architectures.output(x, inputs, torch.float32) for x in (lmm.load_pretrained(folder), model))
    assert_close(got, want, 1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_a_head_and_an_embedding_are_written_dense_with_their_values(tied, tmp_path):
    model = llama(**SIZES, tie_word_embeddings=tied)
    export = exported(model, tmp_path, overrides=dict.fromkeys(("lm_head", "*.embed_tokens"), "int8-channel"))
    assert export.built("lm_head", linear=False) is None and ("lm_head.weight" in export.tensors) != tied
    for name in ("model.embed_tokens", "lm_head")[: 2 - tied]:
        assert torch.equal(export.tensors[f"{name}.weight"], model.get_submodule(name).weight.dequantize())
    assert_close(logits(opened_by_compressed_tensors(tmp_path)), logits(model), 1e-4)


@pytest.mark.parametrize(
    ("auto", "kind", "layers"),
    [("AutoModelForSequenceClassification", "bert", ["classifier", "bert.pooler.dense"]),
     ("AutoModelForSequenceClassification", "llama", ["score"]),
     ("AutoModelForMaskedLM", "bert", ["cls.predictions.transform.dense"]),
     ("AutoModelForCausalLM", "qwen2_moe", [f"{LAYER}.mlp.shared_expert_gate"]),
     ("AutoModelForImageTextToText", "paligemma", ["multi_modal_projector.linear"])],
)  # fmt: skip
def test_what_engines_build_dense_is_written_dense(auto, kind, layers, tmp_path):
    made, inputs = architectures.build(kind)
    model = getattr(transformers, auto).from_config(made.config).eval()
    export = exported(model, tmp_path, overrides={f"*{name}": "int8-channel" for name in layers})
    assert all(export.built(name) is export.stored(name) is None for name in layers)
    assert_reads_back(model, inputs, tmp_path)


@pytest.mark.parametrize(
    ("kind", "block", "down"),
    [("qwen3_moe", "mlp", "down_proj"), ("mixtral", "block_sparse_moe", "w2"), ("phimoe", "block_sparse_moe", "w2")],
)
@pytest.mark.parametrize(("scheme", "bits"), [(None, None), ("int8-g16", 8)])
def test_routers_and_experts_under_the_names_of_each_engine(kind, block, down, scheme, bits, tmp_path):
    if kind == "phimoe":
        pytest.importorskip("transformers", "5.27", "older ones may not know its router's name in checkpoints")
    export = exported(model := build(kind), tmp_path, overrides={"*.1.mlp.experts.*": scheme})
    for index, want in enumerate((4, bits)):
        stem = f"model.layers.{index}.{block}"
        assert export.built(f"{stem}.gate") is export.stored(f"{stem}.gate") is None
        assert export.stored(f"{stem}.experts.3.{down}") == want
        for name in ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"):
            assert export.built(f"{stem}.experts.0.{name}") == want
    assert_close(logits(lmm.load_pretrained(tmp_path)), logits(model), 1e-4)


def test_packed_experts_give_the_config_their_format(tmp_path):
    export = exported(model := build("qwen3_moe"), tmp_path, overrides={"*.self_attn.*": "e4m3-channel"})
    assert export.config["format"] == "pack-quantized"
    assert_close(logits(lmm.load_pretrained(tmp_path)), logits(model), 1e-4)


@pytest.mark.parametrize(("scheme", "bits"), [(None, None), ("int8-channel", 8)])
@pytest.mark.parametrize(
    ("kind", "patterns", "fused", "shard"),
    [("llama", ["*.mlp.*"], f"{LAYER}.mlp.gate_up_proj", f"{LAYER}.mlp.up_proj"),
     ("llama", ["*.0.self_attn.[qkv]_proj"], f"{LAYER}.self_attn.qkv_proj", f"{LAYER}.self_attn.k_proj"),
     ("qwen2_moe", ["*.shared_expert.*"], f"{LAYER}.mlp.shared_expert.gate_up_proj",
      f"{LAYER}.mlp.shared_expert.up_proj"),
     ("deepseek_v3", ["*.q_a_proj", "*_with_mqa"], f"{LAYER}.self_attn.fused_qkv_a_proj_with_mqa",
      f"{LAYER}.self_attn.q_a_proj")],
)  # fmt: skip
def test_an_override_of_a_whole_fused_layer(kind, patterns, fused, shard, scheme, bits, tmp_path):
    export = exported(model := build(kind), tmp_path, overrides=dict.fromkeys(patterns, scheme))
    assert export.built(fused) == export.stored(shard) == bits
    assert export.built(f"{LAYER}.self_attn.o_proj") == 4
    assert_close(logits(opened_by_compressed_tensors(tmp_path)), logits(model), 1e-4)


@pytest.mark.parametrize("scheme", [None, "int8-channel", "int4-g32", "uint4-g16"])
@pytest.mark.parametrize(
    ("kind", "pattern"),
    [("llama", "*.1.self_attn.v_proj"), ("llama", "*.gate_proj"), ("mixtral", "*.experts.down_proj"),
     ("qwen2_moe", "*.shared_expert.up_proj"), ("deepseek_v3", "*.q_a_proj")],
)  # fmt: skip
def test_two_schemes_in_a_fused_layer_are_refused(kind, pattern, scheme, tmp_path):
    lmm.quantize_model(model := build(kind), "int4-g16", overrides={pattern: scheme})
    assert_refused(model, tmp_path, f"is {scheme or 'dense'}.*fuse them into one layer")


def test_two_kinds_of_activations_in_a_fused_layer_are_refused(tmp_path):
    lmm.quantize_model(model := build("llama"), "int8-channel")
    model.get_submodule(f"{LAYER}.mlp.up_proj").activation_scheme = "int8-channel"
    assert_refused(model, tmp_path, "up_proj is int8-channel with int8-channel activations")


@pytest.mark.parametrize(
    ("kind", "layer"),
    [("llama", "self_attn.k_proj"), ("qwen2_moe", "mlp.shared_expert.up_proj"), ("deepseek_v3", "self_attn.q_a_proj")],
)
def test_a_fused_layer_needs_one_global_scale(kind, layer, tmp_path_factory):
    model = with_one_largest_value(build(kind))
    exported(model, tmp_path_factory.mktemp("shared"), "nvfp4")
    module = model.get_submodule(f"{LAYER}.{layer}")
    module.weight = torch.nn.Parameter(lmm.quantize(module.weight.dequantize() / 3, "nvfp4"), requires_grad=False)
    assert_refused(model, tmp_path_factory.mktemp("apart"), f"{layer}.* different global scales")


@pytest.mark.parametrize("kind", ["gemma3", "llava"])
@pytest.mark.parametrize(("scheme", "bits"), [(None, None), ("int8-channel", 8)])
def test_the_config_follows_renamed_tensors(kind, scheme, bits, tmp_path):
    model, inputs = architectures.build(kind)
    export = exported(model.eval(), tmp_path, overrides={"*.vision_tower.*.self_attn.*": scheme})
    stem = "vision_tower.vision_model.encoder.layers.1.self_attn"
    assert export.stored(f"{stem}.q_proj") == export.stored(f"{stem}.out_proj") == bits
    assert {export.built(f"{stem}.{name}") for name in ("qkv_proj", "out_proj", "proj")} == {bits}
    assert export.built("language_model.model.layers.1.self_attn.qkv_proj") == 4
    # vLLM quantizes SigLIP's MLPs only where 64 divides their sizes.
    mlp = stem.replace("self_attn", "mlp.fc1")
    assert export.built(mlp) == export.stored(mlp) == (None if kind == "gemma3" else 4)
    assert_reads_back(model, inputs, tmp_path)


@pytest.mark.parametrize("kind", ["mixtral", "gemma3", "siglip"])
def test_the_names_do_not_depend_on_where_a_model_came_from(kind, tmp_path):
    first = exported(model := architectures.build(kind)[0], tmp_path / "first")
    model.save_pretrained(tmp_path / "own")
    lmm.export_pretrained(lmm.load_pretrained(tmp_path / "own"), tmp_path / "second")
    assert Export(tmp_path / "second").tensors.keys() == first.tensors.keys()
    assert not [name for name in first.tensors if name.count("vision_model") > 1]


def test_a_base_model_is_found_under_an_engines_prefix(tmp_path):
    export = exported(build("llama").model, tmp_path, overrides={"*.0.mlp.*": "int8-channel", "*.o_proj": None})
    for prefix in ("", "model."):
        names = "0.mlp.gate_up_proj", "1.mlp.gate_up_proj", "0.self_attn.o_proj"
        assert [export.built(f"{prefix}layers.{name}") for name in names] == [8, 4, None]


def test_a_layer_that_saving_would_join_is_refused_unless_dense(tmp_path):
    if "nomic_bert" not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no nomic_bert")
    lmm.quantize_model(model := architectures.build("nomic_bert")[0], "int4-g16")
    assert_refused(model, tmp_path, "q_proj can't be written.*join, cut or rearrange")
    export = exported(architectures.build("nomic_bert")[0], tmp_path, overrides={"*.[qkv]_proj": None})
    assert export.built("encoder.layers.0.attn.Wqkv") is export.stored("encoder.layers.0.attn.Wqkv") is None


def test_a_fused_activation_is_refused(tmp_path):
    lmm.quantize_model(model := build("llama"), "int4-g16")
    model.get_submodule(f"{LAYER}.mlp.down_proj").activation = "relu"
    assert_refused(model, tmp_path, "down_proj has activation='relu'")


@pytest.mark.parametrize(
    ("kind", "scheme", "activations", "engines"),
    [("llama", "int4-g128", None, ""), ("llama", "uint4-g32", None, ""), ("llama", "mxfp4", None, ""),
     ("llama", "nvfp4", None, ""), ("llama", "e4m3-tensor", None, ""), ("llama", "int8-channel", "int8-channel", ""),
     ("llama", "e4m3-b128x128", "e4m3-g128", ""), ("llama", "mxfp8", "mxfp8", ""), ("qwen3_moe", "int4-g32", None, ""),
     ("qwen3_moe", "e4m3-channel", "e4m3-channel", ""), ("qwen3_moe", "nvfp4", None, "transformers"),
     ("llama", "int8-tensor", None, "vLLM and SGLang"), ("llama", "int8-b128x128", None, "vLLM and SGLang"),
     ("llama", "e4m3-g128", "e4m3-g128", "vLLM and SGLang"), ("llama", "int4-g32", "e4m3-channel", "vLLM and SGLang"),
     ("llama", "nvfp4", "e4m3-channel", "vLLM and SGLang"), ("qwen3_moe", "e4m3-channel", None, "vLLM and SGLang"),
     ("llama", "int2-g32", None, "SGLang"), ("llama", "int4-g16", None, "SGLang"), ("llama", "mxfp8", None, "SGLang"),
     ("llama", "int4-g128", "e4m3-channel", "SGLang"), ("llama", "e4m3-b128x128", None, "SGLang"),
     ("llama", "int8-g128", "int8-channel", "SGLang"), ("qwen3_moe", "int8-channel", "int8-channel", "SGLang")],
)  # fmt: skip
def test_a_scheme_that_an_engine_lacks_gives_a_warning(kind, scheme, activations, engines, tmp_path):
    lmm.quantize_model(model := with_one_largest_value(build(kind)), scheme, activation_scheme=activations)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lmm.export_pretrained(model, tmp_path)
    assert [str(x.message).partition(" can't run")[0] for x in caught] == [
        f"the export is valid, but {engines}"
    ] * bool(engines)
    assert all(x.filename == __file__ for x in caught) and Export(tmp_path).tensors


@pytest.mark.parametrize(
    ("scheme", "activations", "format"),
    [("int8-channel", "int8-channel", "int"), ("int8-g32", "int8-channel", "pack"),
     ("int8-channel", "int8-g32", "pack")],
)  # fmt: skip
def test_int8_with_groups_on_either_side_is_packed(scheme, activations, format, tmp_path):
    export = exported(model := build("llama"), tmp_path, scheme, activation_scheme=activations)
    assert export.config["format"] == f"{format}-quantized"
    ours, theirs = (x.get_submodule(f"{LAYER}.mlp.up_proj").weight for x in (model, lmm.load_pretrained(tmp_path)))
    assert torch.equal(ours.dequantize(), theirs.dequantize())


def test_experts_in_two_schemes_give_a_warning_about_transformers(tmp_path):
    with pytest.warns(UserWarning, match="transformers can't run experts in several schemes"):
        exported(build("qwen3_moe"), tmp_path, "int4-g32", overrides={"*.1.mlp.experts.*": "int8-g32"})


def test_a_parametrized_module(tmp_path):
    model, inputs = architectures.build("wav2vec2")
    exported(model.eval(), tmp_path, "int8-channel")
    assert_reads_back(model, inputs, tmp_path)


def calibrated(scheme="e4m3-channel", inputs=STATIC, suffixes=("input_scale",)):
    """A model, and the scales that its export should have."""
    lmm.quantize_model(model := with_one_largest_value(build("llama")), scheme)
    model.kv_cache_scheme, scales = STATIC, {}
    for name, module in model.named_modules():
        value = torch.tensor([len(name.rpartition(".")[0]) / 64])
        if name.endswith("_proj"):
            module.calibration, module.calibration_config = dict.fromkeys(suffixes, value), inputs
        elif name.endswith("self_attn"):
            module.calibration = {"k_scale": value, "v_scale": value / 2}
        scales |= {f"{name}.{suffix}": x for suffix, x in getattr(module, "calibration", {}).items()}
    return model, scales


@pytest.mark.parametrize(
    ("scheme", "inputs", "suffixes", "format"),
    [("e4m3-channel", {}, ["input_scale"], "float-quantized"),
     ("int8-channel", {"type": "int", "symmetric": False}, ["input_scale", "input_zero_point"], "int-quantized"),
     ("nvfp4", {"num_bits": 4, "strategy": "tensor_group", "group_size": 16, "dynamic": "local"},
      ["input_global_scale"], "nvfp4-pack-quantized")],
)  # fmt: skip
def test_calibrated_scales_are_carried(scheme, inputs, suffixes, format, tmp_path):
    model, scales = calibrated(scheme, STATIC | inputs, suffixes)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        lmm.export_pretrained(model, tmp_path)
    export = Export(tmp_path)
    assert all(torch.equal(export.tensors[name], x) for name, x in scales.items())
    assert export.config["kv_cache_scheme"] == STATIC
    assert [(x["format"], x["input_activations"]) for x in export.groups.values()] == [(format, STATIC | inputs)]


def test_a_fused_mlp_gives_its_input_scale_to_gate_and_up(tmp_path):
    lmm.quantize_model(model := build("llama"), "e4m3-channel")
    assert lmm.fuse_swiglu(model)
    both = model.get_submodule(f"{LAYER}.mlp.swiglu_proj")
    both.calibration, both.calibration_config = {"input_scale": torch.tensor([0.5])}, STATIC
    lmm.export_pretrained(model, tmp_path)
    assert [Export(tmp_path).tensors[f"{LAYER}.mlp.{x}_proj.input_scale"] for x in ("gate", "up")] == [0.5, 0.5]


def test_compressed_tensors_takes_calibrated_scales(tmp_path):
    model, scales = calibrated()
    lmm.export_pretrained(model, tmp_path)
    state = opened_by_compressed_tensors(tmp_path).state_dict()
    assert all(torch.equal(state[name], x) for name, x in scales.items())


def test_calibrated_scales_are_written_only_with_their_config(tmp_path):
    model, scales = calibrated()
    del model.kv_cache_scheme, model.get_submodule(f"{LAYER}.mlp.down_proj").calibration_config
    model.get_submodule(f"{LAYER}.self_attn.o_proj").activation_scheme = "e4m3-channel"
    lmm.export_pretrained(model, tmp_path)
    export = Export(tmp_path)
    assert scales.keys() - export.tensors.keys() == {
        *(f"{LAYER}.{name}.input_scale" for name in ("mlp.down_proj", "self_attn.o_proj")),
        *(name for name in scales if name.endswith(("k_scale", "v_scale"))),
    }
    assert "kv_cache_scheme" not in export.config
    assert export.groups[f"{LAYER}.mlp.down_proj"]["input_activations"] is None
    assert export.groups[f"{LAYER}.self_attn.o_proj"]["input_activations"]["dynamic"] is True


def test_calibrated_activations_without_their_scale_are_refused(tmp_path):
    model, _ = calibrated(inputs=STATIC | {"symmetric": False})
    assert_refused(model, tmp_path, "calibrated, but it has no input_zero_point")
