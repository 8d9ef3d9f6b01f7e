import copy
import weakref

import pytest
import torch
from torch import nn

import torch_layered_mm as lmm
from tests.checkpoints.helpers import gpt2, llama, logits
from tests.quant.memory import peak_bytes
from tests.quant.reference import assert_close, values_of
from torch_layered_mm.nn import convert


def press_ctrl_c():
    raise KeyboardInterrupt


def stack(count=12, size=32):
    return nn.Sequential(*(nn.Linear(size, size) for _ in range(count)))


@pytest.mark.parametrize("make", [llama, gpt2])
@pytest.mark.parametrize("scheme", [None, "int8-channel", "int4-g20"])
def test_a_model_matches_itself_with_dequantized_weights(make, scheme):
    model, dense = make(), make()
    report = lmm.quantize_model(model, scheme, strategy="auto:precision=ieee")
    assert len(report.layers) == (0 if scheme is None else 16 if make is llama else 10)
    for name, entry in report.layers.items():
        weight, values = dense.get_submodule(name).weight, values_of(model.get_submodule(name).weight).float()
        values = values.T if ".c_" in name else values
        before = make().get_submodule(name).weight
        assert entry.error == pytest.approx(((values - before).norm() / before.norm()).item(), rel=1e-4)
        weight.data = values
    assert not any(type(module).__name__ == "Conv1D" or type(module) is nn.Linear for module in model.modules())
    assert_close(logits(model), logits(dense))
    assert torch.equal(logits(copy.deepcopy(model)), logits(model))


def test_the_report_gives_a_reason_for_each_dense_weight():
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(8, 32), "head": nn.Linear(32, 8, bias=False), "positions": nn.Embedding(8, 32),
            "odd": nn.Linear(33, 8), "skipped": nn.Linear(32, 8), "kept": nn.Linear(32, 8), "wide": nn.Linear(32, 8),
            "plain": nn.Linear(32, 8), "experts": nn.ParameterList([torch.ones(2, 8, 32)]),
            "attention": nn.MultiheadAttention(8, 1),
        }
    )  # fmt: skip
    model.head.weight = model.embed.weight
    before = sum(weight.nbytes for weight in model.parameters())
    report = lmm.quantize_model(
        model, "int4-g16", filter=lambda name, module: name != "skipped", overrides={"kept": None, "w*": "int8-channel"}
    )
    assert {name: entry.scheme for name, entry in report.layers.items()} == {
        "wide": "int8-channel",
        "plain": "int4-g16",
    }
    assert (report.bytes_before, report.bytes_after) == (before, before - 2048 + 288 + 192)
    reasons = {
        "embed.weight": "tied", "head.weight": "tied", "positions.weight": "embedding", "odd.weight": "33 values",
        "skipped.weight": "filter", "kept.weight": "None", "experts.0": "3-D",
        "attention.in_proj_weight": "not a linear", "attention.out_proj.weight": "variant of nn.Linear",
    }  # fmt: skip
    assert report.dense.keys() == reasons.keys()
    assert all(word in report.dense[name] and name in str(report) for name, word in reasons.items())
    assert (
        type(model.skipped) is nn.Linear and type(model.head) is lmm.Linear and model.head.weight is model.embed.weight
    )


def test_ties_and_hooks_hold():
    model, seen = stack(3), []
    model[1].weight = model[0].weight
    model[2].weight.data = model[0].weight.data
    model[1].register_forward_hook(lambda *_: seen.append(1))
    with pytest.raises(lmm.InvalidInputError, match="different schemes"):
        lmm.quantize_model(model, "int4-g16", overrides={"1": "int8-channel"})
    lmm.quantize_model(model, "int4-g16")
    assert model[0].weight is model[1].weight is model[2].weight and not model[0].weight.requires_grad
    model(torch.ones(32))
    assert seen == [1]


