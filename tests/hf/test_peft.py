"""PEFT on a packed model gives what it gives on a dense one with the same values."""

import functools

import peft
import pytest
import torch
import transformers
from torch import nn

import torch_layered_mm as lmm
from tests.checkpoints.helpers import TOKENS, llama, logits
from tests.hf.twins import assert_same_change, packed_names, trained, twins, with_lora
from tests.quant.reference import assert_close, values_of

pytestmark = [
    pytest.mark.filterwarnings("ignore:a weight in .* has become dense"),
    pytest.mark.usefixtures("ieee_layers"),
]


def lora_gradients(model):
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    model(TOKENS, labels=TOKENS).loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


def test_lora_gets_the_gradients_of_the_dequantized_model():
    got, want = map(lora_gradients, twins(llama, "int4-g20"))
    assert got.keys() == want.keys() and len(got) == 28
    for name in want:
        assert_close(got[name], want[name], 1e-4)


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize(
    ("scheme", "options"),
    [("nf4-g16", {}), ("nvfp4", {"use_dora": True}), ("uint2-g16", {"init_lora_weights": "pissa"})],
)
def test_a_merge_keeps_what_was_learnt(scheme, options, safe_merge, tmp_path):
    packed, dense = twins(llama, scheme)
    before, names = logits(dense), packed_names(packed)
    want = logits(trained(with_lora(dense, **options)))
    merged = trained(with_lora(packed, **options)).merge_and_unload(safe_merge=safe_merge)
    assert_same_change(logits(merged), want, before)
    assert packed_names(merged) == {name for name in names if "k_proj" not in name and "down_proj" not in name}
    merged.save_pretrained(tmp_path)
    assert_same_change(logits(lmm.load_pretrained(tmp_path)), want, before)


def test_merging_and_unmerging_changes_nothing():
    model = trained(with_lora(twins(llama)[0]))
    want = logits(model)
    for _ in range(5):
        model.merge_adapter()
        model.unmerge_adapter()
    assert_close(logits(model), want, 1e-4)


@pytest.mark.parametrize("scheme", ["int4-g32", "uint4-g16", "nf4-g64", "mxfp4", "nvfp4"])
def test_quantizing_a_merged_model_again_keeps_what_was_learnt(scheme):
    packed = twins(functools.partial(llama, hidden_size=64, intermediate_size=64), scheme)[0]
    before = logits(packed)
    merged = trained(with_lora(packed), rate=0.05).merge_and_unload()
    want = logits(merged)
    with pytest.warns(UserWarning, match="just off the grid"):
        report = lmm.quantize_model(merged, scheme)
    assert len(report.widened) == 4 and len(report.kept) == 12
    assert all(report.layers[name].scheme.startswith("int8") for name in report.widened)
    assert (logits(merged) - want).norm() < 0.5 * (before - want).norm()


@pytest.mark.parametrize("scheme", ["int4-g32", "uint4-g16", "nf4-g64", "mxfp4", "int8-channel", "e4m3-channel"])
def test_weights_that_are_on_the_grid_or_far_from_it_get_the_scheme(scheme):
    model = llama(hidden_size=64, intermediate_size=64)
    for _ in range(2):
        assert not lmm.quantize_model(model, scheme).widened
        lmm.dequantize_model(model)


def test_a_module_to_save_trains_and_comes_back(tmp_path):
    packed, dense = twins(llama)
    before = logits(dense)
    want, model = (trained(with_lora(x, modules_to_save=["lm_head", "o_proj"])) for x in (dense, packed))
    assert_same_change(logits(model), logits(want), before)
    model.save_pretrained(tmp_path)
    assert_same_change(logits(peft.PeftModel.from_pretrained(twins(llama)[0], tmp_path)), logits(want), before)


def test_a_classifier_s_head_trains():
    def classifier():
        torch.manual_seed(0)
        return transformers.LlamaForSequenceClassification(llama(pad_token_id=0).config)

    models = [with_lora(x, task_type="SEQ_CLS") for x in twins(classifier)]
    for model in models:
        model(input_ids=TOKENS, labels=torch.tensor([1])).loss.backward()
    assert_close(*(model.score.modules_to_save.default.weight.grad for model in models), 1e-4)


def test_an_adapter_on_the_head_loads_onto_a_base_that_stays_packed(tmp_path):
    model = trained(with_lora(twins(llama)[0], ["lm_head"]))
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    packed, dense = twins(llama)
    before, count = logits(dense), len(packed_names(packed))
    for base in (packed, dense):
        assert_same_change(logits(peft.PeftModel.from_pretrained(base, tmp_path)), logits(model), before)
    assert len(packed_names(packed)) == count


def test_an_adapter_s_folder_opens_with_its_packed_base(tmp_path):
    twins(llama)[0].save_pretrained(tmp_path / "base")
    base = lmm.load_pretrained(tmp_path / "base")
    before, model = logits(base), trained(with_lora(base))
    model.save_pretrained(tmp_path / "adapter")
    loaded = lmm.load_pretrained(tmp_path / "adapter")
    assert_same_change(logits(loaded), logits(model), before)
    config = tmp_path / "adapter" / "adapter_config.json"
    config.write_text(config.read_text().replace('"LORA"', '"lora"'))
    with pytest.raises(lmm.InvalidInputError, match=r"adapter_config\.json: PEFT can't load"):
        lmm.load_pretrained(config.parent)
    assert len(packed_names(loaded)) == 16


def test_lora_on_packed_experts():
    def mixtral():
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
        config = transformers.MixtralConfig(**sizes, num_hidden_layers=1, vocab_size=16, initializer_range=0.2)
        return transformers.MixtralForCausalLM(config).eval()

    packed, dense = twins(mixtral)
    before, count = logits(dense), len(packed_names(packed))
    got, want = (
        logits(trained(with_lora(x, [], target_parameters=["experts.down_proj"]), rate=0.2)) for x in (packed, dense)
    )
    assert_same_change(got, want, before)
    assert len(packed_names(packed)) == count


@pytest.mark.parametrize("end", ["merge_and_unload", "unload"])
def test_an_adapter_adds_before_a_fused_activation(end):
    model, x = nn.Sequential(lmm.Linear(32, 8, activation="silu")), torch.randn(5, 32)
    lmm.quantize_model(model, "int4-g16")
    sums = x.double() @ values_of(model[0].weight).T + model[0].bias.double()
    adapted = with_lora(model, ["0"], init_lora_weights=False)
    want = nn.functional.silu(sums + x.double() @ model[0].get_delta_weight("default").double().T)
    assert_close(adapted(x), want)
    model = getattr(adapted, end)()
    assert model[0].activation == "silu"
    assert_close(model(x), nn.functional.silu(sums) if end == "unload" else want)


def test_an_average_leaves_the_frozen_base_packed():
    model = with_lora(twins(llama, search=True)[0])
    average = torch.optim.swa_utils.AveragedModel(model)
    for _ in range(3):
        average.update_parameters(trained(model, steps=1))
    assert packed_names(average.module) == packed_names(model)
    for name in packed_names(model):
        assert torch.equal(values_of(average.module.get_parameter(name)), values_of(model.get_parameter(name)))
