"""Trains LoRA adapters on a model whose weights stay in int4.

    python examples/lora.py

The backward pass reads the same packed weights as the forward pass, so no dense copy is ever kept.
"""

import argparse

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer

import torch_layered_mm as lmm

TEXTS = (
    "Q: What is a slab? A: The few rows of a weight that the CPU unpacks at one time.",
    "Q: What is a line? A: The widest load that a tensor's alignment and strides allow.",
)


class LoRA(nn.Module):
    def __init__(self, base: lmm.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False, device=base.weight.device)
        self.up = nn.Linear(rank, base.out_features, bias=False, device=base.weight.device)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x.float())).to(x.dtype)


def add_adapters(model: nn.Module, rank: int = 8) -> None:
    model.requires_grad_(False)
    for name, layer in list(model.named_modules()):
        if name.endswith(("q_proj", "v_proj")):
            model.set_submodule(name, LoRA(layer, rank))


def train(model: nn.Module, batches: list[Tensor], steps: int) -> list[float]:
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=2e-3)
    losses = []
    for step in range(steps):
        tokens = batches[step % len(batches)]
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"step {step:3}  loss {losses[-1]:.3f}")
    return losses


def main(arguments: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args(arguments)
    device = "cuda" if torch.cuda.is_available() else "cpu"

    torch.manual_seed(0)
    model = lmm.load_pretrained(args.model).to(device)
    report = lmm.quantize_model(model, "int4-g128")
    print(f"weights: {report.bytes_before / 1e6:.0f} MB -> {report.bytes_after / 1e6:.0f} MB")
    add_adapters(model)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    batches = [tokenizer(text, return_tensors="pt").input_ids.to(device) for text in TEXTS]
    return train(model.train(), batches, args.steps)


if __name__ == "__main__":
    main()
