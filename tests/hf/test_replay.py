"""transformers' models really replay, and give what they give without it."""

import copy

import pytest
import torch
import transformers

import torch_layered_mm as lmm
from tests.checkpoints.helpers import TOKENS, llama
from tests.hf import architectures
from tests.hf.twins import letters, with_lora
from tests.quant.reference import assert_close
from torch_layered_mm.hf import growing_cache

pytest.importorskip("llvmlite")
EXACT = "auto:precision=ieee"  # or a last bit could flip the rounding of an activation
PADDED = {
    "input_ids": torch.tensor([[3, 1, 4, 1, 5], [0, 0, 2, 7, 8]]),
    "attention_mask": torch.tensor([[1] * 5, [0, 0, 1, 1, 1]]),
}
LONG = {"max_new_tokens": 24, "eos_token_id": None, "pad_token_id": 0}


@pytest.fixture(autouse=True)
def small_caches(monkeypatch):
    monkeypatch.setattr(growing_cache, "LEAST_ROOM", 16)
    with torch.no_grad():
        yield


def packed(model):
    lmm.quantize_model(model, "int8-g16", strategy=EXACT)
    return model


def causal(kind, **options):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "vocab_size": 64,
    }
    sizes |= {} if kind in ("gpt2", "opt") else {"num_key_value_heads": 1, "head_dim": 16}
    config = transformers.AutoConfig.for_model(
        kind, **sizes, initializer_range=0.2, pad_token_id=0, eos_token_id=2, **options
    )
    return packed(transformers.AutoModelForCausalLM.from_config(config).eval())


def both(model, run):
    """Without and with replay, and the handle."""
    torch.manual_seed(0)
    want, handle = run(model), lmm.replay(model)
    torch.manual_seed(0)
    return run(model), want, handle


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("qwen3", {}),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
        ("phi3", {}),
        ("mistral", {"sliding_window": 4}),
        ("gemma3_text", {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}),
        ("gpt2", {}),
    ],
)
def test_decoders(kind, options):
    def run(model):
        whole = model.generate(**PADDED, **LONG, output_logits=True, return_dict_in_generate=True)
        (cache,) = (x for x in whole.values() if isinstance(x, transformers.DynamicCache))
        return whole.sequences, whole.logits, [x.keys[0] for x in cache.layers], model.generate(**PADDED, **LONG)

    got, want, handle = both(causal(kind, **options), run)
    torch.testing.assert_close(got, want, atol=2e-4, rtol=1e-4)
    assert handle.replayed > 32, handle


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=pytest.mark.full) for kind in architectures.TEXT + architectures.STATE_SPACE]
)
def test_every_architecture_stays_right(kind):
    def run(model):
        options = PADDED | LONG | {"max_new_tokens": 14}
        whole = model.generate(**options, output_logits=True, return_dict_in_generate=True)
        return whole.logits, model.generate(**options)

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(architectures.build(kind)[0].config).eval()
    got, want, handle = both(packed(model), run)
    print(handle)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


def test_a_model_that_can_t_use_a_fixed_cache_stays_right():
    got, want, _ = both(causal("opt", ffn_dim=64, word_embed_proj_dim=32), lambda x: x.generate(**PADDED, **LONG))
    assert torch.equal(got, want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(dtype):
    def run(model):
        cache = transformers.DynamicCache(config=model.config)
        return torch.cat([model(token[None, None], past_key_values=cache).logits for token in TOKENS[0].repeat(2)])

    got, want, handle = both(packed(llama().to(dtype)), run)
    assert_close(got, want, 8 * torch.finfo(dtype).eps)
    assert handle.replayed >= 8


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 5, "top_p": 0.9, "temperature": 1.3, "num_return_sequences": 2},
        {"num_beams": 3},
        {"repetition_penalty": 1.5, "eos_token_id": [7, 9], "min_new_tokens": 8},
        {"generation_config": transformers.GenerationConfig(num_beams=2)},
        {"stopping_criteria": [lambda tokens, scores, **_: torch.tensor([tokens.shape[1] > 14, tokens.shape[1] > 18])]},
    ],
    ids=["sampling", "beams", "ends", "a config", "criteria"],
)
def test_ways_to_generate(options):
    got, want, handle = both(packed(llama()), lambda model: model.generate(**PADDED, **LONG | options))
    assert torch.equal(got, want) and handle.replayed > 3


