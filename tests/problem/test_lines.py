import pytest
import torch

import torch_layered_mm as lmm
from tests.gpu.planning import meta


@pytest.mark.parametrize(
    ("view", "size"),
    [
        (lambda x: x[:, :64], 8),
        (lambda x: x[:, 1:65], 1),
        (lambda x: x[:, 4:68], 4),
        (lambda x: x[:, 4:68].as_subclass(type("Image", (torch.Tensor,), {})), 4),
        (lambda x: x[:, :62], 2),
        (lambda x: x[:, ::2], 1),
        (lambda x: x.view(-1)[: 16 * 66].view(16, 66)[:, :64], 2),
        (lambda x: x.T[:12], 4),
    ],
)
def test_a_line_divides_the_address_the_strides_and_the_extent(view, size):
    lhs = view(torch.empty(16, 128, dtype=torch.bfloat16))
    explained = lmm.explain(lhs, torch.empty(lhs.shape[1], 12, dtype=torch.bfloat16), gpu="h100")
    assert explained.line_sizes == explained.view_line_sizes == (size, 4, 4)


@pytest.mark.parametrize(
    ("value", "store", "size", "view_size"),
    [
        ("int8", torch.uint8, 16, 16),
        ("int4", torch.uint8, 16, 32),
        ("int4", torch.int32, 4, 32),
        ("int2", torch.int32, 4, 64),
    ],
)
@pytest.mark.parametrize("side", ["lhs", "rhs"])
def test_a_packed_line_is_multiplied_by_num_quants(value, store, size, view_size, side):
    packed, other = lmm.quantize(torch.ones(64, 256), f"{value}-g128", store=store), torch.ones(64, 256)
    operands = (packed, other.T) if side == "lhs" else (other, packed.T)
    explained = lmm.explain(*operands, gpu="h100")
    assert (getattr(explained.line_sizes, side), getattr(explained.view_line_sizes, side)) == (size, view_size)
    lmm.explain(*operands, gpu="h100", strategy=f"simple_unit:block=8x8x{view_size}")
    if view_size > size:
        with pytest.raises(lmm.LineSizeError, match=f"view line size is {view_size}.*use block=8x8x{view_size}"):
            lmm.explain(*operands, gpu="h100", strategy=f"simple_unit:block=8x8x{view_size // 2}")


def test_the_line_size_is_blamed_before_the_tile():
    packed = lmm.quantize(torch.ones(64, 256).half(), "int4-g128")
    with pytest.raises(lmm.LineSizeError, match="use block=16x64x32"):
        lmm.explain(torch.ones(16, 256).half(), packed.T, gpu="h100", strategy="double_buffering:block=16x64x16")


def test_packing_along_the_free_axis_limits_that_side_of_the_block():
    weight = {"rhs": meta(128, 32, dtype=torch.uint8), "rhs_scale": meta(), "rhs_scheme": "int4-tensor-mn"}
    with pytest.raises(lmm.LineSizeError, match="use block=16x32x64"):
        lmm.explain(meta(16, 128), **weight, gpu="h100", strategy="simple:block=16x16x64")
