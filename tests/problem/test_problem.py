import pytest
import torch

import torch_layered_mm as lmm
from tests.gpu.planning import meta, problem_of
from torch_layered_mm.call.call import Call


@pytest.mark.parametrize(
    ("call", "batch", "m"),
    [
        (Call.of(meta(8, 1, 32), meta(32, 16), meta(16)), (), 8),
        (Call.of(meta(2, 3, 5, 32), meta(32, 16), residual=meta(2, 3, 5, 16)), (), 30),
        (Call.of(meta(4, 5, 32), meta(32, 16).expand(4, 32, 16)), (), 20),
        (Call.of(meta(4, 9, 32)[:, :5], meta(32, 16)), (4,), 5),
        (Call.of(meta(4, 5, 32), meta(32, 16), meta(5, 16)), (4,), 5),
        (Call.of(meta(2, 3, 5, 32), meta(2, 3, 32, 16)), (6,), 5),
        (Call.of(meta(2, 1, 5, 32), meta(3, 32, 16)), (2, 3), 5),
    ],
)
def test_batches_merge_where_every_tensor_allows(call, batch, m):
    problem = problem_of(call)
    assert (problem.batch, problem.m) == (batch, m)


@pytest.mark.parametrize(
    ("m", "n", "k", "kind"),
    [(8, 8, 8, "general"), (1, 8, 8, "vector-matrix"), (8, 1, 8, "matrix-vector"), (1, 1, 8, "inner"),
     (8, 8, 1, "outer"), (1, 8, 1, "scalar")],
)  # fmt: skip
def test_kinds(m, n, k, kind):
    assert problem_of(Call.of(meta(m, k), meta(k, n))).kind == f"{kind} product"


@pytest.mark.parametrize(("m", "n", "message"), [(2**31, 8, "M is 2147483648"), (2**30, 2**30, "blocks")])
def test_sizes_past_the_limits_are_refused(m, n, message):
    with pytest.raises(lmm.InvalidInputError, match=message):
        lmm.explain(meta(m, 8), meta(8, n), gpu="h100")


@pytest.mark.parametrize(("stride", "index"), [(2**30 - 16, "int32"), (2**30, "int64")])
def test_offsets_are_64_bit_only_when_they_must_be(stride, index):
    lhs = torch.empty_strided((3, 32), (stride, 1), dtype=torch.bfloat16, device="meta")
    assert f"{index} offsets" in str(lmm.explain(lhs, meta(32, 8), gpu="h100"))


def test_partial_sums_past_2_to_the_31_need_64_bit_offsets():
    operands = meta(16384, 512), meta(512, 32768)
    assert "int32 offsets" in str(lmm.explain(*operands, gpu="h100"))
    assert "int64 offsets" in str(lmm.explain(*operands, gpu="h100", strategy="auto:split_k=8"))
