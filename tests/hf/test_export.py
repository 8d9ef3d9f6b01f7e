"""The ways out: `dequantize_model`, `export_pretrained` and `layered-mm quantize`."""

import json

import pytest
import torch
import transformers
from torch import nn

import torch_layered_mm as lmm
from tests.checkpoints.helpers import gpt2, llama, logits
from tests.hf import test_experts
from tests.hf.engines import with_one_largest_value
from tests.quant.reference import assert_close
from torch_layered_mm.cli import main

pytestmark = [pytest.mark.filterwarnings("ignore:the export is valid"), pytest.mark.usefixtures("ieee_layers")]

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}


def opened_by_compressed_tensors(folder):
    pytest.importorskip("transformers", "5.27", "older ones don't run compressed-tensors' newer releases")
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()) and not any(isinstance(module, lmm.Linear) for module in model.modules())
    return model


@pytest.mark.parametrize(
    "make", [llama, gpt2, test_experts.build, lambda: llama(tie_word_embeddings=True, mlp_bias=True)]
)
@pytest.mark.parametrize("way", [lmm.dequantize_model, lambda model: model.dequantize()])
def test_a_dequantized_model_is_plain_again(make, way, tmp_path):
    model, plain = make(), make()
    lmm.quantize_model(model, "uint4-g16", overrides={"lm_head": "int8-channel"})
    lmm.fuse_swiglu(model)
    want = logits(model)
    assert way(model) is model
    assert {name: type(x) for name, x in model.named_modules()} == {name: type(x) for name, x in plain.named_modules()}
    assert [(name, x.shape, type(x)) for name, x in model.named_parameters()] == [
        (name, x.shape, nn.Parameter) for name, x in plain.named_parameters()
    ]
    model.save_pretrained(tmp_path)
    assert "layered" not in (tmp_path / "config.json").read_text()
    for other in (model, type(model).from_pretrained(tmp_path)):
        assert_close(logits(other), want, 1e-4)


@pytest.mark.parametrize(
    "scheme",
    ["int4-g32", "uint4-g16", "int2-g32", "uint2-channel", "int8-channel", "uint8-tensor", "e4m3-channel",
     "e4m3-tensor", "e4m3-b16x32", "int4-b16x16", "nvfp4", "mxfp4", "mxfp8", "int3-g32", "uint5-g16", "int6-channel"],
)  # fmt: skip
def test_an_export_keeps_its_codes_and_opens_in_compressed_tensors(scheme, tmp_path):
    model = llama(**SIZES).to(torch.bfloat16 if "fp" in scheme else torch.float32)  # it decodes those to bfloat16
    lmm.quantize_model(with_one_largest_value(model), scheme, modules_to_not_convert=["lm_head"])
    lmm.export_pretrained(model, tmp_path)
    for (name, ours), theirs in zip(model.named_parameters(), lmm.load_pretrained(tmp_path).parameters(), strict=True):
        if "proj" in name:
            assert ours.scheme.format == theirs.scheme.format
            assert torch.equal(ours.codes, theirs.codes) and torch.equal(ours.scale.float(), theirs.scale.float())
    assert_close(logits(opened_by_compressed_tensors(tmp_path)), logits(model), 0.04 if "fp" in scheme else 1e-4)


@pytest.mark.parametrize("scheme", ["int6k16-g32", "iq4k32-channel"])
def test_two_levels_are_exported_as_one(scheme, tmp_path):
    lmm.quantize_model(model := llama(**SIZES), scheme, modules_to_not_convert=["lm_head"])
    lmm.export_pretrained(model, tmp_path)
    assert_close(logits(opened_by_compressed_tensors(tmp_path)), logits(model), 1e-4)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "fused", "tied", "W8A8"])
def test_an_export_of_a_whole_model(kind, tmp_path):
    model = test_experts.build(kind) if "m" in kind else llama(**SIZES, tie_word_embeddings=kind == "tied")
    if kind == "W8A8":
        lmm.quantize_model(model, "int8-channel", activation_scheme="int8-channel")
    elif "m" in kind:  # transformers reads experts in one scheme, with no zero point
        lmm.quantize_model(model, "int4-g16", overrides={"*.o_proj": "uint8-channel"})
    else:
        lmm.quantize_model(model, "uint4-g16", overrides={"*.down_proj": "int8-channel", "lm_head": "int8-g32"})
    if kind == "fused":
        assert lmm.fuse_swiglu(model)
    want = logits(model)
    lmm.export_pretrained(model, tmp_path)
    assert torch.equal(logits(model), want) and model.config.quantization_config.quant_method == "layered_mm"
    for opened in (lmm.load_pretrained, opened_by_compressed_tensors):
        assert_close(logits(opened(tmp_path)), want, 0.1 if kind == "W8A8" else 1e-4)


@pytest.mark.parametrize(
    ("make", "scheme", "message"),
    [(llama, "nf4-g16", "it is nf4-g16"), (llama, "e5m2-channel", "e5m2"), (llama, "int4-g20", "short last group"),
     (llama, "int4-g16-mn", "packed along N"), (llama, None, "no quantized layer"), (gpt2, "int4-g16", "Conv1D"),
     (lambda: test_experts.build("gpt_oss"), "mxfp4", "a layer for each expert")],
)  # fmt: skip
def test_an_export_is_refused_before_anything_is_written(make, scheme, message, tmp_path):
    lmm.quantize_model(model := make(), scheme)
    with pytest.raises(lmm.InvalidInputError, match=message):
        lmm.export_pretrained(model, tmp_path / "out")
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("format", ["layered_mm", "compressed-tensors"])
@pytest.mark.parametrize("make", [llama, test_experts.build])
def test_the_quantize_command(make, format, tmp_path, capsys):
    (model := make()).save_pretrained(tmp_path / "dense")
    (tmp_path / "dense" / "tokenizer.json").write_text("{}")
    command = ["quantize", str(tmp_path / "dense"), str(tmp_path / "out"), "--scheme", "int4-g16", "--format", format]
    assert main([*command, "--skip", "lm_head"]) == 0
    report = lmm.quantize_model(model, "int4-g16", modules_to_not_convert=["lm_head"])
    assert str(report).splitlines()[0] in capsys.readouterr().out and (tmp_path / "out" / "tokenizer.json").exists()
    assert json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]["quant_method"] == format
    assert_close(logits(lmm.load_pretrained(tmp_path / "out")), logits(model), 1e-5)
    assert main(command) == 2 and "exists already" in capsys.readouterr().err


def test_an_interrupted_or_refused_command_leaves_nothing(tmp_path, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    llama().save_pretrained(tmp_path / "dense")
    (tmp_path / "dense" / "tokenizer.json").write_text("{}")
    monkeypatch.setattr("shutil.copyfile", interrupt)
    command = ["quantize", str(tmp_path / "dense"), str(tmp_path / "out"), "--scheme"]
    assert main([*command, "int4-g16"]) == 130
    assert main([*command, "nf4-g16", "--format", "compressed-tensors"]) == 2
    assert main([*command, "nf4"]) == 2 and "such as 'nf4-g64'" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["dense"]
