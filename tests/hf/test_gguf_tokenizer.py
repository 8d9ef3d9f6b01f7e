"""The tokenizer of a GGUF file whose architecture `AutoTokenizer` doesn't open."""

import pytest
import torch
import transformers

import torch_layered_mm as lmm
from tests.hf.gguf_cases import CASES
from tests.hf.gguf_converter import byte_tokens, write
from torch_layered_mm.cli import main
from torch_layered_mm.hf.readers.gguf.splits import SPLITS
from torch_layered_mm.hf.repository import Repository

TEXT = "the 1234 theThe it's 你好the é\n\n  x/\n<｜User｜>1 2"


def pieces(model):
    """The keys of a SentencePiece vocabulary."""
    words = ["▁", "t", "h", "e", "he", "th", "▁t", "▁the", "▁th"]
    own = {
        "model": model, "pre": None, "bos_token_id": 1, "eos_token_id": 2, "unknown_token_id": 0,
        "tokens": ["<unk>", "<s>", "</s>", "<｜User｜>", *(f"<0x{byte:02X}>" for byte in range(256)), *words],
        "token_type": [2, 3, 3, 4] + [6] * 256 + [1] * len(words),
        "scores": [0.0] * 260 + [-float(at) for at in range(len(words))],
        "merges": ["h e", "t h", "▁ t", "▁t he"] if model == "gemma4" else None,
    }  # fmt: skip
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()}


VOCABULARIES = {
    **{name: byte_tokens("<｜User｜>") | {"tokenizer.ggml.pre": name} for name in SPLITS},
    "sentencepiece": pieces("llama"),
    "sentencepiece without a prefix": pieces("llama") | {"tokenizer.ggml.add_space_prefix": False},
    "gemma4": pieces("gemma4") | {"tokenizer.ggml.add_bos_token": True},
}


def vocabulary_file(folder, keys, architecture="granite"):
    return write(folder / "m.gguf", architecture, keys, {"token_embd.weight": torch.ones(4, 4)})


@pytest.mark.parametrize("name", VOCABULARIES)
def test_tokens_are_llama_cpp_s(name, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    path = vocabulary_file(tmp_path, VOCABULARIES[name])
    theirs = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    assert Repository(path).tokenizer().encode(TEXT) == theirs.tokenize(TEXT.encode(), special=True)


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("refact", ["the", "Ġ", "1", "2", "3", "4", "<｜User｜>"]),
        ("llama3", ["<|begin|>", "the", "Ġ", "12", "3", "4", "<｜User｜>"]),
        ("gpt-2", ["the", "Ġ", "12", "34", "<｜User｜>"]),
        ("sentencepiece", ["<s>", "▁the", "▁", "<0x31>", "<0x32>", "<0x33>", "<0x34>", "<｜User｜>"]),
    ],
)
def test_it_splits_by_the_file_s_rule_and_saves(name, tokens, tmp_path):
    keys = VOCABULARIES[name] | {"tokenizer.chat_template": "{{ messages[0].content }}!"}
    (tokenizer := Repository(vocabulary_file(tmp_path, keys)).tokenizer()).save_pretrained(tmp_path / "saved")
    for each in (tokenizer, transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")):
        assert each.convert_ids_to_tokens(each.encode("the 1234<｜User｜>")) == tokens
        assert each.decode([*each.encode("the é"), each.eos_token_id], skip_special_tokens=True) == "the é"
        assert each.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "a!"


@pytest.mark.parametrize(("key", "value"), [("pre", "other"), ("pre", None), ("model", "bert"), ("token_type", [1])])
def test_a_tokenizer_is_refused(key, value, tmp_path):
    with pytest.raises(lmm.InvalidInputError, match=f"tokenizer.ggml.{key} is"):
        Repository(vocabulary_file(tmp_path, {f"tokenizer.ggml.{key}": value})).tokenizer()


@pytest.mark.parametrize(
    "name", [x if x == "glm4" else pytest.param(x, marks=pytest.mark.slow) for x in CASES if x != "gemma-embedding"]
)
def test_the_demo_chats(name, tmp_path, capsys):
    CASES[name].written(path := tmp_path / "m.gguf", "Q4_0")
    assert main(["demo", "--model", str(path), "--prompt", "the"]) == 0
    assert "in int4-g32" in capsys.readouterr().out
