import pytest
import torch

import torch_layered_mm as lmm
from tests.quant.reference import assert_close, values_of

SCHEMES = ["uint4-g16", "int8-channel", "e4m3-tensor", "nvfp4", "int2-b8x16-mn", "int4-b2x4x8"]
OPERATIONS = {
    "transpose": lambda x: x.transpose(-1, -2),
    "permute": lambda x: x[None].permute(1, 0, 3, 2),
    "rows": lambda x: x[:, 8:],
    "columns": lambda x: x[..., 16:32],
    "short last group": lambda x: x.narrow(-1, 32, 8),
    "batches": lambda x: x[2:],
    "nothing": lambda x: x[:, 8:8],
    "one batch": lambda x: x[-1],
    "unbind": lambda x: x.unbind()[1],
    "chunk": lambda x: x.mT.chunk(2, -1)[1],
    "split": lambda x: x.split([16, 24], -1)[1],
    "rejoin K": lambda x: torch.cat(x.split(16, -1), -1),
    "rejoin rows": lambda x: torch.cat(x.split(8, 1)[::-1], 1),
    "stack": lambda x: torch.stack([x[0], x[3]]),
    "reshape": lambda x: x.reshape(2, 2, 16, 40),
    "expand": lambda x: x[:, None].expand(4, 3, 16, 40),
    "index_select": lambda x: x.index_select(1, torch.tensor([3, 0, 9, 9])),
    "copies": lambda x: x.clone().detach().contiguous().to("cpu", copy=True),
}


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_stay_packed_and_keep_every_value(scheme, name):
    q = lmm.quantize(torch.randn(4, 16, 40), scheme)
    expected = OPERATIONS[name](values_of(q))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            result = OPERATIONS[name](q)
            assert isinstance(result, lmm.QuantizedTensor)
            assert torch.equal(values_of(result), expected)
            x = torch.randn(result.shape[-1], 2)
            assert_close(result @ x, expected @ x.double())


@pytest.mark.parametrize(
    ("scheme", "dim", "sizes"),
    [
        ("uint4-g16", 0, (4, 6)), ("uint4-g16", 1, (32, 8)), ("nvfp4", 0, (4, 6)),
        ("e4m3-tensor", 0, (4, 6)), ("int8-channel", 1, (16, 16, 8)), ("int4-g16", 0, (4, 0, 4)),
    ],
)  # fmt: skip
def test_separately_quantized_tensors_join(scheme, dim, sizes):
    pieces = [lmm.quantize(torch.randn(size, 32).movedim(0, dim), scheme) for size in sizes]
    joined = torch.cat(pieces, dim)
    assert torch.equal(values_of(joined), torch.cat([values_of(piece) for piece in pieces], dim))
    assert_close(joined @ torch.eye(joined.shape[1]), values_of(joined))
    assert joined.codes.stride(1) == 1 and joined.scale.stride(0) == 1


def test_a_row_is_a_quantized_vector():
    q = lmm.quantize(torch.randn(4, 32), "uint4-g16")
    assert torch.equal(values_of(q[2]), values_of(q)[2])
    assert torch.equal(values_of(q.T[:, 2]), values_of(q)[2])


def test_a_cut_may_not_split_a_word():
    q = lmm.quantize(torch.randn(4, 32), "int4-channel", store=torch.int32)
    assert torch.equal(values_of(q[:, 8:]), values_of(q)[:, 8:])
    with pytest.raises(lmm.InvalidInputError, match="splits a word of 8 values"):
        q[:, 4:]


@pytest.mark.parametrize("scheme", ["uint4-g16", "int8-channel", "int4-b4x16", "e4m3-tensor", "nvfp4"])
def test_a_row_takes_leading_dimensions(scheme):
    q = lmm.quantize(torch.randn(8, 32), scheme)
    assert torch.equal(q[5].view(1, 1, -1).dequantize(), q.dequantize()[None, 5:6])
    assert torch.equal(q[5][None].dequantize(), q.dequantize()[5:6])


def test_a_slice_is_a_view():
    q, other = (lmm.quantize(torch.randn(8, 32), "uint4-g16") for _ in range(2))
    expected = torch.cat([values_of(q)[:4], values_of(other)[4:]])
    q[4:] = other[4:]
    assert torch.equal(values_of(q), expected)


