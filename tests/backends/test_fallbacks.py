"""Where no kernel can run, PyTorch's operations do."""

import subprocess
import sys

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import torch_layered_mm as lmm

NO_EXECUTABLE_MEMORY = """
import ctypes, sys, torch
def forbid():
    if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):  # PR_SET_MDWE
        sys.exit(77)
if sys.argv[1] == "from the start":
    forbid()
import torch_layered_mm as lmm
x, weight = torch.randn(9, 128), lmm.quantize(torch.randn(64, 128), "int4-g32")
def check(rows):
    values, own = weight.dequantize().double(), x[:rows]
    packed, codes = lmm.quantize(own, "int4-g32"), lmm.quantize(own, "int8-channel", check=False)
    for got, lhs in [
        (lmm.mm(own, weight.T), own), (lmm.mm(weight, own.T).T, own),
        (lmm.mm(packed, weight.T), packed.dequantize()), (lmm.mm(codes, weight.T), codes.dequantize()),
    ]:
        torch.testing.assert_close(got.double(), lhs.double() @ values.T, atol=1e-3, rtol=0)
check(2)
forbid()
check(2), check(3), check(9)
assert "may not make memory executable" in str(lmm.explain(x, weight.T, gpu="cpu"))
"""


def run(*arguments):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if result.returncode == 77:
        pytest.skip("needs Linux 6.3")
    assert result.returncode == 0, result.stderr[-2000:]


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
@pytest.mark.parametrize("when", ["from the start", "after some calls"])
@pytest.mark.slow
def test_a_process_without_executable_memory(when):
    pytest.importorskip("llvmlite")
    run("-c", NO_EXECUTABLE_MEMORY, when)


LOST = """
import ctypes, sys, warnings, torch
how, = sys.argv[1:]
if how == "llvmlite":
    sys.modules["llvmlite"] = None
if how == "AVX2":
    torch.cpu.get_capabilities = lambda: {"cpu_name": "old"}
import torch_layered_mm as lmm
x, weight = torch.randn(9, 128), lmm.quantize(torch.randn(64, 128), "int4-g32")
if how == "executable":
    lmm.mm(x[:1], weight.T)
    if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):
        sys.exit(77)
with warnings.catch_warnings(record=True) as seen:
    warnings.simplefilter("always")
    with lmm.backend("reference"):
        lmm.mm(x, weight.T)
    lmm.mm(x, x.T), lmm.mm(x.double(), weight.T), lmm.explain(x, weight.T, gpu="cpu")
    assert not seen, seen[0]
    lmm.mm(x, weight.T), lmm.mm(x[:2], weight.T), lmm.mm(x.half(), weight.T)
assert len(seen) == 1 and how in str(seen[0].message), seen
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
@pytest.mark.parametrize("how", ["llvmlite", "AVX2", "executable"])
@pytest.mark.slow
def test_losing_the_kernels_is_said_once(how):
    if how != "llvmlite":
        pytest.importorskip("llvmlite")
    run("-c", LOST, how)


@pytest.mark.slow
def test_a_device_without_kernels():
    run("-m", "tests.backends.other_device")


@pytest.mark.parametrize("device", ["mps", "xpu"])
def test_autocast_knows_mps_and_xpu(device):
    with FakeTensorMode():
        x = torch.empty(4, 4, device=device)
        torch.set_autocast_enabled(device, True)  # `torch.autocast` would look for the hardware
        try:
            assert torch.ops.layered.mm(x, x).dtype == torch.get_autocast_dtype(device)
        finally:
            torch.set_autocast_enabled(device, False)


def test_the_real_device_if_there_is_one():
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None or device.type == "cuda":
        pytest.skip("needs MPS, XPU or the like")
    x, weight = torch.randn(3, 128), lmm.quantize(torch.randn(64, 128), "int4-g32")
    got = lmm.mm(x.to(device), weight.to(device).T).cpu()
    torch.testing.assert_close(got.double(), x.double() @ weight.dequantize().double().T, atol=1e-3, rtol=0)
