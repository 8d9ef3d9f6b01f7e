"""Faults that matmul kernels are known for, each with the small input that shows it."""

import contextlib
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import torch_layered_mm as lmm
from tests.gpu.kernels.operands import Operand, check_product, dense, integers, quantized, require_descriptors
from tests.quant.reference import assert_close, values_of
from torch_layered_mm.backends.choice import current_backend
from torch_layered_mm.call.call import TENSORS, Call
from torch_layered_mm.call.checks import check
from torch_layered_mm.gpu.runtime import devices
from torch_layered_mm.gpu.tuning.choice import choose_plan
from torch_layered_mm.problem.describe import dense_layout, describe

ONE_OF_EACH_TILE = ["double_buffering", "simple_unit", "double_vecmat"]
FAR = 2**30


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def alone_on_the_card(device):
    """On a GPU the untouched gigabytes are really taken, so such tests take turns and hand them back."""
    with (
        FileLock(Path(tempfile.gettempdir(), f"layered-mm-{os.getuid()}.lock"))
        if device.type == "cuda"
        else contextlib.nullcontext()
    ):
        yield
        torch.cuda.empty_cache()


def far_apart(values, axis, device):
    """A copy whose `axis` has a stride of 2**30, in memory that is otherwise never touched."""
    strides = list(values.select(axis, 0).contiguous().stride())
    strides.insert(axis, FAR)
    return torch.empty_strided(values.shape, strides, dtype=values.dtype, device=device).copy_(values)


def launch_into(out, call):
    """The internal launch, which can write to any view."""
    checked, launcher = check(call), devices.launcher_for(out.device, current_backend())
    problem = describe(call, checked)
    assert problem.shape("out") == out.shape  # no batches were merged
    problem = replace(problem, out=dense_layout(out, out.shape))
    plan = choose_plan(problem, checked.strategy, launcher.device)
    buffers = [torch.empty(count, dtype=dtype, device=out.device) for count, dtype, _ in plan.buffers.values()]
    launcher.run(launcher.steps(plan.launches, ("out", *plan.buffers, *TENSORS)), (None, out, *buffers, *call.tensors))


@pytest.mark.parametrize(
    "strategy", ["auto", "auto:loading_precompute=always,split_k=2", "simple_unit", "double_vecmat"]
)
@pytest.mark.parametrize(
    ("name", "axis"), [("lhs", 0), ("lhs", 1), ("rhs", 1), ("rhs", 2), ("residual", 1), ("out", 1)]
)
def test_offsets_past_2_to_the_31(device, alone_on_the_card, name, axis, strategy):
    k = 3 if (name, axis) == ("rhs", 1) else 32
    tensors = {"lhs": (3, 3, k), "rhs": (3, k, 3), "residual": (3, 3, 3), "out": (3, 3, 3)}
    tensors = {part: integers(*shape, dtype=torch.float16) for part, shape in tensors.items()}
    want = tensors["lhs"].double() @ tensors["rhs"].double() + tensors["residual"]
    placed = {
        part: far_apart(value, axis, device) if part == name else value.to(device) for part, value in tensors.items()
    }
    out = placed.pop("out")
    launch_into(out, Call.of(**placed, strategy=strategy))
    assert torch.equal(out.cpu().double(), want)


@pytest.mark.parametrize("part", ["rhs", "rhs_scale", "rhs_zero"])
def test_far_offsets_in_a_quantized_operand(device, part):
    lhs, rhs = dense(2, 64), quantized(3, 64, scheme="uint4-g32")
    arguments = rhs.arguments("rhs")
    placed = {name: arguments[name].to(device) for name in ("rhs", "rhs_scale", "rhs_zero")}
    placed[part] = far_apart(arguments[part], 1, device)
    got = lmm.mm(lhs.data.to(device), **placed, rhs_scheme=rhs.scheme, out_dtype=torch.float64)
    assert torch.equal(got.cpu(), lhs.values @ rhs.values.T)


def test_more_batches_than_a_grid_s_y_and_z_hold(device, request, monkeypatch):
    lhs, rhs = dense(70000, 2, 2), dense(70000, 2, 2)
    chosen = slice(None) if device.type == "cuda" else [0, 65535, 65536, 69999]  # a simulator runs only these blocks
    if request.config.getoption("ptx", None):
        request.getfixturevalue("ptx_gpu").blocks = chosen
    elif device.type == "cpu":
        monkeypatch.setattr(
            "torch_layered_mm.gpu.runtime.triton_private.positions", lambda grid: [(x, 0, 0) for x in chosen]
        )
    got = lmm.mm(lhs.data.to(device), rhs.data.to(device).mT).cpu()
    assert torch.equal(got[chosen].double(), (lhs.values @ rhs.values.mT)[chosen])


