"""What 0.2.0 stored. The samples are that release's own output."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import torch_layered_mm as lmm
from tests.checkpoints.helpers import logits
from tests.quant.reference import assert_close, values_of
from tests.released.make_samples import IDS, STACK, X
from torch_layered_mm.checkpoints import load_file

SAMPLES = Path(__file__).with_name("samples") / "0.2.0"
LOGITS = {name: torch.tensor(row) for name, row in json.loads((SAMPLES / "logits.json").read_text()).items()}


def gathered(x, stack):
    return torch.einsum("ik,ink->in", x, stack.double()[IDS])


def stored_values(program):
    return values_of(program.state_dict["weight"])


def rounded_rows(x):
    return torch.stack([values_of(lmm.quantize(row.float(), "nvfp4")) for row in x])


@pytest.mark.parametrize(
    ("name", "operator", "function"),
    [
        ("Gathering", "gather_mm", lambda x, program: gathered(x, stored_values(program)).relu()),
        ("GatherByDtypeName", "_gather_mm_by_dtype_name", lambda x, _: gathered(x, STACK)),
        ("OuterSums", "_outer_sums", lambda x, _: torch.stack([x[e == IDS].T @ x[e == IDS, :4] for e in (0, 1)])),
        ("QuantizingRows", "_quantize_by_rows", lambda x, program: rounded_rows(x) @ stored_values(program).T),
    ],
)
def test_exported_programs(name, operator, function):
    program = torch.export.load(SAMPLES / f"{name}.pt2")
    assert f"layered.{operator}.default" in {str(node.target) for node in program.graph.nodes}
    assert_close(program.module()(X), function(X.double(), program))


@pytest.mark.parametrize("name", LOGITS)
@pytest.mark.usefixtures("ieee_layers")
def test_a_pickled_model_runs_and_saves(name, tmp_path):
    stored = torch.load(SAMPLES / f"{name}.pt", weights_only=False)
    # transformers' own modules may have changed since, so its current ones run the stored layers.
    config = transformers.AutoConfig.from_pretrained(SAMPLES / name)
    del config.quantization_config
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for key, module in stored.named_modules():
        is_ours = type(module).__module__.startswith("torch_layered_mm") or isinstance(module, nn.Embedding)
        if is_ours:
            model.set_submodule(key, module)
    for key, parameter in stored.named_parameters():
        owner, _, attribute = key.rpartition(".")
        setattr(model.get_submodule(owner), attribute, parameter)
    lmm.quantize_model(model, None)
    assert_close(logits(model)[0, -1], LOGITS[name], 1e-4)

    model.hf_quantizer = stored.hf_quantizer
    model.save_pretrained(tmp_path)
    assert_close(logits(lmm.load_pretrained(tmp_path))[0, -1], LOGITS[name], 1e-4)


@pytest.mark.parametrize("load", [lmm.load_pretrained, transformers.AutoModelForCausalLM.from_pretrained])
@pytest.mark.parametrize("name", LOGITS)
@pytest.mark.usefixtures("ieee_layers")
def test_checkpoints(name, load):
    model = load(SAMPLES / name)
    assert isinstance(model.model.layers[0].self_attn.v_proj.weight, lmm.QuantizedTensor)
    assert_close(logits(model)[0, -1], LOGITS[name], 1e-4)


@pytest.mark.usefixtures("ieee_layers")
def test_an_export():
    assert_close(logits(lmm.load_pretrained(SAMPLES / "exported_mixtral"))[0, -1], LOGITS["mixtral"], 1e-4)


def test_a_state_dict():
    state = load_file(SAMPLES / "state_dict.safetensors")
    assert torch.equal(state.pop("dense"), X)
    schemes = {"ordered": "uint4-g16", "columns": "int2-g8", "nvfp4": "nvfp4", "mxfp8": "mxfp8"}
    assert {name: str(x.scheme) for name, x in state.items()} == schemes
    wanted = {"ordered": STACK[0].flip(1), "columns": STACK[0], "nvfp4": STACK, "mxfp8": STACK}
    for (name, want), error in zip(wanted.items(), (0.07, 0.3, 0.13, 0.04), strict=True):  # each scheme's usual one
        assert (values_of(state[name]) - want).norm() < error * want.norm()
    assert state["nvfp4"].dtype == torch.bfloat16 and state["columns"].k_dim == -2


def test_a_tuning_table(tmp_path, monkeypatch):
    shutil.copy(next(SAMPLES.glob("h100-*.json")), tmp_path)
    monkeypatch.setenv("LAYERED_MM_TUNING_DIR", str(tmp_path))

    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")

    table = next(tmp_path.iterdir())  # a table is for one Triton, and this one must pass for the installed one
    installed = ".".join(pytest.importorskip("triton").__version__.split(".")[:2])
    table.with_name(table.name.replace("3.6", installed)).write_text(table.read_text().replace("3.6", installed))
    plain = lmm.explain(empty(3, 4096), lmm.quantize(empty(4096, 4096), "int4-g128").T, gpu="h100")
    assert "block=8x32x128" in plain.strategy and "split_k=2" in plain.strategy
    ids = torch.empty(4, dtype=torch.int64, device="meta")
    grouped = lmm.explain(empty(4, 256), lmm.quantize(empty(2, 512, 256), "int4-g128").mT, ids=ids, gpu="h100")
    assert "block=8x16x128" in grouped.strategy
