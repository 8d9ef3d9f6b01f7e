"""AOTInductor's packages, run where this library isn't."""

import platform
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim

import torch_layered_mm as lmm
from tests.native.cases import K, Layers, assert_computes, assert_keeps_infinities, inputs, operator_calls
from tests.op.cases import CASES, MM, assert_near, make, reference

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="packages hold kernels on Linux")]
EXAMPLES = Path(__file__).parents[2] / "examples"
ROWS = {0: Dim("tokens", min=0)}

_ELSEWHERE = """
import sys, torch, torch._inductor.codecache
sys.modules["torch_layered_mm"] = sys.modules["llvmlite"] = None
path = sys.argv[1]
torch.save(torch._inductor.aoti_load_package(path)(*torch.load(path + ".in")), path + ".out")
"""


def packaged(model, example, folder, **options):
    program = torch.export.export(model.eval(), example, **options)
    return torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))


def elsewhere(path, *tensors):
    torch.save(tensors, f"{path}.in")
    subprocess.run([sys.executable, "-c", _ELSEWHERE, path], check=True)
    return torch.load(f"{path}.out")


def test_a_package_holds_its_kernels_for_any_rows(tmp_path):
    path = packaged(model := Layers(), inputs(7), tmp_path, dynamic_shapes=(ROWS, ROWS))
    assert_computes(lambda *tensors: elsewhere(path, *tensors), model, 9)
    loaded = torch._inductor.aoti_load_package(path)
    for tokens in (0, 1, 2, 3, 4, 5, 300):
        assert_computes(loaded, model, tokens)
        assert all(map(torch.equal, loaded(*inputs(tokens)), model(*inputs(tokens))))
    assert_keeps_infinities(loaded, model)


def test_no_call_needs_the_operator(tmp_path):
    calls = [make(name, dtype) for name in CASES for dtype in (torch.float32, torch.float64)]

    class Calls(nn.Module):
        def forward(self, *operands):
            return [MM(**call | {"lhs": lhs}) for call, lhs in zip(calls, operands, strict=True)]

    calls = [call for call in calls if "strategy" not in call or call["lhs"].dtype == torch.float32]
    operands = tuple(call["lhs"] for call in calls)
    for out, call in zip(elsewhere(packaged(Calls(), operands, tmp_path), *operands), calls, strict=True):
        assert_near(out, reference(**call), torch.float32)


def test_quantized_activations(tmp_path):
    schemes = ("int8-channel", "e4m3-g32", "uint4-g24", "nvfp4", "mxfp8")

    class Each(nn.ModuleList):
        def forward(self, x):
            return [layer(x) for layer in self]

    torch.manual_seed(0)
    model = Each(nn.Linear(K, 32) for _ in schemes)
    for layer, scheme in zip(model, schemes, strict=True):
        lmm.quantize_model(layer, "int8-channel", activation_scheme=scheme)
    loaded = torch._inductor.aoti_load_package(packaged(model, (torch.randn(7, K),), tmp_path, dynamic_shapes=(ROWS,)))
    for x in (torch.randn(1, K), torch.randn(40, K)):
        with operator_calls() as calls:
            outputs = loaded(x)
        assert calls == []
        for out, want in zip(outputs, model(x), strict=True):
            assert_near(out, want.detach())


def example(folder):
    """The command that runs the example on a small model, and the tokens that it should print."""
    library = Path(torch.__file__).parent
    flags = [f"-I{library}/include", f"-L{library}/lib", f"-Wl,-rpath,{library}/lib,--no-as-needed"]
    flags += "-ltorch", "-ltorch_cpu", "-lc10"
    subprocess.run(["g++", "-std=c++20", EXAMPLES / "generate.cpp", "-o", folder / "generate", *flags], check=True)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, initializer_range=0.3, **sizes)
    lmm.quantize_model(model := transformers.LlamaForCausalLM(config).eval(), "int4-g32")
    want = model.generate(torch.tensor([[1, 5, 9]]), max_new_tokens=12, eos_token_id=None)[0, 3:].tolist()
    path = runpy.run_path(str(EXAMPLES / "export_package.py"))["export_package"](model, str(folder / "model.pt2"))
    return [folder / "generate", path, "12", "1", "5", "9"], want


def test_the_cpp_example(tmp_path):
    command, want = example(tmp_path)
    assert [*map(int, subprocess.run(command, check=True, capture_output=True).stdout.split())] == want
    assert len(set(want)) > 3
    if platform.machine() == "x86_64" and shutil.which("qemu-x86_64"):  # a processor with AVX but not AVX2
        result = subprocess.run(["qemu-x86_64", "-cpu", "SandyBridge", *command], capture_output=True, text=True)
        assert result.returncode == 1 and "CPU ISA level is lower than required" in result.stderr
