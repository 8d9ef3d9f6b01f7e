"""What a program written against 0.1.0 may use, and what it stored. The samples are that release's own output."""

import json
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import torch_layered_mm as lmm
from tests.checkpoints.helpers import llama, logits
from tests.quant.reference import assert_close, values_of
from tests.released import interface
from tests.released.make_samples import X

SAMPLES = Path(__file__).with_name("samples") / "0.1.0"
RELEASED = json.loads((SAMPLES / "interface.json").read_text())


@pytest.fixture(scope="module")
def objects():
    return {type(value).__name__: value for value in torch.load(SAMPLES / "objects.pt", weights_only=False)}


@pytest.mark.parametrize(("path", "released"), RELEASED["signatures"].items())
def test_a_signature_has_only_grown(path, released):
    current = interface.parameters(pkgutil.resolve_name(path))
    positional = [each for each in released if "POSITIONAL" in each]
    assert current[: len(positional)] == positional and set(released) <= set(current)
    assert not any(each.endswith("required") for each in set(current) - set(released))


@pytest.mark.parametrize(("operator", "schema"), RELEASED["schemas"].items())
def test_a_schema_is_unchanged(operator, schema):
    assert interface.schema(operator) == schema


@pytest.mark.parametrize(("command", "flags"), RELEASED["flags"].items())
def test_a_command_keeps_its_flags(command, flags):
    assert set(flags) <= set(interface.flags(command))


@pytest.mark.slow
def test_old_paths_import_and_unpickle_in_a_new_process():
    program = f"""
import torch_layered_mm.tools.tuner, torch_layered_mm.plan.strategy, torch, torch_layered_mm as lmm
from torch_layered_mm.tools.virtual import VirtualInput
from torch_layered_mm.nn import quantize_model
assert VirtualInput is lmm.VirtualInput and quantize_model is lmm.quantize_model
assert lmm.tools.tuner.tune is lmm.tools.tune is lmm.tune and lmm.plan.strategy.Strategy is lmm.Strategy
assert len(torch.load({str(SAMPLES / "objects.pt")!r}, weights_only=False)) == 19
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_pickled_records(objects):
    assert objects["Scheme"] == lmm.Scheme("e2m1", (1, 16), True, "nvfp4") and objects["Scheme"].format.bits == 4
    assert objects["Strategy"] == lmm.Strategy("tma", block=(128, 256, 64), stages=3, precision="tf32")
    assert objects["VirtualInput"] == lmm.VirtualInput(None, (1, 2.0), torch.float16, 4)
    assert objects["VirtualOutput"] == lmm.VirtualOutput(None, (3,), 2)
    assert objects["Tuned"].untuned_seconds == 2e-6 and objects["Tuned"].candidates == 7
    assert objects["LineSizes"]._asdict() == {"lhs": 4, "rhs": 4, "out": 1}
    assert objects["Explanation"].line_sizes == objects["LineSizes"] and "a100" in repr(objects["Explanation"])
    assert objects["Report"].layers["lm_head"] == objects["LayerReport"]
    assert objects["LayerReport"].scheme == "int8-channel" and "q_proj.weight" in str(objects["Report"])
    assert objects["LayeredConfig"].to_dict()["overrides"] == {"lm_head": None}
    assert objects["LayeredConfig"].strategy is None and objects["LayeredQuantizer"].is_serializable()
    assert objects["LayeredPass"].uuid() is not None
    for name in ("LayeredError", "InvalidInputError", "InvalidConfigError", "LineSizeError", "UnavailableError"):
        assert type(objects[name]) is getattr(lmm, name) and str(objects[name]) == "a cause"


@torch.no_grad()
def test_pickled_layers(objects):
    def swiglu(y):
        return F.silu(y[:, 0::2]) * y[:, 1::2]

    layer, mlp = objects["Linear"], objects["SwiGLU"]
    x = values_of(lmm.quantize(X, "int8-channel"))
    assert_close(layer(X), swiglu(x @ layer.weight.double().T + layer.bias))
    assert_close(mlp(X), swiglu(X.double() @ values_of(mlp.swiglu_proj.weight).T) @ values_of(mlp.down_proj.weight).T)


@torch.no_grad()
def test_a_whole_pickled_model():
    pytest.importorskip("transformers", "5.27", "the pickle names that release's own classes")
    stored = torch.load(SAMPLES / "llama.pt", weights_only=False)
    assert stored.lm_head.weight is stored.model.embed_tokens.weight
    # transformers' own modules may have changed since, so its current ones run the stored layers.
    model, dense = (llama(num_hidden_layers=1) for _ in range(2))
    for name, module in stored.named_modules():
        if name.endswith(("lm_head", "embed_tokens", ".mlp")) or ".self_attn." in name:
            model.set_submodule(name, module)
    for name, weight in stored.named_parameters(remove_duplicate=False):
        values = values_of(weight) if isinstance(weight, lmm.QuantizedTensor) else weight
        for half, target in enumerate(("gate", "up")) if "swiglu" in name else ():
            dense.get_parameter(name.replace("swiglu", target)).copy_(values[half::2])
        if "swiglu" not in name:
            dense.get_parameter(name).copy_(values)
    assert_close(logits(model), logits(dense))


def scale_grads(x):
    sums = (x[:, :3] @ x).view(3, 2, 16)
    return torch.cat([(sums * (x.abs().floor() - 1).view(3, 2, 16)).sum(-1), -sums.sum(-1) * x[:, :2]])


@pytest.mark.parametrize(
    ("name", "operators", "function"),
    [
        ("Quantizing", {"quantize", "_wrap", "mm"}, lambda x: x @ values_of(lmm.quantize(X, "uint8-g16")).T),
        ("ScaleGrads", {"_scale_grads"}, scale_grads),
        ("ByDtypeName", {"_mm_by_dtype_name"}, lambda x: (x @ x.T).relu()),
    ],
)
def test_exported_programs(name, operators, function):
    program = torch.export.load(SAMPLES / f"{name}.pt2")
    targets = {str(node.target) for node in program.graph.nodes}
    assert {f"layered.{operator}.default" for operator in operators} <= targets
    assert_close(program.module()(X), function(X.double()))
