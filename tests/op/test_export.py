"""`python -m tests.op.test_export PATH` writes a sample. The stored ones are never written again."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import torch_layered_mm as lmm
from tests.op.cases import MM, assert_near, make, reference
from torch_layered_mm.call.call import Arguments

SAMPLES = sorted((Path(__file__).parent / "samples").glob("*.pt2"))


def pattern(*shape, modulus=7):
    """The same numbers in every release of PyTorch, which its random ones need not be."""
    return (torch.arange(torch.Size(shape).numel()) * 37 % modulus).view(shape)


class Model(torch.nn.Module):
    """A dense call, a `QuantizedTensor`, and a raw call with every argument of the schema."""

    def __init__(self):
        super().__init__()
        self.dense = torch.nn.Parameter(pattern(8, 8) / 4 - 0.75)
        self.bias = torch.nn.Parameter(pattern(8) / 4)
        self.register_buffer("codes", pattern(8, 4, modulus=256).to(torch.uint8))
        self.register_buffer("scale", (pattern(8, 2) + 1) / 64)
        self.register_buffer("zero", pattern(8, 2) + 4.0)
        weight = lmm.QuantizedTensor.from_parts(self.codes.clone(), self.scale.clone(), "int4-g4", dtype=torch.float32)
        self.quantized = torch.nn.Parameter(weight, requires_grad=False)

    def raw_call(self):
        return {
            "lhs": self.codes, "lhs_scale": self.scale, "lhs_zero": self.zero, "lhs_scheme": "uint4-g4",
            "rhs": self.codes.T, "rhs_scale": self.scale.T, "rhs_zero": self.zero.T, "rhs_scheme": "uint4-b1x4",
            "bias": self.bias, "alpha": self.bias[:, None], "residual": self.dense,
            "activation": "silu", "out_dtype": torch.float32, "strategy": "auto:batch_invariant",
        }  # fmt: skip

    def forward(self, x):
        x = lmm.mm(x, self.dense, self.bias, alpha=0.5, activation="gelu")
        return MM(F.linear(x, self.quantized), MM(**self.raw_call()))

    def expected(self, x):
        x = reference(x, self.dense, self.bias, torch.tensor(0.5), activation="gelu")
        x = reference(x, self.codes.T, rhs_scale=self.scale.T, rhs_scheme="int4-g4")
        return x @ reference(**self.raw_call())


def exported(device="cpu", strict=False):
    example = torch.ones(2, 5, 8, device=device)
    dynamic = ({0: Dim("batch"), 1: Dim("m")},)
    return torch.export.export(Model().to(device), (example,), dynamic_shapes=dynamic, strict=strict)


def assert_computes_the_model(function, device="cpu"):
    torch.manual_seed(0)
    for shape in ((2, 5, 8), (1, 1, 8), (3, 70, 8)):
        x = torch.randn(shape)
        assert_near(function(x.to(device)), Model().expected(x))


def run_elsewhere(load, path):
    """The result of another process, which imports only the package."""
    program = (
        "import sys, torch, torch_layered_mm\n"
        f"model = {load}\n"
        "torch.save(model(torch.load(sys.argv[1] + '.in')).detach(), sys.argv[1] + '.out')\n"
    )
    torch.save(x := torch.randn(3, 11, 8), f"{path}.in")
    subprocess.run([sys.executable, "-c", program, path], check=True, cwd=path.parent)
    assert_near(torch.load(f"{path}.out"), Model().expected(x))


def test_the_model_uses_every_argument():
    later = {name for name in make("two_levels") if name.endswith(("high_codes", "sub_scale"))}  # in the next test
    assert set(Model().raw_call()) | later == set(Arguments._fields)


def test_a_stored_program_with_two_planes_and_two_levels():
    program = torch.export.load(Path(__file__).parent / "samples" / "later" / "two_levels.pt2")
    call = make("two_levels", torch.float32)
    assert_near(program.module()(**{name: x for name, x in call.items() if torch.is_tensor(x)}), reference(**call))


@pytest.mark.parametrize("strict", [False, True])
def test_dynamic_shapes_and_decomposition(strict):
    program = exported(strict=strict)
    assert_computes_the_model(program.module())
    core = program.run_decompositions()
    assert len(core.graph.find_nodes(op="call_function", target=MM)) == 4
    assert_computes_the_model(core.module())


@pytest.mark.slow
def test_loads_in_another_process(tmp_path):
    torch.export.save(exported(), path := tmp_path / "model.pt2")
    run_elsewhere("torch.export.load(sys.argv[1]).module()", path)


def test_there_are_stored_programs():
    assert SAMPLES


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_a_stored_program_computes_what_it_did(path):
    assert_computes_the_model(torch.export.load(path).module())


@pytest.mark.full
def test_aot_inductor_package(tmp_path):
    torch._inductor.aoti_compile_and_package(exported(), package_path=str(path := tmp_path / "model.pt2"))
    assert_computes_the_model(torch._inductor.aoti_load_package(path))
    run_elsewhere("torch._inductor.aoti_load_package(sys.argv[1])", path)


@pytest.mark.gpu
@pytest.mark.full
def test_aot_inductor_package_on_a_gpu(tmp_path):
    path = torch._inductor.aoti_compile_and_package(exported("cuda"), package_path=str(tmp_path / "model.pt2"))
    assert_computes_the_model(torch._inductor.aoti_load_package(path), "cuda")


if __name__ == "__main__":
    sample = exported()
    for node in sample.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the paths of the machine that wrote it
    torch.export.save(sample, sys.argv[1])
