"""Writes the samples of a release. Run it with that release's package, on the oldest torch that it supports.

python -m tests.released.make_samples tests/released/samples/VERSION

Keep those of the formats that the release has changed, and `interface.json`.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from torch import nn

import torch_layered_mm as lmm
from tests.checkpoints.helpers import Checkpoint, llama, logits
from tests.released import interface
from torch_layered_mm.checkpoints import save_file

X = torch.arange(-48.0, 48).view(3, 32) / 16
IDS = torch.tensor([1, 0, 1])
STACK = torch.arange(-256.0, 256).view(2, 8, 32).sin()
OPS = torch.ops.layered


class Gathering(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(lmm.quantize(STACK, "uint4-g16"), requires_grad=False)

    def forward(self, x):
        return lmm.gather_mm(x, self.weight.mT, IDS, activation="relu")


class OuterSums(nn.Module):
    def forward(self, x):
        return OPS._outer_sums(x, x[:, :4], IDS, experts=2, out_dtype=torch.float32, strategy=None)


class GatherByDtypeName(nn.Module):
    def forward(self, x):
        return OPS._gather_mm_by_dtype_name(x, STACK.mT, IDS, out_dtype="float64")


class QuantizingRows(lmm.Linear):
    def __init__(self):
        super().__init__(32, 8, bias=False, activation_scheme="nvfp4")
        self.weight = nn.Parameter(lmm.quantize(STACK[0], "int8-channel"), requires_grad=False)


def awq_llama():
    """Loaded from another producer's files, with a scaled activation."""
    checkpoint = Checkpoint("awq")
    checkpoint.tensors["model.layers.0.mlp.act_fn.scales"] = torch.linspace(0.5, 1.5, 48)
    with tempfile.TemporaryDirectory() as folder:
        model = lmm.load_pretrained(checkpoint.write(Path(folder)))
    model.name_or_path = model.config.name_or_path = ""
    lmm.quantize_model(model, "int2-g16")  # to keep the sample small
    return model


def fused_llama():
    model = llama(num_hidden_layers=1, tie_word_embeddings=True)
    overrides = {"lm_head": "int8-channel", "*.o_proj": "nvfp4", "*.q_proj": None}
    lmm.quantize_model(model, "uint4-g16", overrides=overrides, strategy="auto:precision=ieee")
    lmm.fuse_swiglu(model)
    return model


def mixtral():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        **sizes, num_hidden_layers=1, num_local_experts=3, vocab_size=16, initializer_range=0.2
    )
    model = transformers.MixtralForCausalLM(config).eval()
    lmm.quantize_model(model, "int4-g32")
    return model


def embedding():
    """A packed one has a hook, which a pickle names."""
    model = nn.Sequential(nn.Embedding.from_pretrained(STACK[0].clone()))
    lmm.quantize_model(model, "int8-g32", overrides={"0": "int8-g32"})
    return model


def state_dict():
    plain = lmm.quantize(STACK[0], "uint4-g16")
    ordered = lmm.QuantizedTensor.from_parts(
        plain.codes, plain.scale, "uint4-g16", zero=plain.zero, order=torch.arange(32).flip(0), dtype=torch.float32
    )
    stacks = {scheme: lmm.quantize(STACK.bfloat16(), scheme) for scheme in ("nvfp4", "mxfp8")}
    return {"dense": X, "ordered": ordered, "columns": lmm.quantize(STACK[0], "int2-g8", dim=-2), **stacks}


def write_tuning_table(folder):
    """Made up to pin the format; nothing in it was measured."""
    from torch_layered_mm.gpu.target.device import GPUS
    from torch_layered_mm.gpu.tuning import table

    os.environ["LAYERED_MM_TUNING_DIR"] = str(folder)
    winners = {
        "1x4x4096x4096 bfloat16 int4-g128": "double_buffering:block=8x32x128,warps=2,stages=3,split_k=2",
        "2x4x512x256 bfloat16 int4-g128 grouped-m": "double_buffering:block=8x16x128,warps=1,stages=2",
    }
    table.store(GPUS["h100"], {key: lmm.Strategy.parse(text) for key, text in winners.items()})
    for lock in folder.glob("*.lock"):
        lock.unlink()


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for module in (Gathering, OuterSums, GatherByDtypeName, QuantizingRows):
        with torch.no_grad():
            program = torch.export.export(module(), (X,), strict=False)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds the paths of the machine that wrote it
        torch.export.save(program, folder / f"{module.__name__}.pt2")

    models = {make.__name__: make() for make in (awq_llama, fused_llama, mixtral)}
    for name, model in models.items():
        torch.save(model, folder / f"{name}.pt")
        model.save_pretrained(folder / name)
    lmm.export_pretrained(models["mixtral"], folder / "exported_mixtral")
    (folder / "logits.json").write_text(json.dumps({name: logits(x)[0, -1].tolist() for name, x in models.items()}))
    torch.save(embedding(), folder / "embedding.pt")
    save_file(state_dict(), folder / "state_dict.safetensors")
    write_tuning_table(folder)

    described = {
        "signatures": {path: interface.parameters(value) for path, value in interface.public_objects()},
        "schemas": {operator: interface.schema(operator) for operator in interface.OPERATORS},
        "flags": {command: interface.flags(command) for command in interface.COMMANDS},
    }
    (folder / "interface.json").write_text(json.dumps(described, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
