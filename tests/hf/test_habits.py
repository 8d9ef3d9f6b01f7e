"""What people who come from bitsandbytes do, with the real PEFT, accelerate, Trainer and diffusers."""

import copy
import warnings

import accelerate
import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model

import torch_layered_mm as lmm
from tests.checkpoints.helpers import TOKENS, llama, logits
from tests.hf import architectures
from tests.quant.reference import assert_close
from torch_layered_mm.checkpoints import load_file, save_file
from torch_layered_mm.hf import LayeredConfig

pytestmark = pytest.mark.usefixtures("ieee_layers")


def twins(scheme="int8-g16", **options):
    model = llama(**options)
    lmm.quantize_model(model, scheme)
    return model, architectures.with_values_of(llama(**options), model)


def with_lora(model, **options):
    torch.manual_seed(0)
    return get_peft_model(
        model, LoraConfig(**{"r": 2, "target_modules": "all-linear", "init_lora_weights": False, **options})
    )


def test_a_new_head_trains_and_its_adapter_saves(tmp_path):
    def classifier():
        return transformers.AutoModelForSequenceClassification.from_pretrained(
            tmp_path / "base", quantization_config=LayeredConfig("nf4-g16"), pad_token_id=0
        )

    llama().save_pretrained(tmp_path / "base")
    model = get_peft_model(classifier(), LoraConfig(r=2, task_type="SEQ_CLS"))
    before = model.score.weight.detach().clone()
    arguments = transformers.TrainingArguments(
        tmp_path / "run", max_steps=2, learning_rate=0.1, use_cpu=True, report_to=[], save_steps=2
    )
    transformers.Trainer(model, arguments, train_dataset=[{"input_ids": TOKENS[0], "labels": 1}] * 2).train()
    assert not torch.equal(model.score.weight, before)
    reloaded = PeftModel.from_pretrained(classifier(), tmp_path / "run" / "checkpoint-2")
    assert_close(logits(reloaded), logits(model.eval()))


def test_only_asking_a_packed_weight_to_train_makes_it_dense():
    with pytest.warns(UserWarning, match="has become dense"):
        with_lora(twins()[0], modules_to_save=["lm_head"])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "a weight in")
        copy.deepcopy(with_lora(twins()[0])).half()


def test_adapters_stay_dense():
    model = with_lora(llama(), modules_to_save=["lm_head"])
    trained = [name for name, x in model.named_parameters() if x.requires_grad]
    report = lmm.quantize_model(model, "int4-g16")
    assert {report.dense[name] for name in trained} == {"part of an adapter"} and len(report.layers) == 16
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all(model.get_parameter(name).grad.any() for name in trained)


@pytest.mark.filterwarnings("ignore:a weight in .* has become dense")
@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"init_lora_weights": "pissa"}], ids=str)
def test_dora_pissa_and_merging(options, safe_merge):
    model, dense = (with_lora(each, **options) for each in twins())
    assert_close(logits(model), want := logits(dense), 1e-4)
    model(TOKENS, labels=TOKENS).loss.backward()
    merged = model.merge_and_unload(safe_merge=safe_merge)
    assert_close(logits(merged), want, 1e-4)


def test_lora_on_a_fused_mlp():
    model = twins()[0]
    lmm.fuse_swiglu(model)
    before, model = logits(model), with_lora(model)
    with model.disable_adapter():
        assert_close(logits(model), before)
    want = logits(model)
    with pytest.warns(UserWarning, match="int8-g16 has become dense"):
        merged = model.merge_and_unload()
    assert merged.model.layers[0].mlp.swiglu_proj.activation == "swiglu" and (want - before).abs().max() > 1
    assert_close(logits(merged), want, 1e-4)


@pytest.mark.filterwarnings("ignore:a weight in .* has become dense")
@pytest.mark.parametrize("scheme", [None, "int8-g16"])
@pytest.mark.parametrize("tied", [False, True])
def test_resizing_the_vocabulary(tied, scheme):
    model = llama(tie_word_embeddings=tied)
    lmm.quantize_model(model, "int8-g16", overrides={"*embed_tokens": scheme})
    assert isinstance(model.model.embed_tokens.weight, lmm.QuantizedTensor) == bool(scheme)
    want = logits(model)
    model.resize_token_embeddings(19)
    assert logits(model).shape[-1] == 19
    assert_close(logits(model)[..., :16], want, 1e-4)


