"""Compiles a language model's step into an AOTInductor package, which `generate.cpp` runs without Python.

python examples/export_package.py HuggingFaceTB/SmolLM2-135M-Instruct smol.pt2
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import torch_layered_mm as lmm
from torch_layered_mm.compile import LayeredPass

CONTEXT = 256  # tokens that the cache holds


class Cache(NamedTuple):
    """As much of transformers' cache as a Llama asks for."""

    step: nn.Module
    position: Tensor

    def update(self, key: Tensor, value: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        keys, values = self.step.get_buffer(f"keys{layer}"), self.step.get_buffer(f"values{layer}")
        return keys.index_copy_(2, self.position, key), values.index_copy_(2, self.position, value)

    def get_seq_length(self) -> Tensor:
        return self.position


class Step(nn.Module):
    """From a token of shape (1, 1) and its position to logits. The cache is in buffers, so the package keeps it."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, config = model, model.config
        for layer in range(config.num_hidden_layers):
            for name in ("keys", "values"):
                shape = (1, config.num_key_value_heads, CONTEXT, config.head_dim)
                self.register_buffer(f"{name}{layer}", torch.zeros(shape, dtype=model.dtype))

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        mask, cache = (torch.arange(CONTEXT) <= position).view(1, 1, 1, -1), Cache(self, position)
        return self.model(token, attention_mask=mask, position_ids=position[None], past_key_values=cache).logits


@torch.no_grad()
def export_package(model: Any, path: str) -> str:
    program = torch.export.export(Step(model).eval(), (torch.tensor([[1]]), torch.tensor([0])))
    options = {"post_grad_custom_pre_pass": LayeredPass(), "aot_inductor.metadata": {"context": str(CONTEXT)}}
    return torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=options)


if __name__ == "__main__":
    name, path = sys.argv[1:]
    loaded = lmm.load_pretrained(name, dtype=torch.float32)
    lmm.quantize_model(loaded, "int4-g32")
    export_package(loaded, path)