@pytest.mark.parametrize("buffering", ["single", "double"])
@pytest.mark.parametrize("k", [34, 32, 96, 160])
def test_ragged_k_and_odd_numbers_of_steps(device, k, buffering):
    strategy = f"double_buffering:block=16x16x32,partition_buffering={buffering}"
    check_product(device, dense(16, k, dtype=torch.int8), dense(16, k, dtype=torch.int8), strategy=strategy)


@pytest.mark.parametrize(("lhs", "rhs"), [((0, 8), (4, 8)), ((4, 8), (0, 8)), ((0, 4, 8), (4, 8))])
def test_an_empty_output(device, lhs, rhs):
    assert check_product(device, dense(*lhs), dense(*rhs)).numel() == 0
    assert "none: the output is empty" in str(lmm.explain(dense(*lhs).data, dense(*rhs).data.T))


@pytest.mark.parametrize("strategy", ["auto", "auto:split_k=2", *ONE_OF_EACH_TILE])
@pytest.mark.parametrize("scheme", [None, "uint4-g32", "int8-channel"])
def test_k_of_0_gives_the_activated_bias(device, scheme, strategy):
    rhs = quantized(6, 0, scheme=scheme) if scheme else dense(6, 0)
    check_product(device, dense(3, 0), rhs, bias=integers(6), activation="relu", strategy=strategy)


@pytest.mark.parametrize("shape", [(1, 20, 40), (2, 1, 40), (2, 20, 1), (1, 1, 1)])
def test_strides_of_0(device, shape):
    expanded = dense(*shape).data.expand(2, 20, 40)
    operand = Operand(expanded.double(), expanded)
    check_product(device, operand, dense(2, 12, 40))
    check_product(device, dense(2, 12, 40), operand)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: torch.cat([x[:, :1], x], 1)[:, 1:],
        lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape),
        lambda x: torch.cat([x, x[:, :1]], 1)[:, :-1],
        lambda x: torch.cat([x, x[:, :1].expand(-1, 4)], 1)[:, :-4],
    ],
    ids=["sliced", "offset", "odd stride", "half a line"],
)
@pytest.mark.parametrize("scheme", [None, "uint4-g32"])
def test_false_alignment_after_an_aligned_call(device, view, scheme):
    lhs, rhs = dense(16, 64), quantized(32, 64, scheme=scheme) if scheme else dense(32, 64)
    check_product(device, lhs, rhs)
    check_product(device, lhs.map(view), rhs.map(view))


@pytest.mark.parametrize("algorithm", ["tma", "specialized"])
def test_nothing_is_written_outside_the_output(device, algorithm):
    require_descriptors(device)
    lhs, rhs = dense(70, 64), dense(35, 64)
    room = torch.full((72, 37), 99.0, dtype=torch.bfloat16, device=device)
    want = room.cpu().clone()
    want[1:71, 1:36] = lhs.values @ rhs.values.T
    launch_into(room[1:71, 1:36], Call.of(lhs.data.to(device), rhs.data.to(device).T, strategy=algorithm))
    assert torch.equal(room.cpu(), want)


@pytest.mark.parametrize("block", ["8x64x128", "32x32x128"])
@pytest.mark.parametrize("group", [16, 32, 96, 128, 256])
def test_each_value_gets_its_own_group_s_scale(device, group, block):
    rhs = quantized(40, 576, scheme=f"uint4-g{group}")
    check_product(device, dense(5, 576), rhs, out_dtype=torch.float32, strategy=f"auto:block={block},split_k=2")


@pytest.mark.parametrize(
    "strategy", ["auto", "auto:partition_buffering=double", "auto:x_unpack=true", *ONE_OF_EACH_TILE[1:]]
)
def test_scales_are_not_read_past_their_end(device, strategy):
    rhs = quantized(24, 160, scheme="mxfp4")
    room = torch.full((9, 32), 0xFF, dtype=torch.uint8)  # NaN
    scale = room[:5, :24].T.copy_(rhs.scale)
    check_product(device, dense(3, 160), rhs._replace(scale=scale), out_dtype=torch.float32, strategy=strategy)


@pytest.mark.parametrize("schemes", [("uint4-channel", "uint4-channel"), ("nf4-g32", "uint2-tensor")])
def test_a_tail_that_neither_operand_decodes_to_0(device, schemes):
    check_product(device, *(quantized(9, 40, scheme=scheme) for scheme in schemes), out_dtype=torch.float32)


