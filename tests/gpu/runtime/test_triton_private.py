"""What the package assumes of Triton's insides."""

import inspect

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.nvidia import driver as nvidia
from triton.runtime.jit import JITFunction, mangle_type

import torch_layered_mm as lmm
from benchmarks.standin import standing_in
from torch_layered_mm.gpu.runtime import triton_private


@pytest.mark.parametrize("dtype", triton_private.DTYPES, ids=str)
def test_type_names(dtype):
    assert f"*{triton_private.type_name(dtype)}" == mangle_type(torch.empty(1, dtype=dtype))


def test_the_direct_launch_passes_what_triton_s_own_does():
    x, seen = torch.ones(16, 16).half(), []
    with standing_in("h100") as launches:
        lmm.mm(x, x)
        triton.knobs.runtime.launch_enter_hook.add(seen.append)  # a listener sends the launch down Triton's own path
        try:
            lmm.mm(x, x)
        finally:
            triton.knobs.runtime.launch_enter_hook.remove(seen.append)
    (metadata, direct), (_, hooked) = launches
    assert metadata.name == "layered_mm_simple_float16_float16_16x16x16"
    assert hooked[6].get()["name"] == metadata.name
    assert (direct[:6], direct[-3:], len(direct)) == (hooked[:6], hooked[-3:], len(hooked))
    assert list(inspect.signature(nvidia.CudaLauncher.__call__).parameters)[1:6] == [
        "gridX",
        "gridY",
        "gridZ",
        "stream",
        "function",
    ]


def test_the_interpreter_leaves_triton_as_it_found_it():
    def state():
        return [dict(vars(owner)) for owner in (tl, tl.core, tl.math, tl.tensor, JITFunction)]

    with lmm.backend("interpreter"):
        lmm.mm(torch.ones(3, 3), torch.ones(3, 3), activation="gelu")
        before = state()
        assert "_semantic" in inspect.signature(tl.load).parameters
        lmm.mm(torch.ones(4, 4), torch.ones(4, 4))
    assert all(value is other[name] for one, other in zip(before, state(), strict=True) for name, value in one.items())