@pytest.mark.parametrize(
    ("scheme", "index"), [("nvfp4", slice(8)), ("e4m3-tensor", slice(8)), ("int8-channel", (..., slice(32)))]
)
@pytest.mark.filterwarnings("ignore:a weight in .* has become dense")
def test_a_write_leaves_the_values_that_share_a_part_with_it(scheme, index):
    q, other = (lmm.quantize(torch.randn(16, 64), scheme) for _ in range(2))
    want = values_of(q)
    want[index] = values_of(other)[index]
    q[index] = other[index]
    assert_close(q, want, 1e-7)


def test_halves_that_share_a_scale_can_trade_places():
    q = lmm.quantize(torch.randn(16, 64), "nvfp4")
    before = values_of(q)
    q[:12] = q[4:]
    assert torch.equal(values_of(q), torch.cat([before[4:], before[12:]]))


@pytest.mark.parametrize("view", [lambda q: q, lambda q: q[:8], lambda q: q.T, torch.nn.Parameter])
def test_a_write_between_forward_and_backward_is_noticed(view):
    q, other = (lmm.quantize(torch.randn(16, 32), "int4-g16") for _ in range(2))
    y = torch.nn.functional.linear(torch.ones(32, requires_grad=True), q)
    with torch.no_grad():
        view(q).copy_(view(other))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_an_axis_of_size_1_is_indexed_like_any():
    q = lmm.quantize(torch.randn(1, 8, 32), "int4-g16")
    assert torch.equal(values_of(q.index_select(0, torch.tensor([0, 0, 0]))), values_of(q).expand(3, 8, 32))
    with pytest.raises((IndexError, RuntimeError)):
        q.index_select(0, torch.tensor([5]))


def test_a_dense_parameter_refuses_quantized_data():
    layer = torch.nn.Linear(32, 8)
    before = layer.weight.clone()
    with pytest.raises(lmm.InvalidInputError, match=r"nn.Parameter"):
        layer.weight.data = lmm.quantize(before, "int4-g16")
    assert torch.equal(layer.weight, before)


def test_to_changes_the_logical_dtype_and_moves_the_parts():
    q = lmm.quantize(torch.randn(8, 32), "nvfp4")
    half, meta = q.to(torch.float16), q.to("meta", torch.bfloat16)
    assert half.dtype == half.dequantize().dtype == torch.float16 and torch.equal(values_of(half), values_of(q))
    assert meta.is_meta and meta.codes.is_meta and meta.global_scale.is_meta and meta.dtype == torch.bfloat16
    assert meta.scale.stride() == q.scale.stride() and meta.dequantize().shape == q.shape


@pytest.mark.parametrize(
    "operation",
    [
        lambda q: q.int(), lambda q: q.view(-1),
        lambda q: q.numpy(), lambda q: q.tolist(), lambda q: q[:, :8], lambda q: q[:, 1:], lambda q: q[::2],
        lambda q: q[0, 0], lambda q: q.diagonal(), lambda q: q.t_(),
        lambda q: torch.cat([q, q], 1), lambda q: torch.cat([q, torch.ones(8, 40)]),
        lambda q: torch.cat([q, lmm.quantize(torch.ones(8, 40), "int4-g8")]), lambda q: q[None].transpose(0, 1),
        lambda q: lmm.quantize(q, "int4-g8"), lambda q: torch.nn.functional.embedding(torch.tensor([0]), q, max_norm=1),
    ],
)  # fmt: skip
def test_what_would_cut_groups_or_expose_memory_is_refused(operation):
    with pytest.raises(lmm.InvalidInputError, match=r"dequantize\(\)"):
        operation(lmm.quantize(torch.randn(8, 40), "int4-g16"))


@pytest.mark.parametrize(
    ("scheme", "options"), [("int4-g32", {}), ("nf4-g16", {}), ("int4-g16", {"scale_dtype": torch.float64})]
)
def test_a_copy_from_another_layout_gives_its_values(scheme, options):
    q, source = lmm.quantize(torch.randn(8, 32), "int4-g16"), lmm.quantize(torch.randn(8, 32), scheme, **options)
    with pytest.warns(UserWarning, match="has become dense"):
        assert_close(q.copy_(source), values_of(source), 1e-7)


def test_assigning_data_replaces_the_parts():
    q, other = (
        torch.nn.Parameter(lmm.quantize(torch.randn(8, 32), "int4-g16")),
        lmm.quantize(torch.ones(2, 32), "nvfp4"),
    )
    q.data = other
    assert q.shape == (2, 32) and torch.equal(values_of(q), values_of(other))


@pytest.mark.gpu
def test_moving_to_a_gpu_and_back():
    q = lmm.quantize(torch.randn(8, 32), "nvfp4")
    assert q.cuda().codes.is_cuda and torch.equal(values_of(q.cuda().cpu()), values_of(q))
