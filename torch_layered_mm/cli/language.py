"""What the commands do with a language model."""

import copy
import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import InvalidInputError
from ..integers import cdiv
from ..models import dequantize_model, from_hf

PIECE, MAX_PIECES = 640, 48  # characters, and so about as many tokens in all as a model samples for itself


def tokenized(name: str, prompt: str, device: torch.device) -> tuple[Any, Any]:
    """The tokenizer, and the model's inputs."""
    tokenizer = from_hf("a tokenizer", "repository").Repository(name).tokenizer()
    if tokenizer.chat_template:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], tokenize=False, add_generation_prompt=True
        )
    # A chat template writes its own special tokens.
    return tokenizer, tokenizer(prompt, add_special_tokens=not tokenizer.chat_template, return_tensors="pt").to(device)


def tokenized_file(name: str, get_tokenizer: Callable[[], Any]) -> list[Any]:
    """Pieces that are spread evenly over a text file, each as a model's inputs."""
    path = Path(name).expanduser()
    if path.suffix.lower() in (".json", ".jsonl", ".csv", ".parquet"):
        raise InvalidInputError(f"--calibration is {name}, a file of records; expected its text alone, in a .txt file")
    try:
        text = path.read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeDecodeError) as error:
        raise InvalidInputError(
            f"--calibration {name} can't be read ({error}); expected self, or UTF-8 text"
        ) from error
    if not text or "\0" in text:
        raise InvalidInputError(f"--calibration {name} {'is not UTF-8' if text else 'is empty'}; expected UTF-8 text")
    length = min(PIECE, cdiv(len(text), 2))  # at least two, so that one can be set aside
    starts = range(0, len(text), max(length, cdiv(len(text), MAX_PIECES)))
    tokenizer = get_tokenizer()
    options = {"truncation": True, "max_length": min(tokenizer.model_max_length, 256), "return_tensors": "pt"}
    return [tokenizer(text[at : at + length], return_token_type_ids=False, **options) for at in starts]


def generate(model: Any, inputs: Any, tokenizer: Any) -> tuple[str, float]:
    """The text, and tokens a second from the median token, which leaves out the prompt, compiling and recording."""
    times = []

    def note_time(ids: Tensor, scores: Tensor) -> Tensor:
        times.append(time.perf_counter())
        return scores

    options = {"min_new_tokens": 8, "max_new_tokens": 32, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    tokens = model.generate(**inputs, logits_processor=[note_time], **options)
    text = tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return text, 1 / statistics.median(later - earlier for earlier, later in itertools.pairwise(times))


def plain_copy(model: Any) -> Any:
    """A copy on PyTorch's own linear layers, with dense weights of the same values."""
    return dequantize_model(copy.deepcopy(model))