def test_an_embedding_shares_a_quantized_head_on_request():
    model, dense = llama(tie_word_embeddings=True), llama(tie_word_embeddings=True)
    assert not lmm.quantize_model(model, None, overrides={"*": None}).layers
    lmm.quantize_model(model, None, overrides={"lm_head": "uint4-g16"}, strategy="auto:precision=ieee")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    dense.lm_head.weight.data = values_of(model.lm_head.weight).float()
    assert_close(logits(model), logits(dense))
    assert_close(logits(torch.compile(model, backend="aot_eager", fullgraph=True)), logits(dense))


@pytest.mark.parametrize(
    "failure", ["nan", "filter", "interrupt", "interrupted swap", "pattern", "scheme", "activations"]
)
def test_a_failure_leaves_the_model_as_it_was(failure, monkeypatch):
    model, options, expected = stack(), {"scheme": "int8-channel"}, lmm.InvalidInputError
    if failure == "nan":
        model[11].weight.data[0, 0] = torch.nan
    elif failure == "filter":
        options["filter"], expected = lambda name, _: 1 / (int(name) - 11), ZeroDivisionError
    elif failure == "interrupt":
        results, expected = iter(range(10)), KeyboardInterrupt
        monkeypatch.setattr(convert, "relative_error", lambda *_: next(results, -1) < 0 and press_ctrl_c())
    elif failure == "interrupted swap":
        expected, swap = KeyboardInterrupt, convert.convert_to_linear

        def swap_until_the_seventh(module, weight):
            return press_ctrl_c() if module is model[7] else swap(module, weight)

        monkeypatch.setattr(convert, "convert_to_linear", swap_until_the_seventh)
    else:
        changes = {"pattern": {"overrides": {"typo": None}}, "scheme": {"scheme": "int4-b2x2x2"}}
        options.update(changes.get(failure, {"scheme": None, "activation_scheme": "int8-channel"}))
    before = [(type(layer), id(layer.weight)) for layer in model]
    with pytest.raises(expected, match="11.weight holds NaN" if failure == "nan" else None):
        lmm.quantize_model(model, **options)
    assert [(type(layer), id(layer.weight)) for layer in model] == before


def test_peak_memory_is_both_models_and_the_work_on_one_layer():
    def peak(count):
        def build_and_quantize():
            model = stack(count, 128)
            first, expected = weakref.ref(model[0].weight), lmm.quantize(model[-1].weight, "int8-channel")
            lmm.quantize_model(model, "int8-channel")
            assert first() is None and torch.equal(model[-1].weight.codes, expected.codes)

        return peak_bytes(build_and_quantize) - count * (128 * 129 * 4 + 128 * 132)

    assert peak(40) <= peak(8)


def test_a_meta_model_takes_a_state_dict():
    source, x = stack(2), torch.randn(32)
    with torch.device("meta"):
        model = stack(2)
    assert lmm.quantize_model(model, "uint4-g16").bytes_after == lmm.quantize_model(source, "uint4-g16").bytes_after
    model.to_empty(device="cpu").load_state_dict(source.state_dict())
    assert torch.equal(model(x), source(x))


def test_progress(capsys):
    lmm.quantize_model(stack(2), "int4-g16")
    assert not capsys.readouterr().err
    lmm.quantize_model(stack(2), "int4-g16", progress=True)
    assert "2/2" in capsys.readouterr().err


def test_a_strategy_reaches_every_converted_layer():
    model = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 16), nn.Linear(16, 8))
    with pytest.raises(lmm.InvalidConfigError, match="precision is 'int4'"):
        lmm.quantize_model(model, "int4-g32", strategy="auto:precision=int4")
    assert type(model[0]) is nn.Linear
    options = {"overrides": {"1": None}, "filter": lambda name, _: name != "2"}
    lmm.quantize_model(model, "int4-g32", strategy=lmm.Strategy(precision="int8"), **options)
    assert [getattr(layer, "strategy", None) for layer in model] == ["auto:precision=int8"] * 2 + [None]
    for dtype in (torch.float32, torch.bfloat16):
        model.to(dtype)(torch.ones(2, 64, dtype=dtype, requires_grad=True)).sum().backward()
    lmm.quantize_model(model, "int4-g32", **options)
    assert model[0].strategy == "auto:precision=int8"
