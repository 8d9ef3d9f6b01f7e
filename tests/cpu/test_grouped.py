"""`gather_mm` in the CPU kernels, on tensors that end at an unreadable page."""

import functools

import pytest
import torch

import torch_layered_mm as lmm
from tests.cpu.guarded import guarded
from tests.gpu.kernels.experts import check_grouped, routed
from tests.gpu.kernels.fuzz import run_grouped_case
from tests.gpu.kernels.operands import dense, integers, quantized


def check(lhs, rhs, ids, **options):
    arguments = lhs.arguments("lhs") | rhs.arguments("rhs") | options
    assert "vector kernel" in (text := str(lmm.explain(**arguments, ids=ids, gpu="cpu"))), text
    return check_grouped(None, lhs, rhs, ids, place=guarded, **options)


def test_every_height_of_a_strip(instruction_set):
    rhs = quantized(7, 70, 160, scheme="uint4-g32")
    ids = torch.repeat_interleave(torch.arange(-1, 8), torch.tensor([2, 1, 2, 3, 0, 4, 5, 19, 2]))[torch.randperm(38)]
    check(dense(19, 1, 160), rhs, ids.view(19, 2), bias=integers(7, 70), activation="swiglu")
    check(dense(1, 4, 160), rhs, torch.tensor([[6, 0, 6, 6]], dtype=torch.int32), alpha=integers(7, 1))


@pytest.mark.parametrize("scheme", [None, "mxfp4", "nf4-g64", "e4m3-b2x16x128", "int4-g32-mn"])
def test_weights(kernels, scheme):
    rhs = quantized(3, 48, 192, scheme=scheme) if scheme else dense(3, 48, 192)
    check(dense(2, 1, 192), rhs, routed(2, 3, experts=3))


def test_codes_on_both_sides(kernels):
    lhs, rhs = quantized(2, 1, 96, scheme="int8-g32", small=True), quantized(3, 20, 96, scheme="int4-channel")
    check(lhs, rhs, routed(2, 3, experts=3), out_dtype=torch.float32)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_skewed_rows_on_threads(kernels, threads, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    ids = (torch.rand(700) ** 4 * 9).long()
    check(dense(700, 160), quantized(9, 200, 160, scheme="uint4-g32"), ids)


def test_nan_stays_in_its_row_and_ids_of_no_expert_read_nothing(kernels):
    lhs, ids = dense(6, 160), torch.tensor([1, 2**32, 1, -(2**63), 3, 0])
    lhs.data[1:5, 7], lhs.values[2, 7] = torch.nan, torch.nan
    got = check(lhs, quantized(3, 40, 160, scheme="uint4-g32"), ids, bias=torch.ones(40))
    assert got.isnan().any(1).tolist() == [False, False, True, False, False, False]


def test_no_id_is_of_an_expert(kernels):
    assert not check(dense(3, 160), quantized(3, 40, 160, scheme="uint4-g32"), torch.full((3,), -1)).any()


def test_a_row_has_the_bits_that_mm_gives_it(kernels):
    x, weight, ids = (
        torch.randn(30, 256).bfloat16(),
        lmm.quantize(torch.randn(3, 64, 256), "int4-g128"),
        torch.arange(30) % 3,
    )
    want = torch.stack([lmm.mm(row, weight[expert].T) for row, expert in zip(x, ids.tolist(), strict=True)])
    assert torch.equal(lmm.gather_mm(x, weight.mT, ids), want)


def test_a_sample_of_the_fuzzer(kernels):
    assert sum(run_grouped_case(seed, None, guarded) for seed in range(12)) > 6
