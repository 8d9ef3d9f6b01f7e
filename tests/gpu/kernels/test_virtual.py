import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import torch_layered_mm as lmm
from examples.convolution import conv2d
from tests.gpu.kernels.operands import integers


@triton.jit
def read(args, batch, rows, ks, mask):
    return tl.load(args[0] + rows * args[1] + ks, mask=mask, other=0)


@triton.jit
def write_scaled(args, batch, rows, cols, mask, values):
    tl.store(args[0] + rows * args[1] + cols, values * args[2] * args[3], mask=mask)


@pytest.mark.parametrize("strategy", [None, "auto:split_k=2,cube_count=sm", "double_unit"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_convolution_by_implicit_im2col(device, dtype, strategy):
    images, filters = integers(2, 8, 7, 9, dtype=dtype), integers(12, 8, 3, 3, dtype=dtype)
    got = conv2d(images.to(device), filters.to(device), strategy)
    assert torch.equal(got.cpu().double(), F.conv2d(images.double(), filters.double(), padding="same"))


def launch(x, out, line_size=8, lhs=None, **options):
    operand = lmm.VirtualInput(read, (x, x.shape[1]), x.dtype, line_size)
    output = lmm.VirtualOutput(write_scaled, (out, out.shape[1], 0.5, tl.constexpr(4)), 4)
    return lmm.launch_kernel_virtual(lhs or operand, operand, output, **{"m": 24, "n": 24, "k": 64} | options)


def test_numbers_and_constants_reach_the_functions_and_the_plan_comes_back(device):
    x, out = integers(24, 64, dtype=torch.bfloat16), torch.empty(24, 24, device=device)
    explained = launch(x.to(device), out, activation="relu")
    assert torch.equal(out.cpu().double(), 2 * (x.double() @ x.double().T).relu())
    assert explained.line_sizes == (8, 8, 4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"line_size": 3}, lmm.LineSizeError, "lhs.line_size is 3"),
        ({"k": 60}, lmm.LineSizeError, "divides K = 60"),
        ({"line_size": 32, "strategy": "simple_unit:block=8x8x8"}, lmm.LineSizeError, "use block=8x8x32"),
        ({"m": -1}, lmm.InvalidInputError, "m is -1"),
        ({"activation": "tanh"}, lmm.InvalidInputError, "activation"),
        ({"strategy": "tma"}, lmm.LayeredError, "use double_buffering"),
        ({"lhs": lmm.VirtualInput(print, (), torch.bfloat16)}, lmm.InvalidInputError, "lhs.read"),
        ({"lhs": lmm.VirtualInput(read, ("x",), torch.bfloat16)}, lmm.InvalidInputError, "lhs.args holds a str"),
        ({"lhs": lmm.VirtualInput(read, (), torch.float32)}, lmm.InvalidInputError, "same dtype"),
        ({"lhs": torch.nn.Identity()}, lmm.InvalidInputError, "expected a VirtualInput"),
    ],
)
def test_bad_input(device, options, error, message):
    with pytest.raises(error, match=message):
        launch(torch.ones(24, 64, device=device).bfloat16(), torch.empty(24, 24, device=device), **options)


def test_the_cpu_path_says_that_it_runs_no_triton():
    with lmm.backend("auto"), pytest.raises(lmm.UnavailableError, match="interpreter"):
        launch(torch.ones(24, 64), torch.empty(24, 24))