@pytest.mark.parametrize("scheme", ["int4-tensor", "int4-tensor-mn"])
@pytest.mark.parametrize(("m", "n"), [(1, 32), (2, 32), (2, 2)])
def test_orientation_is_never_guessed(device, scheme, m, n):
    check_product(device, dense(m, 32), quantized(n, 32, scheme=scheme))


@pytest.mark.parametrize("level", ["channel", "g128", "g16"])
def test_no_overflow_before_scaling(device, level):
    x, codes = torch.full((2, 256), 200.0).half(), torch.full((16, 256), 100, dtype=torch.int8)
    scale = torch.full((lmm.Scheme.parse(f"int8-{level}").scale_shape((16, 256))[1], 16), 2.0**-10).half()
    got = lmm.mm(x.to(device), codes.to(device).T, rhs_scale=scale.to(device), rhs_scheme=f"int8-{level}")
    assert torch.equal(got.cpu(), torch.full((2, 16), 5000.0).half())


@pytest.mark.parametrize("algorithm", ONE_OF_EACH_TILE)
def test_split_k_keeps_large_partial_sums_that_cancel(device, algorithm):
    x = torch.zeros(1, 2048).bfloat16()
    x[0, 0], x[0, 1], x[0, -1] = 4096, 3, -4096
    got = lmm.mm(x.to(device), torch.ones(8, 2048).bfloat16().to(device).T, strategy=f"{algorithm}:split_k=2")
    assert got.tolist() == [[3.0] * 8]


@pytest.mark.parametrize("split_k", [5, 11, 40])
def test_split_k_writes_everything_and_repeats_its_bits(device, split_k):
    strategy = f"auto:block=16x32x32,split_k={split_k}"  # the last has more slices than K has steps
    check_product(device, dense(3, 700), dense(20, 700), out_dtype=torch.float32, strategy=strategy)
    lhs, rhs = torch.randn(3, 700).bfloat16().to(device), torch.randn(20, 700).bfloat16().to(device)
    first, second = (lmm.mm(lhs, rhs.T, out_dtype=torch.float32, strategy=strategy) for _ in range(2))
    assert torch.equal(first, second)


@pytest.mark.parametrize("algorithm", ["auto", "naive", *ONE_OF_EACH_TILE])
def test_float32_is_not_tf32(device, algorithm):
    lhs = torch.randint(2**12, 2**13, (16, 32)).float()
    check_product(device, Operand(lhs.double(), lhs), dense(16, 32, dtype=torch.float32), strategy=algorithm)


def test_flex32_multiplies_in_fp16(device):
    lhs = torch.randint(2**12, 2**13, (16, 32)).float()
    rounded = Operand(lhs.half().double(), lhs)
    check_product(device, rounded, dense(16, 32, dtype=torch.float32), strategy="auto:precision=flex32")


def test_long_fp8_sums_are_exact(device):
    ones = torch.ones(64, 16384, device=device).to(torch.float8_e4m3fn)
    got = lmm.mm(ones, ones[:16].T, out_dtype=torch.float32, strategy="auto:block=64x16x256,warps=4,split_k=1")
    assert torch.equal(got.cpu(), torch.full((64, 16), 16384.0))


@pytest.mark.parametrize("algorithm", ONE_OF_EACH_TILE)
@pytest.mark.parametrize("scheme", [None, "uint4-g32", "int8-channel"])
def test_nan_and_inf_spread_as_in_matmul(device, scheme, algorithm):
    x = dense(5, 34).data
    x[1, 3], x[3, 33] = torch.nan, torch.inf
    rhs = quantized(10, 34, scheme=scheme) if scheme else dense(10, 34)
    got = check_product(device, Operand(x.double(), x), rhs, activation="relu", strategy=algorithm)
    assert got[1].isnan().all()


@pytest.mark.parametrize("strategy", [None, "auto:x_unpack=true", "double_unit"])
@pytest.mark.parametrize("scheme", ["e4m3-g32", "e5m2-g16", "uint8-g16", "nvfp4"])
def test_values_may_exceed_float16_before_their_global_scale(device, scheme, strategy):
    x, weight = torch.randn(40, 128).half(), lmm.quantize(torch.randn(64, 128), scheme, scale_dtype=torch.float8_e4m3fn)
    got = lmm.mm(x.to(device), weight.to(device).T, strategy=strategy)
    assert_close(got.cpu(), x.double() @ values_of(weight).T, 2e-3)
