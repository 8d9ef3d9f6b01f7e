"""Exported graphs, run by ONNX Runtime."""

import collections

import onnx
import onnxruntime
import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim

import torch_layered_mm as lmm
from tests.native.cases import Layers, assert_computes, inputs
from tests.op.cases import CASES, MM, assert_near, make, reference
from torch_layered_mm.quant.formats import FORMATS

N, K = 24, 320
ROWS = {0: Dim.DYNAMIC}


def exported(model, example, path, **options):
    """A function that runs the file, and the count of each operator in it."""
    torch.onnx.export(model.eval(), example, path, verbose=False, external_data=False, **options)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)

    def run(*tensors):
        feed = {given.name: x.numpy() for given, x in zip(session.get_inputs(), tensors, strict=True)}
        return [*map(torch.from_numpy, session.run(None, feed))]

    return run, collections.Counter(node.op_type for node in onnx.load(path).graph.node)


class Each(nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


def layer(scheme, activation_scheme=None, **options):
    torch.manual_seed(0)
    made = lmm.Linear(K, N, activation_scheme=activation_scheme)
    made.weight = nn.Parameter(lmm.quantize(made.weight.detach(), scheme, **options), requires_grad=False)
    return made


def assert_layers(layers, path, rounded=lambda x, layer: x):
    model = Each(layers)
    run, operators = exported(model, (torch.randn(2, K),), path, dynamic_shapes=(ROWS,))
    x = torch.randn(5, K)
    for out, each in zip(run(x), model, strict=True):
        assert_near(out, rounded(x, each).double() @ each.weight.dequantize().double().T + each.bias.detach())
    return operators


def test_the_usual_weights_go_to_the_runtimes_own_operator(tmp_path):
    schemes = ("int4-g128", "uint4-g32", "int8-channel", "iq4-g32")
    operators = assert_layers([*map(layer, schemes)], tmp_path / "m.onnx")
    assert operators["MatMulNBits"] == len(schemes)


@pytest.mark.slow
def test_every_format_and_layout(tmp_path):
    layers = [layer(f"{name}-g64") for name in FORMATS]
    layers += map(layer, ("mxfp4", "mxfp8", "nvfp4", "int4-g24", "int4-tensor", "e4m3-b16x128", "uint4-b8x32-mn"))
    layers += layer("int4-g32", store=torch.int32), layer("uint3-g32", store=torch.int32)
    layers += layer("int8-g32", store=torch.int8), layer("e4m3-channel", store=torch.float8_e4m3fn)
    assert_layers(layers, tmp_path / "m.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["uint4k32-g256", "nvfp4"])
def test_an_embedding_stays_packed_in_the_file(scheme, tmp_path):
    lmm.quantize_model(model := nn.Sequential(nn.Embedding(4096, 256)), scheme, overrides={"0": scheme})
    run, _ = exported(model, (tokens := torch.tensor([[1, 4095, 3]]),), path := tmp_path / "m.onnx")
    assert_near(run(tokens)[0], model[0].weight.dequantize()[tokens])
    assert path.stat().st_size < 1.1 * model[0].weight.nbytes


def test_a_zero_point_past_the_last_code(tmp_path):
    each = layer("uint4-g32")
    each.weight.zero.fill_(16)  # as GPTQ's checkpoints have
    assert_layers([each], tmp_path / "m.onnx")


@pytest.mark.parametrize(
    "schemes",
    [("int8-channel",), pytest.param(("int8-g32", "uint4-g64", "e4m3-channel", "e5m2-g128"), marks=pytest.mark.slow)],
)
def test_quantized_activations(schemes, tmp_path):
    def rounded(x, layer):
        return lmm.quantize(x, layer.activation_scheme, scale_dtype=torch.float32).dequantize()

    operators = assert_layers([layer("int8-channel", scheme) for scheme in schemes], tmp_path / "m.onnx", rounded)
    assert operators["MatMulInteger"] == schemes.count("int8-channel")


def test_activations_without_a_form_are_refused(tmp_path):
    with pytest.raises(torch.onnx.OnnxExporterError, match="ONNX has no form for quantizing to nvfp4"):
        exported(layer("nvfp4", "nvfp4"), (torch.randn(2, K),), tmp_path / "m.onnx")


@pytest.mark.slow
def test_every_call(tmp_path):
    calls = [make(name, torch.float32) for name in CASES]

    class Calls(nn.Module):
        def forward(self, *operands):
            return [MM(**call | {"lhs": lhs}) for call, lhs in zip(calls, operands, strict=True)]

    run, _ = exported(Calls(), operands := tuple(call["lhs"].contiguous() for call in calls), tmp_path / "m.onnx")
    for out, call in zip(run(*operands), calls, strict=True):
        assert_near(out, reference(**call))


@pytest.mark.slow
def test_experts(tmp_path):
    with pytest.warns(UserWarning, match="can't express batch_invariant"):
        run, operators = exported(model := Layers(), inputs(7), tmp_path / "m.onnx", dynamic_shapes=(ROWS, ROWS))
    for tokens in (1, 9):
        assert_computes(run, model, tokens)
    assert operators["MatMulNBits"] == 4


def assert_embeds_alike(model, path, slack):
    example = {"input_ids": torch.randint(60, (2, 9)), "attention_mask": torch.ones(2, 9, dtype=torch.long)}
    sizes = {name: {0: Dim.DYNAMIC, 1: Dim.DYNAMIC} for name in example}
    run, operators = exported(model, (), path, kwargs=example, dynamic_shapes=sizes)
    tokens, mask = torch.randint(60, (3, 14)), (torch.arange(14) < torch.tensor([[14], [9], [5]])).long()
    assert path.stat().st_size < model.get_memory_footprint() + slack
    want = lmm.dequantize_model(model).double()(tokens, mask).last_hidden_state
    torch.testing.assert_close(run(tokens, mask)[0].double(), want, rtol=0, atol=1e-4)
    return operators


@pytest.mark.slow
@pytest.mark.parametrize("scheme", [None, "int4-g32"])
def test_an_encoder(scheme, tmp_path):
    config = transformers.BertConfig(
        vocab_size=4096, hidden_size=256, intermediate_size=2048, num_hidden_layers=1, num_attention_heads=2
    )
    lmm.quantize_model(model := transformers.BertModel(config), scheme)
    assert assert_embeds_alike(model, tmp_path / "m.onnx", 400_000)["MatMulNBits"] == (7 if scheme else 0)


@pytest.mark.full
@pytest.mark.parametrize("scheme", ["int8-channel", "int4-g32"])
def test_minilm(scheme, tmp_path):
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    lmm.quantize_model(model, scheme)
    assert_embeds_alike(model, tmp_path / "m.onnx", model.get_memory_footprint() // 10)
