"""A GGUF file's tokenizer, for the architectures whose files `AutoTokenizer` refuses or splits by the wrong rule."""

from typing import Any

import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE

from ....checkpoints.gguf.files import GgufFiles
from ....checkpoints.settings import Settings
from .keys import metadata_of
from .splits import SPLITS

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # of `token_type`
_SPECIAL = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SPACE = "▁"


def tokenizer_of(files: GgufFiles) -> Any:
    metadata, prefix = metadata_of(files), "tokenizer.ggml."
    own = {key.removeprefix(prefix): value for key, value in metadata.values.items() if key.startswith(prefix)}
    keys = Settings(own, f"{metadata.where}.tokenizer.ggml")
    kind, tokens = keys.choice("model", "gpt2", "llama", "gemma4"), _texts(keys, "tokens")
    types = _one_each(keys, "token_type", tokens)
    if kind == "gpt2":
        backend, adds_bos = _byte_level(keys, tokens)
    else:
        merges = (
            _merges(keys) if kind == "gemma4" else _merges_by_score(tokens, types, _one_each(keys, "scores", tokens))
        )
        has_prefix = keys.choice("add_space_prefix", True, False, default=kind == "llama")
        backend, adds_bos = _sentencepiece(tokens, merges, has_prefix), True
    backend.add_tokens(
        [
            AddedToken(token, normalized=False, special=own_type != _USER_DEFINED)
            for token, own_type in zip(tokens, types, strict=True)
            if own_type in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    ids = {name: keys.get(f"{key}_token_id", lambda x: type(x) is int, "an id", -1) for name, key in _SPECIAL.items()}
    return transformers.TokenizersBackend(
        tokenizer_object=backend,
        chat_template=metadata.get("tokenizer.chat_template", lambda text: isinstance(text, str), "a text", None),
        add_bos_token=keys.choice("add_bos_token", True, False, default=adds_bos),
        add_eos_token=keys.choice("add_eos_token", True, False, default=False),
        **{name: tokens[number] for name, number in ids.items() if 0 <= number < len(tokens)},
    )


def _texts(keys: Settings, key: str) -> list[str]:
    texts = keys.get(key, lambda x: isinstance(x, list) and all(isinstance(text, bytes) for text in x), "texts")
    return [text.decode(errors="backslashreplace") for text in texts]


def _one_each(keys: Settings, key: str, tokens: list[str]) -> list[Any]:
    return keys.get(key, lambda x: isinstance(x, list) and len(x) == len(tokens), "a number for each token")


def _merges(keys: Settings) -> list[tuple[str, str]]:
    """A pair's first token may itself be a space."""
    return [(merge[: (at := merge.find(" ", 1))], merge[at + 1 :]) for merge in _texts(keys, "merges")]


def _merges_by_score(tokens: list[str], types: list[int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the token with the best score."""
    known, normal = set(tokens), (at for at, own_type in enumerate(types) if own_type == _NORMAL)
    best = (tokens[at] for at in sorted(normal, key=lambda at: -scores[at]))
    return [(x[:cut], x[cut:]) for x in best for cut in range(1, len(x)) if x[:cut] in known and x[cut:] in known]


def _byte_level(keys: Settings, tokens: list[str]) -> tuple[Tokenizer, bool]:
    """Also whether a text starts with a token of its own, by default."""
    split = SPLITS[keys.choice("pre", *SPLITS)]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    backend = Tokenizer(BPE(vocabulary, _merges(keys), ignore_merges=split.keeps_words))
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns]
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    return backend, split.adds_bos


def _sentencepiece(tokens: list[str], merges: list[tuple[str, str]], has_prefix: bool) -> Tokenizer:
    backend = Tokenizer(BPE({token: number for number, token in enumerate(tokens)}, merges, byte_fallback=True))
    prepend, strip = ([normalizers.Prepend(_SPACE)], [decoders.Strip(" ", left=1)]) if has_prefix else ([], [])
    backend.normalizer = normalizers.Sequence([*prepend, normalizers.Replace(" ", _SPACE)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    return backend
