"""One decoding step of a model shaped like Llama 3 8B, with random weights."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_layered_mm as lmm


class Shape(NamedTuple):
    layers: int = 32
    width: int = 4096
    hidden: int = 14336
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128256
    context: int = 512


TINY = Shape(1, 128, 128, 4, 2, 64, 8)
VARIANTS = ("PyTorch bf16", "ours bf16", "ours int4-g128")


class Layer(nn.Module):
    def __init__(self, shape: Shape, tokens: int, fused: bool) -> None:
        super().__init__()
        self.shape, self.fused, head = shape, fused, shape.width // shape.heads
        self.qkv = nn.Linear(shape.width, (shape.heads + 2 * shape.kv_heads) * head, bias=False)
        self.out = nn.Linear(shape.width, shape.width, bias=False)
        gate_up = (shape.width, 2 * shape.hidden, False)
        self.gate_up = lmm.Linear(*gate_up, activation="swiglu") if fused else nn.Linear(*gate_up)
        self.down = nn.Linear(shape.hidden, shape.width, bias=False)
        self.cache = nn.Buffer(torch.randn(2, tokens, shape.kv_heads, shape.context, head))

    def forward(self, x: Tensor) -> Tensor:
        heads, kv_heads = self.shape.heads, self.shape.kv_heads
        projected = self.qkv(F.rms_norm(x, x.shape[-1:])).unflatten(-1, (heads + 2 * kv_heads, -1))
        self.cache[..., -1, :] = projected[:, heads:].unflatten(1, (2, kv_heads)).transpose(0, 1)
        queries = projected[:, :heads].unflatten(1, (kv_heads, -1))  # the heads that share keys stand in for positions
        x = x + self.out(F.scaled_dot_product_attention(queries, self.cache[0], self.cache[1]).flatten(1))
        hidden = self.gate_up(F.rms_norm(x, x.shape[-1:]))
        if not self.fused:
            gate, up = hidden.chunk(2, -1)
            hidden = F.silu(gate) * up
        return x + self.down(hidden)


def build(variant: str, shape: Shape, tokens: int, device: torch.device) -> tuple[nn.Module, Tensor]:
    """The model and the input of one step for `tokens` sequences. It has no rotary embedding and no sampling."""
    is_ours = variant.startswith("ours")
    with device:
        layers = [Layer(shape, tokens, fused=is_ours).bfloat16() for _ in range(shape.layers)]
        model = nn.Sequential(*layers, nn.RMSNorm(shape.width), nn.Linear(shape.width, shape.vocabulary, bias=False))
        x = torch.randn(tokens, shape.width).bfloat16()
    model.bfloat16().requires_grad_(False)
    if is_ours:
        lmm.quantize_model(model, "int4-g128" if "int4" in variant else None, progress=False)
    return model, x
