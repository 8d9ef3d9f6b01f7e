"""What runs a CPU call, as `explain` tells it and as the call shows it."""

import subprocess
import sys

import pytest
import torch

import torch_layered_mm as lmm
from tests.quant.memory import peak_bytes
from torch_layered_mm.backends.prepare import on_processor
from torch_layered_mm.cli import main
from torch_layered_mm.cpu import reference
from torch_layered_mm.cpu.processor import _hardware, host
from torch_layered_mm.gpu.runtime import devices

BF16 = torch.bfloat16


def packed(scheme, n=64, k=256):
    return lmm.quantize(torch.randn(n, k), scheme)


def runs_on(monkeypatch, lhs, rhs, **options):
    """`explain`'s text, once the call has done as it says."""
    text, calls = str(lmm.explain(lhs, rhs, gpu="cpu", **options)), []
    with monkeypatch.context() as patch:
        patch.setattr(reference.F, "linear", lambda *args, real=reference.F.linear: calls.append(1) or real(*args))
        got = lmm.mm(lhs, rhs, **options)
    left, right = (x.dequantize() if isinstance(x, lmm.QuantizedTensor) else x for x in (lhs, rhs))
    want = left.double() @ right.double() * options.get("alpha", 1)
    torch.testing.assert_close(got.double(), want, rtol=0, atol=0.03 * want.abs().max())
    assert bool(calls) == ("PyTorch operations" in text) != ("vector kernel" in text)
    return text


@pytest.mark.parametrize(
    ("dtype", "scheme", "precision", "multiplicand"),
    [
        (torch.float32, "int4-g32", None, "float32"),
        (torch.float32, "int4-g32", "tf32", "float32"),
        (torch.float32, "int4-g32", "int16", "int16"),
        (torch.float32, "int4-g32", "int8", "int8"),
        (BF16, "int4-g32", None, "int16"),
        (torch.float16, "nvfp4", None, "int16"),
        (BF16, "int4-g32", "ieee", "float32"),
        (BF16, "int4-g20", "int8", "float32"),
        (BF16, "nf4-g64", None, "float32"),
    ],
)
def test_the_multiplicand(kernels, monkeypatch, dtype, scheme, precision, multiplicand):
    strategy = precision and f"auto:precision={precision}"
    text = runs_on(monkeypatch, torch.randn(3, 256).to(dtype), packed(scheme).T, strategy=strategy)
    assert f"{kernels} vector kernel, multiplied as {multiplicand}" in text


def test_many_rows_share_a_panel(kernels, monkeypatch):
    assert "panel" in runs_on(monkeypatch, torch.randn(16, 256), packed("int4-g32").T)
    assert "panel" not in runs_on(monkeypatch, torch.randn(1, 256), packed("int4-g32").T)


def test_a_quantized_lhs(kernels, monkeypatch):
    assert "weight is on the left" in runs_on(monkeypatch, packed("int4-g32"), torch.randn(256, 3))
    assert "bytes for the decoded lhs" in runs_on(monkeypatch, packed("mxfp4", 3), packed("int4-g32").T)
    assert "multiplied as int8" in runs_on(monkeypatch, packed("int8-channel", 3), packed("int4-g32").T)


@pytest.mark.parametrize(
    ("operands", "reason"),
    [
        (lambda: (torch.randn(3, 256).double(), packed("int4-g32").T), "sums in float64"),
        (lambda: (torch.ones(3, 8).char(), torch.ones(8, 32).char()), "sums in int32"),
        (lambda: (torch.randn(300, 64), torch.randn(64, 64)), "float32 product is as fast"),
        (lambda: (torch.randn(3, 64).to(BF16), torch.randn(64, 2).to(BF16)), "N below 16"),
        (lambda: (torch.randn(3, 32).to(BF16), torch.randn(64, 64).to(BF16)[::2, ::2]), "contiguous neither"),
    ],
)
def test_what_has_no_kernel(kernels, monkeypatch, operands, reason):
    assert reason in runs_on(monkeypatch, *operands())


def test_the_reference_backend(monkeypatch):
    with lmm.backend("reference"):
        assert "the backend is reference" in runs_on(monkeypatch, torch.randn(3, 256), packed("int4-g32").T)
        assert "PyTorch operations" in str(lmm.explain(torch.ones(2), torch.ones(2)))
        with pytest.raises(lmm.InvalidInputError, match="the reference backend expects CPU tensors"):
            devices.launcher_for(torch.device("cuda"), "reference")


@pytest.fixture
def with_bfloat16_instructions(kernels):
    with on_processor(host()._replace(features=frozenset(("amx_bf16", "bf16")))):
        yield


@pytest.mark.usefixtures("with_bfloat16_instructions")
def test_large_products_are_left_to_bfloat16_instructions(monkeypatch):
    x, weight = torch.randn(64, 256).to(BF16), torch.randn(64, 256).to(BF16)
    assert "vector kernel" in runs_on(monkeypatch, x[:1], weight.T)
    assert "has bfloat16 instructions" in runs_on(monkeypatch, x, weight.T)
    assert "has bfloat16 instructions" in runs_on(monkeypatch, x, weight.T, alpha=2)
    assert "vector kernel" in runs_on(monkeypatch, x.half(), weight.half().T)
    assert "vector kernel" in runs_on(monkeypatch, x, packed("int4-g32").T)


def test_a_processor_without_vectors(kernels, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "Old", "sse2": True})
    with on_processor(_hardware.__wrapped__()):
        assert "Old has neither AVX2" in runs_on(monkeypatch, torch.randn(3, 256), packed("int4-g32").T)


def python(code):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout


@pytest.mark.slow
def test_without_llvmlite():
    assert "need llvmlite" in python("""
import sys; sys.modules["llvmlite"] = None
import torch, torch_layered_mm as lmm
x, q = torch.randn(3, 64), lmm.quantize(torch.randn(32, 64), "int8-channel", check=False)
torch.testing.assert_close(x @ q.T, x @ q.dequantize().T)
print(lmm.explain(x, q.T, gpu="cpu"))
""")


@pytest.mark.slow
def test_import_compiles_nothing():
    assert python("import sys, torch_layered_mm; print('llvmlite' in sys.modules)") == "False\n"


def test_no_copy_of_the_weight_is_made(kernels, monkeypatch):
    monkeypatch.setattr("torch_layered_mm.cpu.program.new_empty", torch.Tensor.new_empty)
    x, weight = torch.randn(32, 2048), packed("int4-g128", 2048, 2048).T
    assert peak_bytes(lambda: lmm.mm(x, weight)) == 32 * 2048 * 4


def test_by_default_explain_says_what_runs_cpu_tensors(kernels):
    explained = lmm.explain(torch.randn(3, 256), packed("int4-g32").T)
    assert "vector kernel" in str(explained).splitlines()[0] or torch.cuda.is_available()
    assert (
        explained.view_line_sizes == lmm.explain(torch.randn(3, 256), packed("int4-g32").T, gpu="CPU").view_line_sizes
    )


def test_the_command(kernels, capsys):
    assert main(["explain", "16x4096x4096", "--scheme", "int4-g128", "--gpu", "cpu", "--compile"]) == 0
    text = capsys.readouterr().out
    assert "multiplied as int16" in text and "compiled" in text
