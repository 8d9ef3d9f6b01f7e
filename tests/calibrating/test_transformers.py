"""Calibration of transformers' models."""

import copy

import pytest
import torch
import transformers

import torch_layered_mm as lmm
from tests.checkpoints.helpers import gpt2, llama, logits
from tests.hf import architectures
from tests.hf.test_experts import build as mixture
from tests.hf.twins import letters, with_lora
from tests.quant.reference import values_of
from torch_layered_mm.cli import main
from torch_layered_mm.hf import LayeredConfig, sampling

QUICK = ["t5", "mamba", "albert", "vit", "whisper"]


def tokens(rows=32, seed=0, count=16):
    return torch.randint(2, count, (rows, 16), generator=torch.Generator().manual_seed(seed))


def codes(model):
    return [x.codes.tolist() for x in model.parameters() if isinstance(x, lmm.QuantizedTensor)]


def quantized(dense, scheme="int4-g16", **options):
    model = copy.deepcopy(dense)
    return model, lmm.quantize_model(model, scheme, **options)


@torch.no_grad()
def kl(model, dense, ids):
    twin = architectures.with_values_of(copy.deepcopy(dense), model)
    got, want = (x(ids).logits.double().log_softmax(-1) for x in (twin, dense))
    return ((want - got) * want.exp()).sum(-1).mean().item()


@pytest.mark.parametrize("build", [llama, gpt2])
def test_a_model_s_own_text_lowers_its_divergence_and_repeats_by_the_seed(build):
    dense = build()
    dense.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0, num_beams=2)
    chance, config = torch.get_rng_state(), dense.config.to_dict()
    model, report = quantized(dense, calibration="self")
    assert torch.equal(torch.get_rng_state(), chance) and model.config.use_cache == config["use_cache"]
    assert not report.uncalibrated and report.divergence.measure == "KL"
    assert kl(model, dense, tokens()) < 0.8 * kl(quantized(dense)[0], dense, tokens())
    assert codes(model) == codes(quantized(dense, calibration="self")[0])
    assert codes(model) != codes(quantized(dense, calibration="self", seed=1)[0])


def test_sampled_tokens_follow_the_model_whatever_its_generation_config():
    model = llama()
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0, no_repeat_ngram_size=2)
    text = sampling.own_text(model, 0, False)
    assert text.shape == (sampling.ROWS, sampling.LENGTH)
    predicted = model(text).logits[:, :-1].log_softmax(-1)
    entropy = -(predicted * predicted.exp()).sum(-1).mean()
    assert -predicted.gather(2, text[:, 1:, None]).mean().item() == pytest.approx(entropy.item(), rel=0.03)


def test_the_report_s_kl_is_that_of_the_rows_that_were_set_aside():
    dense, ids = llama(tie_word_embeddings=True), tokens()
    model, report = quantized(dense, calibration=ids, strategy="auto:precision=ieee")
    assert report.divergence.value == pytest.approx(kl(model, dense, ids[-2:]), rel=1e-3)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    _, rounding = quantized(dense, "int8-channel", activation_scheme="int4-channel", calibration=ids)
    assert rounding.divergence.value > 20 * quantized(dense, "int8-channel", calibration=ids)[1].divergence.value


