"""Triton's own driver and launcher, on a stand-in for libcuda that the project doesn't need: `mockcuda`."""

import importlib.util
import subprocess
import sys

import pytest
import torch

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("mockcuda") is None or torch.cuda.is_available(), reason="needs mockcuda, and no GPU"
)

PRELUDE = """
import mockcuda, pytest, torch, torch_layered_mm as lmm
from concurrent.futures import ThreadPoolExecutor
x = torch.ones(512, 512, dtype=torch.bfloat16)
def call(*operands, **options):
    with lmm.backend("triton"):
        return lmm.mm(*operands, **options)
"""
PROGRAMS = {
    "each algorithm passes its tensors": """
from torch_layered_mm.call.algorithms import ALGORITHMS
weight = lmm.quantize(x, "int4-g128")
with mockcuda.card(sm=90) as launches:
    for name, algorithm in ALGORITHMS.items():
        out = call(x[:1] if algorithm.tile.is_vector else x, x.T, strategy=f"{name}:split_k=1")
        assert {x.data_ptr(), out.data_ptr()} <= set(launches[-1]["values"]) and name in launches[-1]["name"]
    call(x[:8], weight.T)
    assert any(weight.codes.data_ptr() in launch["values"] for launch in launches)
""",
    "a warm call from a new thread": """
with mockcuda.card(sm=90) as launches, ThreadPoolExecutor(1) as pool:
    call(x, x.T, strategy="tma")
    count = len(launches)
    pool.submit(call, x, x.T, strategy="tma").result()
    assert len(launches) == 2 * count
""",
    "a kernel that doesn't fit, twice": """
with mockcuda.card(sm=100, sms=148):
    for _ in range(2):
        with pytest.raises(lmm.UnavailableError, match="smaller block"):
            call(x, x.T, strategy="tma:block=256x256x32")
""",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_launch_path(name):
    result = subprocess.run([sys.executable, "-c", PRELUDE + PROGRAMS[name]], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
