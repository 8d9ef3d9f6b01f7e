"""What a transformers model's embedding and heads get when nothing is said about them."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import torch_layered_mm as lmm
from tests.checkpoints.helpers import TOKENS, gpt2, llama, logits
from tests.hf import architectures
from tests.hf.twins import packed_names, trained, with_lora
from tests.quant.reference import assert_close, values_of
from torch_layered_mm.cli import main
from torch_layered_mm.hf import LayeredConfig

EIGHT, FOUR = "int8-g32", "int4-g16"
BERT = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
MODELS = {
    "untied": llama,
    "tied": lambda: llama(tie_word_embeddings=True),
    "padded": lambda: llama(pad_token_id=1),
    "gpt2": gpt2,
    "gemma": lambda: architectures.build("gemma3_text")[0].eval(),
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**BERT)).eval(),
}
tied_or_not = pytest.mark.parametrize("tied", [False, True])


def ends(model):
    weights = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    return tuple(str(x.scheme) if isinstance(x, lmm.QuantizedTensor) else None for x in weights)


def is_tied(model):
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


def quantized(tied, **options):
    model = llama(tie_word_embeddings=tied)
    lmm.quantize_model(model, FOUR, **options)
    return model


@pytest.mark.parametrize("kind", MODELS)
def test_every_way_gives_the_same_model(kind, tmp_path):
    dense = MODELS[kind]()
    dense.save_pretrained(tmp_path / "dense")
    model = lmm.load_pretrained(tmp_path / "dense")
    lmm.quantize_model(model, FOUR)
    assert_close(logits(model), logits(architectures.with_values_of(copy.deepcopy(dense).double(), model)), 5e-4)

    model.save_pretrained(tmp_path / "saved")
    assert b"precision" not in b"".join(path.read_bytes() for path in (tmp_path / "saved").iterdir())
    assert main(["quantize", str(tmp_path / "dense"), str(tmp_path / "command"), "--scheme", FOUR]) == 0
    assert main(["quantize", str(tmp_path / "command"), str(tmp_path / "again"), "--scheme", FOUR]) == 0
    on_load = type(dense).from_pretrained(tmp_path / "dense", quantization_config=LayeredConfig(FOUR))
    for other in (model, on_load, *(lmm.load_pretrained(tmp_path / x) for x in ("saved", "command", "again"))):
        assert ends(other) == (EIGHT, EIGHT) and is_tied(other) == is_tied(dense)
        assert packed_names(other) == packed_names(model)
        assert_close(logits(other), logits(model), 1e-6)


@pytest.mark.parametrize(
    "options, untied, tied",
    [
        ({"overrides": {"lm_head": FOUR}}, (EIGHT, FOUR), FOUR),
        ({"overrides": {"*.embed_tokens": FOUR}}, (FOUR, EIGHT), FOUR),
        ({"overrides": {"lm_head": None}}, (EIGHT, None), None),
        ({"overrides": {"*.embed_tokens": None}}, (None, EIGHT), None),
        ({"overrides": {"*.up_proj": FOUR, "*": None}}, (None, None), None),
        ({"overrides": {"*": "int8-channel"}}, (EIGHT, "int8-channel"), EIGHT),
        ({"modules_to_not_convert": ["lm_head"]}, (EIGHT, None), None),
        ({"modules_to_not_convert": ["embed_tokens"]}, (None, EIGHT), None),
        ({"filter": lambda name, _: name != "lm_head"}, (EIGHT, None), None),
        ({"filter": lambda name, _: "mlp" in name}, (None, None), None),
    ],
)
@pytest.mark.parametrize("ties", [False, True])
def test_what_is_said_overrules(options, untied, tied, ties, tmp_path):
    models = [quantized(ties, **options)]
    if "filter" not in options:
        llama(tie_word_embeddings=ties).save_pretrained(tmp_path)
        config = LayeredConfig(FOUR, **options)
        models.append(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config))
    for model in models:
        assert ends(model) == ((tied, tied) if ties else untied) and is_tied(model) == ties


def test_a_model_inside_a_module_and_one_with_two_stacks():
    model, _ = architectures.build("t5")
    report = lmm.quantize_model(torch.nn.Sequential(model), FOUR)
    names = {name for name, layer in report.layers.items() if layer.scheme == EIGHT}
    assert names == {"0.shared", "0.encoder.embed_tokens", "0.decoder.embed_tokens", "0.lm_head"}


@pytest.mark.parametrize(
    "kind, heads",
    [
        ("BertForSequenceClassification", {"classifier"}),
        ("BertForQuestionAnswering", {"qa_outputs"}),
        ("BertForPreTraining", {"cls.seq_relationship"}),
        ("RobertaForSequenceClassification", {"classifier.dense", "classifier.out_proj"}),
        ("LlamaForSequenceClassification", {"score"}),
        ("BertModel", set()),
    ],
)
def test_a_task_s_head_stays_dense(kind, heads):
    model = getattr(transformers, kind)(getattr(transformers, kind).config_class(**BERT))
    report = lmm.quantize_model(model, FOUR)
    assert {x.removesuffix(".weight") for x, why in report.dense.items() if why != "an embedding"} == heads
    assert all(report.dense[f"{x}.weight"] == "a task's head" for x in heads)
    assert [x for x in packed_names(model) if "embed" in x] == [
        name for name, x in model.named_parameters() if x is model.get_input_embeddings().weight
    ]
    for head in heads:
        assert lmm.quantize_model(model, None, overrides={head: FOUR}).layers[head].scheme == FOUR


@tied_or_not
def test_the_head_s_input_is_quantized_only_on_request(tied):
    options = {"activation_scheme": "int8-channel", "strategy": "auto:precision=ieee"}
    model = quantized(tied, **options)
    assert (model.lm_head.activation_scheme, model.lm_head.strategy) == (None, options["strategy"])
    assert quantized(tied, overrides={"lm_head": EIGHT}, **options).lm_head.activation_scheme == "int8-channel"


@tied_or_not
def test_a_state_dict_of_saved_tensors_loads(tied, tmp_path):
    (model := quantized(tied)).save_pretrained(tmp_path / "saved")
    other = llama(tie_word_embeddings=tied, initializer_range=0.1)
    lmm.quantize_model(other, FOUR)
    other.save_pretrained(tmp_path / "other")
    for each in (pickle.loads(pickle.dumps(other)), other, lmm.load_pretrained(tmp_path / "other")):
        missing, _ = each.load_state_dict(load_file(tmp_path / "saved" / "model.safetensors"), strict=False)
        assert missing == ["model.embed_tokens.weight"] * tied and torch.equal(logits(each), logits(model))
    assert b"torch_layered_mm" not in pickle.dumps(lmm.dequantize_model(other).get_input_embeddings())


@tied_or_not
@pytest.mark.parametrize("size", [12, 20])
def test_resizing_the_vocabulary_keeps_the_rows(tied, size):
    model = quantized(tied)
    before = logits(model)
    model.resize_token_embeddings(size)
    assert is_tied(model) == tied and logits(model).shape[-1] == size
    assert_close(logits(model)[..., :12], before[..., :12], 1e-4)
    lmm.quantize_model(model, FOUR)
    assert ends(model) == (EIGHT, EIGHT) and is_tied(model) == tied


@tied_or_not
@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"targets": ["lm_head"]},
        {"targets": ["embed_tokens"]},
        {"trainable_token_indices": [1, 4]},
    ],
    ids=str,
)
@pytest.mark.usefixtures("ieee_layers")
def test_peft_trains_the_ends(tied, options):
    model = quantized(tied)
    dense = lmm.dequantize_model(copy.deepcopy(model))
    got, want = (trained(with_lora(x, **options)) for x in (model, dense))
    assert_close(logits(got), logits(want), 1e-4)
    assert_close(logits(got.merge_and_unload()), logits(want.merge_and_unload()), 1e-4)


def test_the_ends_are_found_under_adapters():
    model = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["lm_head"], modules_to_save=["embed_tokens"]))
    report = lmm.quantize_model(model, FOUR)
    names = {name.removeprefix("base_model.model.") for name, x in report.layers.items() if x.scheme == EIGHT}
    assert names == {"lm_head.base_layer", "model.embed_tokens.original_module"}
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all(x.grad is not None for x in model.parameters() if x.requires_grad)


@tied_or_not
def test_an_export_has_their_values(tied, tmp_path):
    lmm.export_pretrained(model := quantized(tied), tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert ("lm_head.weight" in stored) != tied
    for name in stored.keys() & {"lm_head.weight", "model.embed_tokens.weight"}:
        assert torch.equal(stored[name], values_of(model.get_parameter(name)).float())


def test_a_model_s_own_code_may_index_its_embedding():
    weight = quantized(False).get_input_embeddings().weight
    for index in (3, (3, slice(None)), slice(2, 9), TOKENS, [1, 2], (None, slice(2))):
        assert torch.equal(weight[index] + 0, weight.dequantize()[index])
    assert torch.equal(weight[3, :].view(1, 1, -1) + 0, weight.dequantize()[None, 3:4])