def test_token_ids_in_any_form_give_the_same_codes():
    dense, ids = llama(), tokens()
    want = codes(quantized(dense, calibration=ids)[0])
    encoding = transformers.BatchEncoding({"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids})
    for form in (ids.numpy(), ids.to(torch.int16), [ids], encoding, {"input_ids": ids.tolist()}):
        assert codes(quantized(dense, calibration=form)[0]) == want
    for form in (
        ids.tolist(),
        list(ids),
        ids.flatten(),
        ids.flatten().tolist() * 9,
        torch.utils.data.DataLoader(ids, 8),
    ):
        assert not quantized(dense, calibration=form)[1].uncalibrated


def test_padding_is_left_out():
    dense, ids = llama(), tokens()
    mask = (torch.arange(16) < 9).expand(32, 16)
    first, second = (
        quantized(dense, calibration={"input_ids": ids.where(mask, pad), "attention_mask": mask.long()})
        for pad in (0, 1)
    )
    assert codes(first[0]) == codes(second[0]) and first[1].divergence.outputs == 2 * 9


@pytest.mark.parametrize(
    ("kind", "calibration", "message"),
    [
        ("bert", "self", "no transformers model that can generate"),
        ("llama", torch.tensor([[1, 64]]), "token id 64; expected the model's own, from 0 to 63"),
        ("llama", torch.ones(2, 8), "expected rows of token ids"),
        ("llama", [[], []], "is empty"),
    ],
)
def test_refusals(kind, calibration, message):
    with pytest.raises(lmm.InvalidInputError, match=message):
        lmm.quantize_model(architectures.build(kind)[0], "int4-g16", calibration=calibration)


@pytest.mark.slow
def test_a_decoder_s_input_is_sampled_where_it_is_missing():
    whisper = transformers.WhisperForConditionalGeneration(architectures.build("whisper")[0].config)
    with pytest.raises(lmm.InvalidInputError, match="starts from input_features"):
        lmm.quantize_model(whisper, "int4-g16", calibration="self")
    t5 = architectures.build("t5")[0]
    t5.generation_config.decoder_start_token_id = t5.generation_config.bos_token_id = None
    with pytest.raises(lmm.InvalidInputError, match="decoder_start_token_id"):
        lmm.quantize_model(t5, "int4-g16", calibration="self")
    t5.generation_config.decoder_start_token_id = 0
    for model, calibration in ((whisper.bfloat16(), torch.randn(16, 8, 8)), (t5, "self"), (t5, tokens())):
        _, report = quantized(model, calibration=calibration)
        assert not report.uncalibrated and report.divergence.measure == "KL"


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in QUICK else pytest.mark.full) for kind in architectures.ALL]
)
@pytest.mark.slow
def test_each_architecture(kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {kind}")
    dense, inputs = architectures.build(kind)

    def varied(x):
        return torch.randn_like(x) if x.is_floating_point() else x.where(x == 63, torch.randint_like(x, 3, 60))

    calibration = [{name: varied(torch.cat([x] * 16)) for name, x in inputs.items()} for _ in range(3)]
    is_own = kind in architectures.TEXT + architectures.STATE_SPACE + architectures.SEQUENCE_TO_SEQUENCE
    if is_own:
        dense.generation_config.decoder_start_token_id = 1
    model, report = quantized(dense.eval(), "uint8-g16", calibration="self" if is_own else calibration, bits=12)
    # WavLM's attention reads its layers' weights, and calls none of them.
    uncalibrated = [name for name in report.uncalibrated if kind != "wavlm" or ".attention." not in name]
    assert len(uncalibrated) < len(report.layers) / 2 and report.divergence.value < 0.02
    got, want = (architectures.output(x, inputs, torch.float32) for x in (model, dense))
    assert (got - want).norm() < 0.03 * want.norm()


@pytest.mark.parametrize(("kind", "scheme"), [("mixtral", "nvfp4"), ("gpt_oss", "uint4-g16")])
def test_experts_are_calibrated_on_their_own_tokens(kind, scheme):
    dense, ids = mixture(kind), tokens(128, count=16)
    model, report = quantized(dense, scheme, calibration=ids)
    searched, _ = quantized(dense, scheme)
    calls, name = [], "model.layers.0.mlp.experts"
    dense.get_submodule(name).register_forward_pre_hook(lambda _, *given: calls.append(given), with_kwargs=True)
    dense(tokens(64, 1))
    (args, kwargs), twins = calls[0], [architectures.with_values_of(copy.deepcopy(dense), x) for x in (model, searched)]
    ours, theirs, want = (x.get_submodule(name)(*args, **kwargs) for x in (*twins, dense))
    assert (ours - want).norm() < 0.8 * (theirs - want).norm()
    assert not any(name in layer for layer in report.uncalibrated)


def test_an_expert_without_tokens_keeps_the_search_s_codes():
    dense, name = mixture("gpt_oss"), "model.layers.0.mlp.experts.down_proj"
    dense.model.layers[0].mlp.router.bias.data[1] = -1e4
    model, report = quantized(dense, calibration=tokens(64))
    assert report.uncalibrated[name] == "1 of its 4 experts saw fewer than 32 tokens"
    ours, theirs = (values_of(x.get_parameter(name)) for x in (model, quantized(dense)[0]))
    assert [torch.equal(a, b) for a, b in zip(ours, theirs, strict=True)] == [False, True, False, False]


@pytest.mark.usefixtures("ieee_layers")
@pytest.mark.filterwarnings("ignore:the export is valid")
@pytest.mark.parametrize("build", [llama, mixture])
def test_a_budget_is_kept_exports_and_can_be_passed_back(build, tmp_path):
    dense = build()
    model, report = quantized(dense, calibration=tokens(), bits=7.5)
    layers = {name: x for name, x in report.layers.items() if "layers" in name}
    count = sum(x.numel() for name, x in model.named_parameters() if name.removesuffix(".weight") in layers)
    assert 6 < report.bits == 8 * sum(x.nbytes for x in layers.values()) / count <= 7.5
    assert (
        {"int5-g16", "int8-channel"} <= {x.scheme for x in layers.values()} <= {"int5-g16", "int6-g16", "int8-channel"}
    )
    assert codes(quantized(dense, calibration=tokens(), overrides=report.overrides)[0]) == codes(model)
    lmm.export_pretrained(model, tmp_path)
    torch.testing.assert_close(logits(lmm.load_pretrained(tmp_path)), logits(model))


def test_fused_layers_keep_one_global_scale_and_a_named_head_is_calibrated(tmp_path):
    dense = llama(tie_word_embeddings=True)
    options = {"scheme": "nvfp4", "overrides": {"lm_head": "iq4-g16"}}
    model, _ = quantized(dense, **options, calibration=tokens())
    attention = model.model.layers[0].self_attn
    assert attention.q_proj.weight.global_scale == attention.v_proj.weight.global_scale
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert not torch.equal(model.lm_head.weight.codes, quantized(dense, **options)[0].lm_head.weight.codes)


def test_through_an_adapter_and_fused_mlps():
    lmm.fuse_swiglu(dense := llama())
    model, report = quantized(with_lora(dense, init_lora_weights=False), calibration="self", bits=7)
    assert not report.uncalibrated and report.overrides
    assert all(x.requires_grad and x.grad is None for name, x in model.named_parameters() if "lora" in name)


def test_quantized_inputs_get_no_negative_scale_and_an_export_warns_of_one(tmp_path):
    for options in ({}, {"calibration": tokens()}):
        model, _ = quantized(llama(), activation_scheme="int8-channel", **options)
        assert all((x.scale > 0).all() for x in model.parameters() if isinstance(x, lmm.QuantizedTensor))
    model, _ = quantized(llama())
    model.model.layers[0].mlp.down_proj.activation_scheme = "int8-channel"
    with pytest.warns(UserWarning) as caught:
        lmm.export_pretrained(model, tmp_path)
    assert any("negative scales" in str(x.message) for x in caught)


@pytest.fixture
def folder(tmp_path):
    llama().save_pretrained(tmp_path / "dense")
    letters().save_pretrained(tmp_path / "dense")
    return tmp_path / "dense"


def command(folder, out, *options):
    return main(["quantize", str(folder), str(folder.with_name(out)), "--scheme", "int4-g16", *map(str, options)])


def test_the_command_gives_what_the_function_gives(folder, capsys):
    assert command(folder, "out", "--calibration", "self", "--bits", 7) == 0
    model, report = quantized(llama(), calibration="self", bits=7)
    assert str(report) in capsys.readouterr().out
    assert codes(lmm.load_pretrained(folder.with_name("out"))) == codes(model)
    assert command(folder.with_name("out"), "again", "--calibration", "self") == 2
    assert "expected its dense original" in capsys.readouterr().err


def test_a_text_file_gives_the_same_model_however_it_was_saved(folder, tmp_path, capsys):
    text = "\n".join(" ".join(letters().convert_ids_to_tokens(row)) for row in tokens(400))
    for name, saved in {"clean": text, "windows": "\ufeff" + text.replace("\n", "\r\n") + "\r\n"}.items():
        (tmp_path / "text").write_bytes(saved.encode())
        assert command(folder, name, "--calibration", tmp_path / "text") == 0
    printed = capsys.readouterr().out
    assert "set aside" in printed and "not calibrated" not in printed
    assert codes(lmm.load_pretrained(tmp_path / "clean")) == codes(lmm.load_pretrained(tmp_path / "windows"))
    files = {"a": (b" \n", "is empty"), "b": (text.encode("utf-16"), "UTF-8"), "c.jsonl": (b"{}", "records")}
    for name, (content, cause) in (files | {"d": (text.encode("utf-16-le"), "not UTF-8")}).items():
        (tmp_path / name).write_bytes(content)
        assert command(folder, "out", "--calibration", tmp_path / name) == 2
        assert cause in capsys.readouterr().err
    assert command(folder, "out", "--calibration", "slef") == 2 and not (tmp_path / "out").exists()


def test_two_bits_warn_while_loading_too(folder):
    with pytest.warns(UserWarning, match="without calibration"):
        transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=LayeredConfig("int2-g16"))