def test_rwkv_rescales_its_weights_exactly():
    torch.manual_seed(0)
    dense = transformers.RwkvForCausalLM(
        transformers.RwkvConfig(vocab_size=16, hidden_size=32, num_hidden_layers=7)
    ).eval()
    lmm.quantize_model(model := copy.deepcopy(dense), "int4-g16")
    want = logits(architectures.with_values_of(dense, model))
    assert_close(logits(model), want, 1e-4)


def test_offloading(tmp_path):
    model, dense = twins()
    model.save_pretrained(tmp_path / "packed")
    llama().save_pretrained(tmp_path / "dense")
    assert_close(logits(accelerate.cpu_offload(model, torch.device("cpu"))), logits(dense))
    # accelerate takes a `torch.device` for the main one, as it would a GPU, and offloads what is on "cpu".
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.layers.0"), torch.device("cpu"))
    places |= dict.fromkeys(("model.layers.1", "model.norm", "lm_head"), "cpu")
    for loaded in (
        lmm.load_pretrained(tmp_path / "packed", device_map=places),
        type(dense).from_pretrained(tmp_path / "packed", device_map=places),
        type(dense).from_pretrained(
            tmp_path / "dense", device_map=places, quantization_config=LayeredConfig("int8-g16")
        ),
    ):
        assert loaded.lm_head.weight.is_meta and isinstance(loaded.lm_head.weight, lmm.QuantizedTensor)
        assert_close(logits(loaded), logits(dense))


def test_falcon_s_own_layers_are_quantized():
    model, dense = (architectures.build("falcon")[0].eval() for _ in range(2))
    assert len(lmm.quantize_model(model, "int4-g16").layers) == 10
    assert_close(logits(model), logits(architectures.with_values_of(dense, model)))


def test_a_conversion_that_changes_nothing_says_so():
    model = twins("nf4-g16")[0]
    with pytest.warns(UserWarning, match="no layer to int8-channel"):
        report = lmm.quantize_model(model, "int8-channel")
    assert str(report).splitlines()[0].endswith("0 layers quantized, 2 left as int8-g32, 14 left as nf4-g16")


def test_the_report_folds_repeated_layers():
    lines = str(lmm.quantize_model(llama(num_hidden_layers=12), "int4-g16")).splitlines()
    assert len(lines) == 10 and "86 layers quantized" in lines[0] and "model.layers.*.self_attn.q_proj (12)" in lines[2]


def test_modules_to_not_convert(tmp_path):
    llama().save_pretrained(tmp_path)
    names = ["lm_head", "layers.1", "down_proj"]
    model = transformers.LlamaForCausalLM.from_pretrained(
        tmp_path, quantization_config=LayeredConfig("int4-g16", modules_to_not_convert=names)
    )
    packed = [name[:-7] for name, x in model.named_parameters() if isinstance(x, lmm.QuantizedTensor)]
    assert len(packed) == 7 and packed == list(
        lmm.quantize_model(llama(), "int4-g16", modules_to_not_convert=names).layers
    )
    with pytest.raises(lmm.InvalidInputError, match="has no head"):
        lmm.quantize_model(llama(), "int4-g16", modules_to_not_convert=["head"])
    with pytest.raises(lmm.InvalidInputError, match="expected a list"):
        LayeredConfig("int4-g16", modules_to_not_convert="lm_head")


def test_the_footprint_and_half_after_a_reload(tmp_path):
    report = lmm.quantize_model(model := llama(), "int8-g16")
    model.save_pretrained(tmp_path)
    reloaded = type(model).from_pretrained(tmp_path)
    assert model.get_memory_footprint() == reloaded.get_memory_footprint() == report.bytes_after
    assert_close(logits(reloaded.half()), logits(model), 0.02)


def test_a_diffusers_model_stays_packed_through_save_file(tmp_path):
    diffusers = pytest.importorskip("diffusers")

    def build():
        sizes = {
            "num_attention_heads": 2,
            "attention_head_dim": 16,
            "num_layers": 1,
            "sample_size": 4,
            "num_embeds_ada_norm": 4,
        }
        return diffusers.DiTTransformer2DModel(**sizes).eval()

    model, inputs = build(), (torch.randn(1, 4, 4, 4), torch.tensor([1]), torch.tensor([2]))
    lmm.quantize_model(model, "nvfp4")
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    (other := build()).load_state_dict(load_file(tmp_path / "model.safetensors"), assign=True)
    assert isinstance(other.proj_out_1.weight, lmm.QuantizedTensor)
    assert_close(other(*inputs).sample, model(*inputs).sample)
    lmm.dequantize_model(model).save_pretrained(tmp_path / "dense")
    assert_close(type(model).from_pretrained(tmp_path / "dense")(*inputs).sample, other(*inputs).sample, 1e-4)
