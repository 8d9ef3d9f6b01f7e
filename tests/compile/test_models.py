"""The pass on GPT-2 and SmolLM2: small ones with random weights, and among the full tests the published ones."""

import pytest
import torch
from torch._inductor.utils import fresh_cache
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

import torch_layered_mm as lmm
from tests.compile.graphs import rewritten
from tests.op.cases import assert_near

TOKENS = torch.arange(14).view(2, 7) * 3


def gpt2_counts(layers):
    # Four products a layer, and the head. Its gelu is spelled out with tanh.
    return {"rewrote addmm": 4 * layers, "rewrote mm": 1, "folded gelu_tanh": layers, "folded residual": 2 * layers}


def llama_counts(layers):
    # Seven products a layer, and the head.
    return {"rewrote mm": 7 * layers + 1, "folded silu": layers, "folded residual": 2 * layers}


def small(family):
    torch.manual_seed(0)
    if family == "gpt2":
        config = GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    else:
        config = LlamaConfig(
            vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
        )
    return AutoModelForCausalLM.from_config(config).eval()


def logits(model):
    return model(TOKENS, use_cache=False).logits


def of_linear_layers(counts):
    """Some releases of transformers compute the rotary angles with a `bmm`."""
    return {what: count for what, count in counts.items() if what != "rewrote bmm"}


@pytest.mark.parametrize(("family", "counts"), [("gpt2", gpt2_counts(2)), ("llama", llama_counts(2))])
def test_small_models(family, counts):
    model = small(family)
    compiled, rewriter = rewritten(logits)
    with torch.no_grad():
        assert_near(compiled(model), logits(model.double()))
    assert of_linear_layers(rewriter.total) == counts


def test_a_quantized_model_has_its_epilogues_folded():
    model = small("llama")
    lmm.quantize_model(model, "int4-g16")
    compiled, rewriter = rewritten(logits)
    with torch.no_grad():
        assert_near(compiled(model), logits(model))
    assert of_linear_layers(rewriter.total) == {"folded silu": 2, "folded residual": 4}


@pytest.mark.full
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_small_models_train(family):
    model, twin = small(family), small(family).double()
    torch.compiler.reset()
    torch.compile(logits, backend="layered", fullgraph=True)(model).square().sum().backward()
    logits(twin).square().sum().backward()
    for ours, plain in zip(model.parameters(), twin.parameters(), strict=True):
        assert_near(ours.grad, plain.grad)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "counts"),
    [("openai-community/gpt2", gpt2_counts(12)), ("HuggingFaceTB/SmolLM2-135M-Instruct", llama_counts(30))],
)
def test_published_models(name, counts, caplog):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    torch.compiler.reset()
    with fresh_cache(), torch.no_grad(), caplog.at_level("INFO", "torch_layered_mm.compile"):
        assert_near(torch.compile(logits, backend="layered", fullgraph=True)(model), logits(model))
    (summary,) = (record.getMessage() for record in caplog.records if record.name == "torch_layered_mm.compile")
    items = (item.split(": ") for item in summary.split(", "))
    assert of_linear_layers({what: int(count) for what, count in items}) == counts
