"""The special tokens of a GGUF file. A model stops at the same ones as in llama.cpp."""

from typing import Any

from ....checkpoints.settings import Settings

# These end a text whatever the keys say, since many files name only one of their ends.
_ENDS = {
    "</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>",
    "<|end|>", "<|im_end|>", "<|ifm|im_end|>", "<end_of_turn>", "<turn|>", "<end_of_utterance>", "[e~[",
    "<|eot|>", "<|eot_id|>", "<|eom_id|>", "<EOT>", "_<EOT>", "[EOT]",
    "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>",
}  # fmt: skip
# The keys of ends, each with the names that stand in where a file lacks it.
_KEYS = {
    "eos": (),
    "eot": (),
    "eom": (),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
# An end is none in a vocabulary that has all these others: there it parts messages, or is an HTML tag.
_UNLESS = (
    ("<|end|>", {"<|return|>", "<|call|>"}),
    ("<|end|>", {"<|return|>", "<|calls|>"}),
    ("<|end|>", {"<|flush|>", "<|call|>"}),
    ("<|end|>", {"<|flush|>", "<|calls|>"}),
    ("</s>", {"<|tool_response>"}),
)


def suppressed_tokens(metadata: Settings, vocab_size: int) -> list[int] | None:
    """Those that may not be sampled."""

    def accepts(numbers: Any) -> bool:
        return isinstance(numbers, list) and all(type(x) is int and 0 <= x < vocab_size for x in numbers)

    return metadata.get("tokenizer.ggml.suppress_tokens", accepts, f"ids below {vocab_size}", None) or None


def special_tokens(metadata: Settings, vocab_size: int) -> dict[str, Any]:
    """The config's fields, from which transformers makes the generation config."""

    def token(kind: str) -> int | None:
        number = metadata.get(f"tokenizer.ggml.{kind}_token_id", lambda value: type(value) is int, "a token's id", -1)
        return number if 0 <= number < vocab_size else None  # some files write -1, unsigned, for none

    tokens = metadata.get("tokenizer.ggml.tokens", lambda value: isinstance(value, list), "a list", [])
    keyed = {kind: token(kind) for kind in _KEYS}
    names = {name.encode(): name for name in _ENDS.union(*(_KEYS[kind] for kind in _KEYS if keyed[kind] is None))}
    named = {names[text]: number for number, text in enumerate(tokens[:vocab_size]) if text in names}
    spared = {named.get(name) for name, others in _UNLESS if others <= named.keys()}
    ends = [end for end in dict.fromkeys([*keyed.values(), *named.values()]) if end is not None and end not in spared]
    eos = ends[0] if len(ends) == 1 else ends or None
    return {"bos_token_id": token("bos"), "eos_token_id": eos, "pad_token_id": token("padding")}
