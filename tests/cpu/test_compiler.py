"""The machine code of every instruction set, which any processor can compile."""

import re

import pytest
import torch

import torch_layered_mm as lmm
from torch_layered_mm.call.call import Call
from torch_layered_mm.call.checks import check
from torch_layered_mm.cpu import planner, processor
from torch_layered_mm.cpu.config import PANEL
from torch_layered_mm.cpu.processor import Processor
from torch_layered_mm.tensor.unwrapping import unwrap

llvm = pytest.importorskip("llvmlite.binding")
compiler = pytest.importorskip("torch_layered_mm.cpu.compiler")

MULTIPLIES = {
    "avx2": {"ieee": r"vfmadd\d+ps.*ymm", "int16": r"vpmaddwd.*ymm", "int8": r"vpmaddubsw.*ymm"},
    "avx-vnni": {"ieee": r"vfmadd\d+ps.*ymm", "int16": r"\{vex\}\s+vpdpwssd.*ymm", "int8": r"\{vex\}\s+vpdpbusd.*ymm"},
    "avx512": {"ieee": r"vfmadd\d+ps.*zmm", "int16": r"vpmaddwd.*zmm", "int8": r"vpmaddubsw.*zmm"},
    "avx512-vnni": {"ieee": r"vfmadd\d+ps.*zmm", "int16": r"vpdpwssd.*zmm", "int8": r"vpdpbusd.*zmm"},
    "neon": {"ieee": r"fmla.*4s", "int16": r"sm(lal|ull).*4s", "int8": r"sdot.*16b"},
}


@pytest.mark.parametrize("name", MULTIPLIES)
@pytest.mark.parametrize("precision", ["ieee", "int16", "int8"])
@pytest.mark.parametrize("rows", [1, pytest.param(PANEL, marks=pytest.mark.full, id="panel")])
def test_the_k_loop_has_the_set_s_own_multiply(name, precision, rows):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple = f"{'aarch64' if name == 'neon' else 'x86_64'}-unknown-linux-gnu"
    target = Processor("any").limited_to(name)
    weight = lmm.quantize(torch.randn(64, 256), "int4-g128")
    call = unwrap(Call.of(torch.ones(1, 256), weight.T, strategy=f"auto:precision={precision}"))[0]
    _, product, _, _ = compiler.functions_of(planner.plan(call, check(call), target).kernel, rows)
    assembly = compiler.machine(name, triple).emit_assembly(product.parse())
    blocks = re.split(r"\n\.LBB", assembly)
    loop = max(blocks, key=lambda block: len(re.findall(MULTIPLIES[name][precision], block)))
    assert len(re.findall(MULTIPLIES[name][precision], loop)) >= 16
    if precision != "int8" or name == "avx-vnni":  # sums of two widths don't all fit
        assert not re.search(r"Spill", loop)
    if name == "avx-vnni":  # its processors have no AVX-512, and fault on that encoding
        assert not re.search(r"zmm|%[xy]mm(1[6-9]|[23]\d)|%k\d|\{evex\}|\{1to|^\s*vpdp", assembly, re.MULTILINE)


@pytest.mark.parametrize(
    "features, best",
    [
        ("", "avx2"),
        ("avx_vnni", "avx-vnni"),
        ("avx_vnni avx512_f avx512_bw avx512_dq avx512_vl avx512_vnni", "avx512-vnni"),
    ],
)
def test_the_features_choose_the_set(monkeypatch, features, best):
    if "avx2" in (own := torch.cpu.get_capabilities()):
        assert own.keys() >= set(features.split())
    capabilities = {"cpu_name": "any", **dict.fromkeys(f"avx2 fma3 f16c {features}".split(), True)}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert processor._hardware.__wrapped__().instruction_sets[0] == best


def test_layers_of_other_sizes_share_their_machine_code(kernels):
    def multiply(m, n, k):
        lmm.mm(torch.ones(m, k), lmm.quantize(torch.randn(n, k), "int4-g32").T)

    for m in range(1, 6):
        multiply(m, 64, 64)
    compiled = compiler._compile.cache_info().misses
    for m in range(1, 301, 13):
        multiply(m, 2 + m, 64 + 8 * m)
    assert compiler._compile.cache_info().misses == compiled
