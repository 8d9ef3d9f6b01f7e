"""`gather_mm` in the kernels: each way to find a block's rows, and the faults of other grouped products."""

import pytest
import torch

import torch_layered_mm as lmm
from tests.gpu.kernels.experts import check_grouped, expected, routed
from tests.gpu.kernels.fuzz import run_grouped_case
from tests.gpu.kernels.operands import dense, integers, quantized


@pytest.mark.parametrize("tokens", [1, 9, 27])
@pytest.mark.parametrize("scheme", [None, "uint4-g128", "mxfp4", "e4m3-b16x128"])
def test_both_products_of_a_layer(device, scheme, tokens):
    ids, rhs = routed(tokens, 3, experts=5), quantized(5, 40, 160, scheme=scheme) if scheme else dense(5, 40, 160)
    check_grouped(device, dense(tokens, 1, 160), rhs, ids, bias=integers(5, 40), activation="swiglu")
    check_grouped(device, dense(tokens, 3, 160), rhs, ids.int(), alpha=integers(5, 1))


def test_k_split_among_warps(device):
    check_grouped(device, dense(2, 1, 640), quantized(3, 40, 640, scheme="int4-g128"), routed(2, 2, experts=3))


@pytest.mark.parametrize("tokens", [5, 40])
@pytest.mark.parametrize(("lhs_scheme", "scheme"), [("e4m3-g128", "e4m3-b128x128"), ("uint4-b2x3x32", "int8-b2x0x0")])
def test_both_sides_quantized(device, lhs_scheme, scheme, tokens):
    rhs = quantized(3, 24, 256, scheme=scheme, small=True)
    for rows in (1, 2):
        lhs = quantized(tokens, rows, 256, scheme=lhs_scheme, small=True)
        check_grouped(device, lhs, rhs, routed(tokens, 2, experts=3), out_dtype=torch.float32)


@pytest.mark.parametrize("count", [64, 65, 1100])
@pytest.mark.parametrize("experts", [1, 30])
@pytest.mark.slow
def test_counts_at_the_edges_of_each_sort(device, experts, count):
    check_grouped(device, dense(count, 16), dense(experts, 16, 16), torch.randint(0, experts, (count,)))


@pytest.mark.parametrize("count", [8, 70])
def test_an_id_of_no_expert_reads_nothing_and_gives_zeros(device, count):
    ids = torch.tensor([1, -1, 3, 2**32, 2**32 + 1, -(2**63), 2**63 - 1, 1] * 9)[:count]
    lhs, rhs = dense(count, 32), dense(3, 16, 32)
    lhs.data[ids != 1], rhs.data[0::2] = torch.nan, torch.nan  # nor are experts without rows read
    got = check_grouped(device, lhs, rhs, ids, bias=torch.ones(16))
    assert not got[ids != 1].any()


@pytest.mark.parametrize(
    ("rows", "ids", "n", "k"),
    [((), (), 8, 8), ((1,), (5,), 8, 8), ((0, 1), (0, 2), 8, 8), ((2, 1), (2, 0), 8, 8), ((3,), (3,), 0, 8),
     ((3,), (3,), 8, 0), ((70,), (70,), 1, 1), ((2, 3, 1), (2, 3, 2), 7, 9)],
)  # fmt: skip
def test_shapes(device, rows, ids, n, k):
    check_grouped(
        device, dense(*rows, k), dense(2, n, k), routed(*ids, experts=2) if ids else torch.tensor(1), bias=integers(n)
    )


def test_any_strides(device):
    lhs, rhs = dense(6, 2, 24).map(lambda x: x.permute(2, 0, 1).contiguous().permute(1, 2, 0)), dense(3, 20, 24)
    check_grouped(device, lhs, rhs.map(lambda x: x.mT.contiguous().mT), routed(2, 6, experts=3).T)
    one = dense(1, 20, 24)
    check_grouped(
        device,
        lhs,
        one._replace(values=one.values.expand(3, -1, -1), data=one.data.expand(3, -1, -1)),
        routed(6, 2, experts=3),
    )


@pytest.mark.slow
def test_one_plan_serves_a_class_of_counts(device):
    rhs = dense(4, 16, 16)
    for count in (65, 128, 100, 17, 32, 24):
        check_grouped(device, dense(count, 16), rhs, routed(count, experts=4))


def test_experts_past_32_bit_offsets(device):
    rhs, room = dense(3, 16, 32, dtype=torch.int8), torch.empty(2**31 + 512, dtype=torch.int8, device=device)
    far = room.as_strided((3, 16, 32), (2**30, 32, 1)).copy_(rhs.data)
    check_grouped(device, dense(4, 32, dtype=torch.int8), rhs._replace(data=far), torch.tensor([2, 0, 2, 1]))


@pytest.mark.full
def test_more_rows_than_sorters_and_than_a_grid_axis(device):
    ids = torch.randint(0, 3, (70_000,), dtype=torch.int32)
    check_grouped(device, dense(70_000, 16), dense(3, 16, 16), ids)


@pytest.mark.full
def test_the_most_experts(device):
    check_grouped(
        device, dense(100, 16), dense(1022, 16, 16), torch.cat([routed(98, experts=1022), torch.tensor([1021, 1022])])
    )


def test_the_order_of_blocks_changes_no_bit(device):
    lhs, rhs, ids = torch.randn(90, 64).half(), torch.randn(3, 64, 80).half(), routed(90, experts=3)
    results = [
        lmm.gather_mm(lhs.to(device), rhs.to(device), ids.to(device), strategy=f"auto:block=16x32x32,order={order}")
        for order in ("row", "swizzle_col")
    ]
    assert torch.equal(*results)


@pytest.mark.parametrize("tokens", [0, 3, 50])
@pytest.mark.parametrize("by_rows", [False, True])
def test_gradients_with_an_empty_expert_and_nan_in_rows_of_none(device, by_rows, tokens):
    ids = torch.tensor([[0, 3], [3, 4], [-1, 4], [3, 0], [2, 3]] * 10)[:tokens]
    x, weight, bias = integers(tokens, 1, 20), integers(4, 20, 9), integers(4, 9)
    weight, grad = weight.mT.contiguous().mT if by_rows else weight, integers(tokens, 2, 9)
    exact = [part.double().requires_grad_() for part in (x, weight, bias)]
    want = expected(exact[0], exact[1].mT, ids, exact[2]) + 0 * sum(part.sum() for part in exact)
    want = torch.autograd.grad(want, exact, grad.double())
    x[2::5], grad[(ids < 0) | (ids > 3)] = torch.nan, torch.nan
    leaves = [part.half().to(device).requires_grad_() for part in (x, weight, bias)]
    got = torch.autograd.grad(lmm.gather_mm(*leaves[:2], ids.to(device), leaves[2]), leaves, grad.half().to(device))
    for ours, theirs in zip(got, want, strict=True):
        assert torch.equal(ours.cpu().double(), theirs)


@pytest.mark.parametrize("first", range(0, 12, 4))
def test_a_sample_of_the_fuzzer(device, first):
    assert any([run_grouped_case(seed, device) for seed in range(first, first + 4)])  # noqa: C419
