"""The kernels of every instruction set, as the system's assembler reads them."""

import platform
import re
import shutil
import subprocess

import pytest
import torch

import torch_layered_mm as lmm
from tests.op.cases import assert_near
from torch_layered_mm.backends.prepare import on_processor
from torch_layered_mm.cpu.compiler import functions_of, machine
from torch_layered_mm.cpu.config import PANEL
from torch_layered_mm.cpu.processor import host
from torch_layered_mm.native.assembly import definition
from torch_layered_mm.native.direct import for_cpp
from torch_layered_mm.native.products import product_of

X, WEIGHT = torch.randn(1, 256), lmm.quantize(torch.randn(32, 256), "int4-g32")
INT8 = "auto:precision=int8"


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="for x86's assembler")
@pytest.mark.parametrize("name", ["avx512-vnni", "avx512", "avx-vnni"])
def test_a_processor_runs_the_kernels_or_says_that_it_lacks_them(name):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: lmm.mm(x, WEIGHT.T, strategy=INT8), options={"cpp_wrapper": True})
    has_them = name in host().instruction_sets
    with on_processor(host().limited_to(name)):
        if has_them:
            assert_near(compiled(X), X @ WEIGHT.dequantize().T, torch.bfloat16)
        else:
            with pytest.raises(RuntimeError, match=f"{name} kernels, and the processor lacks their instructions"):
                compiled(X)


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-as"), reason="needs the cross assembler")
def test_neon_assembles(tmp_path):
    tensors = [X, WEIGHT.codes.T, None, None, WEIGHT.scale.T, *[None] * 8]
    product = product_of("mm", tensors, (None, "int4-g32", None, None, INT8), host().limited_to("neon"))
    functions = dict.fromkeys(each for rows in (1, PANEL) for each in functions_of(product.program.kernel, rows))
    declarations = (definition(each, "neon", "aarch64-linux-gnu") for each in functions)
    text = "".join(code.partition('R"(')[2].partition(')");')[0] for code in declarations)
    subprocess.run(["aarch64-linux-gnu-as", "-o", path := tmp_path / "kernels.o"], input=text, text=True, check=True)
    listing = subprocess.run(["aarch64-linux-gnu-objdump", "-d", path], capture_output=True, text=True).stdout
    compiler = machine("neon", "aarch64-linux-gnu", reloc="pic", codemodel="small")
    llvms = "".join(compiler.emit_assembly(each.parse()) for each in functions)
    assert re.findall("sdot.*", listing) == re.findall("sdot.*", llvms) != []


@pytest.mark.skipif(platform.system() != "Linux", reason="C++ holds kernels on Linux")
def test_cpp_keeps_to_avx2_if_pytorch_does(monkeypatch):
    with on_processor(host()._replace(instruction_sets=("avx512", "avx2"))):
        monkeypatch.delenv("ATEN_CPU_CAPABILITY", raising=False)
        assert for_cpp().instruction_sets[0] == "avx512"
        monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
        assert for_cpp().instruction_sets == ("avx2",)
