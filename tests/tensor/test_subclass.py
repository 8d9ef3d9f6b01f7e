import copy
import io
import pickle
from pathlib import Path

import pytest
import torch

import torch_layered_mm as lmm
from tests.quant.reference import random_parts, values_of
from torch_layered_mm import QuantizedTensor


def with_every_part():
    codes, scale, zero = random_parts("uint4-g16", (8, 32))
    return QuantizedTensor.from_parts(
        codes, scale, "uint4-g16", zero=zero, global_scale=0.5, order=torch.randperm(32), dtype=torch.float16
    )


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True, **options)


def layer_with(weight):
    layer = torch.nn.Linear(32, 8, bias=False, device=weight.device)
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    return layer


def test_from_parts_wraps_without_copying():
    codes, scale = torch.tensor([[0x21, 0xF3]], dtype=torch.uint8), torch.tensor([[1.0, 10.0]])
    order = torch.tensor([2, 0, 3, 1])
    q = QuantizedTensor.from_parts(codes, scale, "int4-g2", global_scale=2.0, order=order, dtype=torch.float16)
    assert q.codes is codes and q.scale is scale and q.order is order and q.scheme == lmm.Scheme("int4", (1, 2))
    assert q.dequantize().tolist() == [[4, -20, 2, 60]] and q.dequantize().dtype == torch.float16
    assert q.nbytes == 2 + 8 + 4 + 32
    turned = QuantizedTensor.from_parts(codes.T, scale.T, "int4-g2", dim=0, dtype=torch.float32)
    assert turned.dequantize().tolist() == [[1], [2], [30], [-10]]


def test_dtypes_that_export_cannot_save_become_bytes():
    codes, scale, _ = random_parts("mxfp4", (4, 32), scale_dtype=torch.float8_e8m0fnu)
    q = QuantizedTensor.from_parts(codes.view(torch.float4_e2m1fn_x2), scale, "mxfp4", dtype=torch.float32)
    assert q.codes.dtype == q.scale.dtype == torch.uint8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"codes": [1]}, "codes is a list"),
        ({"codes": torch.ones(8, 16)}, "codes has dtype torch.float32"),
        ({"scale": torch.ones(2, 8)}, r"^scale has shape \(2, 8\); expected \(8, 2\)"),
        ({"scale": torch.ones(8, 2, device="meta")}, "scale is on device meta"),
        ({"zero": torch.ones(8, 2)}, "^zero is given"),
        ({"scheme": "uint4-g16"}, "^zero is missing"),
        ({"dim": 2}, "dim is 2"),
        ({"dtype": torch.int8}, "dtype is torch.int8"),
        ({"global_scale": torch.ones(1, 32)}, "global_scale has shape"),
        ({"order": torch.arange(31)}, r"order has .* shape \(31,\)"),
        ({"order": torch.zeros(32, dtype=torch.int64)}, "expected a permutation"),
    ],
)
def test_bad_parts(change, message):
    codes, scale, _ = random_parts("int4-g16", (8, 32))
    with pytest.raises(lmm.InvalidInputError, match=message):
        QuantizedTensor.from_parts(
            **{"codes": codes, "scale": scale, "scheme": "int4-g16", "dtype": torch.half, **change}
        )


def test_repr():
    assert repr(lmm.quantize(torch.ones(8, 32), "int4-g16")) == (
        "QuantizedTensor(int4-g16, shape=(8, 32), dim=-1, dtype=torch.float32, device='cpu', nbytes=192)"
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded])
@pytest.mark.parametrize("wrap", [lambda q: q, lambda q: q.T, torch.nn.Parameter])
def test_copies(duplicate, wrap):
    q = wrap(with_every_part())
    first, second = duplicate([q, q])
    assert first is second and first.codes.data_ptr() != q.codes.data_ptr()
    assert (first.dtype, first.requires_grad) == (q.dtype, q.requires_grad)
    assert isinstance(first, torch.nn.Parameter) == isinstance(q, torch.nn.Parameter)
    assert torch.equal(values_of(first), values_of(q))


def test_map_location():
    q = saved_and_loaded(with_every_part(), map_location="meta")
    assert q.is_meta and q.codes.is_meta


def test_a_file_of_format_version_1_loads():
    q = torch.load(Path(__file__).with_name("version1.pt"), weights_only=True)
    assert q.dequantize().tolist() == [[2, 280, 0, 40]]


def test_a_pickle_of_format_version_2_loads():
    q = pickle.loads(Path(__file__).with_name("version2.pickle").read_bytes())
    assert q.scale.dtype == torch.float8_e4m3fn and q.dequantize().tolist() == [[1, 2, 3, -12]]


@pytest.mark.parametrize("store", [torch.uint8, torch.float8_e4m3fn])
def test_float8_parts_are_pickled(store):
    q = lmm.quantize(torch.randn(4, 32), "e4m3-g16", store=store, scale_dtype=torch.float8_e4m3fn)
    for copied in (pickle.loads(pickle.dumps(q)), saved_and_loaded([q, q.scale])[0]):
        assert torch.equal(values_of(copied), values_of(q)) and copied.codes.dtype == store


def test_a_newer_format_is_refused(monkeypatch):
    state = lmm.QuantizedTensor.__getstate__
    monkeypatch.setattr(lmm.QuantizedTensor, "__getstate__", lambda x: state(x) | {"format_version": 4})
    stored = pickle.dumps(lmm.quantize(torch.ones(16), "nvfp4"))
    monkeypatch.undo()
    assert b"torch_layered_mm.tensor" not in stored
    with pytest.raises(lmm.InvalidInputError, match="format version 4"):
        pickle.loads(stored)


@pytest.mark.parametrize("target", ["quantized", "meta", "dense meta", "to_empty"])
def test_state_dict(target):
    source, layer = layer_with(with_every_part()), layer_with(with_every_part())
    if target != "quantized":
        layer = torch.nn.Linear(32, 8, bias=False, device="meta") if target == "dense meta" else layer.to("meta")
    if target == "to_empty":
        layer.to_empty(device="cpu")
    layer.load_state_dict(saved_and_loaded(source.state_dict()), assign="meta" in target)
    x = torch.randn(2, 32)
    assert torch.equal(layer(x), source(x))


def test_a_module_moves_its_quantized_weight():
    layer = layer_with(with_every_part())
    values = values_of(layer.weight)
    layer.to(torch.bfloat16).share_memory()
    assert isinstance(layer.weight, torch.nn.Parameter) and layer.weight.dtype == torch.bfloat16
    assert layer.weight.codes.is_shared() and torch.equal(values_of(layer.weight), values)
