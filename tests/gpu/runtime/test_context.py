import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import torch_layered_mm as lmm
from torch_layered_mm.gpu.runtime.context import ensure_context


@pytest.mark.parametrize(("platform", "library"), [("linux", "libcuda.so.1"), ("win32", "nvcuda.dll")])
def test_the_driver_has_its_platform_s_name(platform, library, monkeypatch):
    def missing(name):
        raise OSError(name)

    with ThreadPoolExecutor(1) as thread, monkeypatch.context() as patch:
        patch.setattr(ctypes, "CDLL", missing)
        patch.setattr(sys, "platform", platform)
        error = thread.submit(ensure_context, 0).exception()
    assert isinstance(error, lmm.UnavailableError) and library in str(error)
