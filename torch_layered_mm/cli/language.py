"""What the commands do with a language model."""

import copy
import itertools
import statistics
import time
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.linear import Linear
from ..tensor.subclass import QuantizedTensor


def tokenized(name: str, prompt: str, device: torch.device) -> tuple[Any, Any]:
    """The tokenizer, and the model's inputs."""
    import transformers  # loading has shown that it is there

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if tokenizer.chat_template:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], tokenize=False, add_generation_prompt=True
        )  # type: ignore[assignment]
    inputs = tokenizer(prompt, return_tensors="pt").to(device)
    return tokenizer, inputs


def generate(model: Any, inputs: Any, tokenizer: Any) -> tuple[str, float]:
    """The text, and tokens a second from the median token, which leaves out the prompt and any compiling."""
    times = []

    def note_time(ids: Tensor, scores: Tensor) -> Tensor:
        times.append(time.perf_counter())
        return scores

    options = {"min_new_tokens": 4, "max_new_tokens": 32, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    tokens = model.generate(**inputs, logits_processor=[note_time], **options)
    text = tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return text, 1 / statistics.median(later - earlier for earlier, later in itertools.pairwise(times))


def plain_copy(model: Any) -> Any:
    """A copy on PyTorch's own linear layers, with dense weights of the same values."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, Linear):
            module.__class__ = nn.Linear  # type: ignore[assignment]
        if isinstance(weight := getattr(module, "weight", None), QuantizedTensor):  # a tied embedding's too
            module.weight = nn.Parameter(weight.dequantize())
    return model


def with_head(model: Any, scheme: str | None) -> dict[str, str | None]:
    """Overrides that quantize the output layer even if it is tied to the embedding."""
    head = model.get_output_embeddings()
    return {name: scheme for name, module in model.named_modules() if module is head and isinstance(head, nn.Linear)}
