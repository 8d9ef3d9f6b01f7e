import math

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

from tests.compile.graphs import rewritten
from tests.native.cases import operator_calls
from tests.op.cases import assert_near


def attend(q, k, v, mask=None, **options):
    """With the keys repeated as transformers does it."""
    batch, shared, count, depth = k.shape
    k, v = (x[:, :, None].expand(-1, -1, q.shape[1] // shared, -1, -1).reshape(batch, -1, count, depth) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, **options)


def operands(rows, count=40):
    torch.manual_seed(0)
    return torch.randn(2, rows, 6, 16).transpose(1, 2), torch.randn(2, 2, count, 16), torch.randn(2, 2, count, 16)


@pytest.mark.parametrize("cpp_wrapper", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_decoding_reads_the_cache_in_place(cpp_wrapper):
    torch.compiler.reset()
    compiled = torch.compile(attend, backend="layered", options={"cpp_wrapper": cpp_wrapper})
    (q, k, v), mask = operands(3), (torch.arange(40) < torch.tensor([[0], [1], [29]])).expand(2, 1, 3, 40)
    out, (code,) = run_and_get_code(compiled, q, k, v, mask, scale=0.3)
    assert "3840" not in code  # the batch stride of repeated keys
    assert_near(out, attend(q.double(), k.double(), v.double(), mask, scale=0.3))
    assert not out[:, :, 0].any()  # a query that sees nothing

    q[0, 0, 1, 0], k[1, 1, 5, 0] = math.nan, math.inf
    with operator_calls() as calls:
        out = compiled(q, k, v, mask, scale=0.3)
    assert calls == [] and out[0, 0, 1].isnan().all() and out[0, 1:].isfinite().all()
    assert torch.equal(out[1, 3:, 2].isnan().all(-1), q[1, 3:, 2, 0] > 0)


@pytest.mark.parametrize(
    ("rows", "count", "options", "is_rewritten"),
    [(1, 40, {}, True), (9, 9, {"is_causal": True}, True), (1, 5, {}, False), (80, 80, {}, False)],
)
def test_which_attention_is_rewritten(rows, count, options, is_rewritten):
    compiled, rewriter = rewritten(attend)
    tensors = operands(rows, count)
    assert_near(compiled(*tensors, **options), attend(*(x.double() for x in tensors), **options))
    assert rewriter.total == ({"rewrote attention": 1} if is_rewritten else {})


def test_attention_that_trains_is_left_alone():
    compiled, rewriter = rewritten(attend)
    compiled(*(x.requires_grad_() for x in operands(1))).sum().backward()
    assert rewriter.total == {}