def test_a_streamer_may_change_the_model_between_tokens():
    class Streamer(list):
        def put(self, tokens):
            self.append(tokens.tolist())
            if len(self) in (1, 9):
                self.model.model.norm.weight = torch.nn.Parameter(torch.full((32,), 2.0 - len(self)))

        def end(self):
            self.append("end")

    def run(model):
        streamer = Streamer()
        streamer.model = model
        model.generate(TOKENS, streamer=streamer, **LONG)
        return streamer

    got, want, handle = both(packed(llama()), run)
    assert got == want and handle.replayed > 10


def test_a_cache_can_be_kept_copied_and_continued():
    def run(model):
        cache = transformers.DynamicCache(config=model.config)
        text = model.generate(TOKENS, past_key_values=cache, **LONG)
        other = copy.deepcopy(cache)
        return [
            model.generate(torch.cat([text, more], 1), past_key_values=x, **LONG)
            for x, more in ((cache, TOKENS), (other, TOKENS[:, :0]))
        ]

    got, want, handle = both(packed(llama()), run)
    assert all(map(torch.equal, got, want)) and handle.replayed > 50


def test_a_pipeline():
    def run(model):
        return transformers.pipeline("text-generation", model, tokenizer=letters(), device="cpu")(
            "a b c", do_sample=False, **LONG
        )

    got, want, handle = both(packed(llama()), run)
    assert got == want and handle.replayed > 10


def test_switching_adapters():
    model = with_lora(packed(llama()), init_lora_weights=False, task_type="CAUSAL_LM")
    model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))

    def run(model):
        texts = []
        for name in ("default", "other"):
            model.set_adapter(name)
            texts.append(model.generate(TOKENS, **LONG))
        with model.disable_adapter():
            return torch.cat([*texts, model.generate(TOKENS, **LONG)])

    got, want, handle = both(model.eval(), run)
    assert torch.equal(got, want) and len(want.unique(dim=0)) == 3 and handle.replayed > 40


@pytest.mark.parametrize("kind", ["t5", "whisper"])
def test_the_decoders_of_sequence_to_sequence_models(kind):
    config = architectures.build(kind)[0].config
    head = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForSpeechSeq2Seq
    model, inputs = packed(head.from_config(config).eval()), TOKENS if kind == "t5" else torch.randn(1, 8, 8)
    model.generation_config.update(
        decoder_start_token_id=1, eos_token_id=63, forced_eos_token_id=None, suppress_tokens=None
    )
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
    got, want, handle = both(model, lambda model: model.generate(inputs, **options).logits)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
    assert handle.replayed >= 7, handle


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "modernbert", "llama"])
def test_whole_texts(kind):
    def run(model):
        masks = [PADDED["attention_mask"].flip(1), torch.ones(2, 5, dtype=torch.int64)]
        return [model(PADDED["input_ids"] + shift, attention_mask=mask)[0] for shift in range(4) for mask in masks]

    got, want, handle = both(packed(architectures.build(kind)[0].eval()), run)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
    assert handle.replayed >= 3, handle


def test_it_leaves_no_trace_in_what_is_saved(tmp_path):
    model = packed(llama())
    want, _, _ = both(model, lambda model: model.generate(TOKENS, **LONG))
    model.save_pretrained(tmp_path)
    assert torch.equal(lmm.load_pretrained(tmp_path).generate(TOKENS, **LONG), want)
    assert not {"forward", "generate"} & vars(copy.deepcopy(model)).keys()
