"""A guard passes only what the signature stands for, and a signature holds all that makes a call valid."""

import hypothesis
import hypothesis.strategies as st
import pytest
import torch

import torch_layered_mm as lmm
from torch_layered_mm.problem.signature import signature_of

WEIGHT = torch.arange(-48.0, 48).view(3, 8, 4)
ROWS = st.sampled_from([(), (1,), (2,), (3,), (1, 1), (1, 2), (2, 1), (2, 2), (0, 2), (2, 1, 2)])


@st.composite
def tensors(draw, *kept, dtype=torch.float32):
    shape = (*draw(ROWS), *kept)
    x = (torch.arange(torch.Size(shape).numel()) % 3).view(shape).to(dtype)
    return x.mT.contiguous().mT if x.dim() > 1 and draw(st.booleans()) else x


@pytest.mark.parametrize("backend", ["auto", "reference"])
@hypothesis.settings(max_examples=300)
@hypothesis.given(x=tensors(8), residual=tensors(4))
def test_whatever_came_before_a_product_is_right_or_refused(backend, x, residual):
    want = x.double() @ WEIGHT[0].double()
    fits = residual.dim() <= want.dim() and all(
        size in (1, full) for size, full in zip(residual.shape[::-1], want.shape[::-1], strict=False)
    )
    weight = lmm.QuantizedTensor.from_parts(
        WEIGHT[0].T.char().contiguous(), torch.ones(4, 1), "int8-channel", dtype=x.dtype
    )
    with lmm.backend(backend):
        if fits:
            assert torch.equal(lmm.mm(x, weight.T, residual=residual).double(), want + residual)
        else:
            with pytest.raises(lmm.InvalidInputError, match=rf"residual has shape \({residual.shape[0]},"):
                lmm.mm(x, weight.T, residual=residual)


@pytest.mark.parametrize("backend", ["auto", "reference"])
@hypothesis.settings(max_examples=400)
@hypothesis.given(x=tensors(8), ids=tensors(dtype=torch.int64))
def test_whatever_came_before_a_grouped_product_is_right_or_refused(backend, x, ids):
    rows = x.shape[:-1]
    fits = len(rows) == ids.dim() and rows[:-1] == ids.shape[:-1] and rows[-1:] in ((1,), ids.shape[-1:])
    weight = lmm.QuantizedTensor.from_parts(
        WEIGHT.mT.char().contiguous(), torch.ones(3, 4, 1), "int8-channel", dtype=x.dtype
    )
    with lmm.backend(backend):
        if fits:
            want = (x.double().unsqueeze(-2) @ WEIGHT.double()[ids]).squeeze(-2)
            assert torch.equal(lmm.gather_mm(x, weight.mT, ids).double(), want)
        else:
            with pytest.raises(lmm.InvalidInputError, match="a row of lhs for each id"):
                lmm.gather_mm(x, weight.mT, ids)


def test_rows_and_a_weights_orientation_are_left_out():
    def signature(x, weight, transposed=False):
        return signature_of("mm", "auto", None, (x, weight), (None,) * 5, transposed)

    weight = torch.ones(4, 8)
    alike = signature(torch.ones(2, 8), weight.T), signature(torch.ones(3, 5, 8), weight, transposed=True)
    assert alike[0] == alike[1] != signature(torch.ones(2, 8), weight.T.contiguous())
    assert signature(torch.ones(8, 2).T, weight.T) != signature(torch.ones(8, 3).T, weight.T)
