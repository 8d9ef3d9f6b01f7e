"""What the commands do with a language model."""

import copy
import itertools
import statistics
import time
from typing import Any

import torch
from torch import Tensor

from ..models import dequantize_model, from_hf


def tokenized(name: str, prompt: str, device: torch.device) -> tuple[Any, Any]:
    """The tokenizer, and the model's inputs."""
    tokenizer = from_hf("a tokenizer", "repository").Repository(name).tokenizer()
    if tokenizer.chat_template:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], tokenize=False, add_generation_prompt=True
        )
    # A chat template writes its own special tokens.
    return tokenizer, tokenizer(prompt, add_special_tokens=not tokenizer.chat_template, return_tensors="pt").to(device)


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
