import pytest
import torch
from torch.func import vmap

import torch_layered_mm as lmm
from tests.op.cases import CASES, MM, assert_near, make, reference

pytestmark = pytest.mark.filterwarnings("error:There is a performance drop")


def examples(tensor):
    """Three of a tensor's shape, along a last dimension."""
    return torch.stack([tensor, tensor.flatten().roll(1).view(tensor.shape), tensor * 3], -1)


@pytest.mark.parametrize("name", CASES)
def test_each_argument_alone_and_all_together(name):
    call = make(name, torch.float32)
    tensors = [key for key, value in call.items() if torch.is_tensor(value)]
    for names in [*([key] for key in tensors), tensors]:
        mapped = {key: examples(call[key]) for key in names}
        out = vmap(lambda example: MM(**call | example), in_dims=-1)(mapped)
        expected = [reference(**call | {key: value[..., i] for key, value in mapped.items()}) for i in range(3)]
        assert_near(out, torch.stack(expected))


def test_nested():
    lhs, rhs = torch.randn(2, 5), torch.randn(3, 5, 4)
    out = vmap(vmap(MM, (None, 0)), (0, None))(lhs, rhs)
    assert_near(out, torch.einsum("ak,bkn->abn", lhs.double(), rhs.double()))


def test_no_examples():
    assert vmap(MM, (0, None))(torch.randn(0, 5), torch.randn(5, 4)).shape == (0, 4)


def test_an_example_is_checked_as_it_would_be_alone():
    with pytest.raises(lmm.InvalidInputError, match=r"bias has shape \(2, 4\)"):
        vmap(MM, (0, None, None))(torch.randn(2, 5), torch.randn(5, 4), torch.randn(2, 4))
