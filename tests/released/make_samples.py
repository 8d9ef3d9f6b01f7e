"""Writes the samples of a release. Run it with that release's package, on the oldest torch that it supports.

python -m tests.released.make_samples tests/released/samples/0.1.0
"""

import json
import sys
from pathlib import Path

import torch
from torch import nn

import torch_layered_mm as lmm
from tests.checkpoints.helpers import llama
from tests.released import interface
from torch_layered_mm.compile import LayeredPass
from torch_layered_mm.hf.quantizer import LayeredConfig
from torch_layered_mm.tuning.tuner import Tuned

X = torch.arange(-48.0, 48).view(3, 32) / 16
OPS = torch.ops.layered


class Quantizing(nn.Module):
    def forward(self, x):
        return lmm.mm(x, lmm.quantize(x, "uint8-g16").T)


class ScaleGrads(nn.Module):
    def forward(self, x):
        codes, zero = x.abs().to(torch.uint8), torch.ones(3, 2)
        return torch.cat(OPS._scale_grads(x[:, :3], codes, x[:, :2], zero, x, None, None, "uint8-g16", None, None))


class ByDtypeName(nn.Module):
    def forward(self, x):
        return OPS._mm_by_dtype_name(x, x.T, activation="relu", out_dtype="float64")


def converted_llama():
    model = llama(num_hidden_layers=1, tie_word_embeddings=True)
    overrides = {"lm_head": "int8-channel", "*.o_proj": "nvfp4", "*.q_proj": None}
    report = lmm.quantize_model(model, "uint4-g16", overrides=overrides)
    lmm.fuse_swiglu(model)
    return model, report


def objects():
    model, report = converted_llama()
    explanation = lmm.explain(X, X.T, gpu="a100")
    errors = (lmm.LayeredError, lmm.InvalidInputError, lmm.InvalidConfigError, lmm.LineSizeError, lmm.UnavailableError)
    return [
        lmm.Linear(32, 4, activation="swiglu", activation_scheme="int8-channel", strategy="auto:batch_invariant"),
        model.model.layers[0].mlp,
        report,
        report.layers["lm_head"],
        LayeredConfig("int4-g32", overrides={"lm_head": None}, search=True),
        model.hf_quantizer,
        lmm.Scheme.parse("nvfp4-mn"),
        lmm.Strategy.parse("tma:block=128x256x64,stages=3,precision=tf32"),
        explanation.line_sizes,
        explanation,
        Tuned("1x64x64 bfloat16", "simple:warps=2", 1e-6, 2e-6, 7),
        lmm.VirtualInput(None, (1, 2.0), torch.float16, 4),
        lmm.VirtualOutput(None, (3,), 2),
        LayeredPass(),
        *(error("a cause") for error in errors),
    ]


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(objects(), folder / "objects.pt")
    torch.save(converted_llama()[0], folder / "llama.pt")
    for module in (Quantizing, ScaleGrads, ByDtypeName):
        program = torch.export.export(module(), (X,), strict=False)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds the paths of the machine that wrote it
        torch.export.save(program, folder / f"{module.__name__}.pt2")
    described = {
        "signatures": {path: interface.parameters(value) for path, value in interface.public_objects()},
        "schemas": {operator: interface.schema(operator) for operator in interface.OPERATORS},
        "flags": {command: interface.flags(command) for command in ("demo", "explain", "tune", "doctor")},
    }
    (folder / "interface.json").write_text(json.dumps(described, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
