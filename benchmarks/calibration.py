"""What calibration gains on models other than the one that it was tuned on, and the memory that it takes.

python -m benchmarks.calibration [gpt2] [t5] [encoder] [memory]
"""

import argparse
import copy
import pydoc
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import torch_layered_mm as lmm
from benchmarks.quality import default_text

SCHEME = "int4-g32"
Case = tuple[Any, Any, Callable[[Any], float]]  # a dense model, what calibrates it, and a measure of a quantized one


def _sentences(text: str, count: int) -> list[str]:
    found = (x for x in re.split(r"(?<=[a-z]\.) ", " ".join(text.split())) if 40 < len(x) < 240)
    unique = list(dict.fromkeys(found))
    return unique[:: max(len(unique) // count, 1)][:count]


def _kl(dense: Any, calls: list[dict[str, Tensor]]) -> Callable[[Any], float]:
    def log_probabilities(model: Any) -> Tensor:
        return torch.cat([model(**call).logits[0].log_softmax(-1) for call in calls])

    want = log_probabilities(dense)
    return lambda model: ((want - log_probabilities(model)) * want.exp()).sum(-1).mean().item()


def gpt2(text: str) -> Case:
    """KL."""
    dense = lmm.load_pretrained(name := "openai-community/gpt2")
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
    return dense, "self", _kl(dense, [{"input_ids": x[None]} for x in tokens.unfold(0, 512, len(tokens) // 4)[:4]])


def t5(text: str) -> Case:
    """KL, along the dense model's own answers."""
    dense = lmm.load_pretrained(name := "google/flan-t5-small")
    tokenizer, tasks, calls = transformers.AutoTokenizer.from_pretrained(name), ("Translate to German", "Summarize"), []
    for at, sentence in enumerate(_sentences(text, 64)):
        ids = tokenizer(f"{tasks[at % 2]}: {sentence}", return_tensors="pt").input_ids
        calls.append({"input_ids": ids, "decoder_input_ids": dense.generate(ids, max_new_tokens=32)[:, :-1]})
    return dense, "self", _kl(dense, calls)


def encoder(text: str) -> Case:
    """The share of each of 512 sentences' ten nearest neighbours that stay so."""
    dense = transformers.AutoModel.from_pretrained(name := "sentence-transformers/all-MiniLM-L6-v2").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    manuals = "\n".join(map(pydoc.plain, map(pydoc.render_doc, ("decimal", "logging", "smtplib", "statistics"))))
    calibration, batch = (
        tokenizer(_sentences(*source), padding=True, truncation=True, max_length=64, return_tensors="pt")
        for source in ((manuals, 256), (text, 512))
    )

    def neighbours(model: Any) -> Tensor:
        sums = (model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1)
        vectors = torch.nn.functional.normalize(sums)
        return (vectors @ vectors.T).fill_diagonal_(-1).topk(10).indices

    want = neighbours(dense)
    return (
        dense,
        calibration,
        lambda model: (neighbours(model)[..., None] == want[:, None]).any(-1).float().mean().item(),
    )


def measure(case: Case, options: dict[str, Any]) -> float:
    model = copy.deepcopy(case[0])
    lmm.quantize_model(model, SCHEME, progress=False, **options)
    return round(case[2](model), 4)


def _peak_bytes() -> int:
    """`getrusage` would start at the parent's."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def extra_memory(layers: int, bits: float | None) -> None:
    """Prints MB: the dense model, the result, and the process's peak beyond both. It needs a process of its own."""
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=512, num_hidden_layers=layers, **sizes))
    before = _peak_bytes()
    report = lmm.quantize_model(model, SCHEME, calibration="self", bits=bits, progress=False)
    grown = _peak_bytes() - before
    print([round(x / 1e6) for x in (report.bytes_before, report.bytes_after, grown - report.bytes_after)])


@torch.no_grad()
def main() -> None:
    cases = {"gpt2": gpt2, "t5": t5, "encoder": encoder}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=[*cases, "memory"])
    for part in parser.parse_args().parts:
        if part == "memory":
            for layers, bits in ((3, None), (30, None), (3, 6), (30, 6)):
                print(f"{layers} layers, {bits=}:", end=" ", flush=True)
                code = f"from benchmarks.calibration import extra_memory; extra_memory({layers}, {bits})"
                subprocess.run([sys.executable, "-c", code], check=True)
            continue
        case = cases[part](default_text())
        ways = {"plain": {"search": False}, "searched": {}, "calibrated": {"calibration": case[1]}}
        print(part, {name: measure(case, options) for name, options in ways.items()}, flush=True)


if __name__ == "__main__":
    main()
