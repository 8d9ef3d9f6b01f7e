"""How a byte-level vocabulary splits a text before it merges. A file only names the rule, in `tokenizer.ggml.pre`."""

from typing import NamedTuple


class Split(NamedTuple):
    patterns: tuple[str, ...]  # each splits what the one before it has left
    keeps_words: bool = False  # a piece that is a token already isn't merged from its bytes
    adds_bos: bool = False  # where the file doesn't say


_SHORT_FORM = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
# DeepSeek's first vocabulary lists the letters that have a case.
_CASED = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    "\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"
    "\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d"
    "\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4"
    "\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    "\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a"
    "\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_MARKS = "!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002"


def _by_words(digits: int, letters: str = r"\p{L}") -> str:
    return rf"{_SHORT_FORM}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: int, ending: str = f"{_SHORT_FORM}?", tail: str = r"\r\n/", but: str = "") -> str:
    upper, lower = (rf"[{own}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]" for own in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[{tail}]*|{_SPACES}"


_BY_NAMES = {
    ("gpt-2", "gigachat", "granite-docling"): Split((_GPT_2,)),
    ("refact", "starcoder", "smollm"): Split((r"\p{N}", _GPT_2)),
    ("llama3", "llama-v3", "llama-bpe"): Split((_by_words(3),), keeps_words=True, adds_bos=True),
    ("dbrx", "chatglm-bpe"): Split((_by_words(3),)),
    ("glm4", "glm5"): Split((_by_words(3),), keeps_words=True),
    ("qwen2", "deepseek-r1-qwen"): Split((_by_words(1),)),
    ("qwen35",): Split((_by_words(1, r"\p{L}\p{M}"),)),
    ("gpt-4o", "llama4", "kanana2"): Split((_by_case(3),)),
    ("tekken", "pixtral"): Split((_by_case(1, ""),), keeps_words=True, adds_bos=True),
    ("kimi-k2",): Split((r"\p{Han}+|" + _by_case(3, tail=r"\r\n", but=r"&&[^\p{Han}]"),)),
    ("deepseek-llm",): Split(
        (r"[\r\n]", rf"\s?[{_CASED}]+", rf"\s?[{_MARKS}]+", r"\s+$", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}+")
    ),
    ("deepseek-v3",): Split(
        (
            r"\p{N}{1,3}",
            "[\u3040-\u30ff\u4e00-\u9fa5]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
        )
    ),
}
SPLITS = {name: split for names, split in _BY_NAMES.items() for name in names}
