"""Compiles a language model's step into an AOTInductor package, which `generate.cpp` runs without Python.

python examples/export_package.py HuggingFaceTB/SmolLM2-135M-Instruct smol.pt2
"""

import sys
from typing import Any

import torch
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import torch_layered_mm as lmm
from torch_layered_mm.compile import LayeredPass

CONTEXT = 256  # tokens that the cache holds


@torch.no_grad()
def export_package(model: Any, path: str) -> str:
    """The package takes a token of shape (1, 1) and its position, and gives logits. It keeps the cache itself."""
    model.generation_config.update(cache_implementation="static", use_cache=True)
    step = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=CONTEXT)
    example = {"input_ids": torch.tensor([[1]]), "cache_position": torch.tensor([0])}
    options = {"post_grad_custom_pre_pass": LayeredPass(), "aot_inductor.metadata": {"context": str(CONTEXT)}}
    program = torch.export.export(step, (), example)
    return torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=options)


if __name__ == "__main__":
    name, path = sys.argv[1:]
    loaded = lmm.load_pretrained(name, dtype=torch.float32)
    lmm.quantize_model(loaded, "int4-g32")
    export_package(loaded, path)
