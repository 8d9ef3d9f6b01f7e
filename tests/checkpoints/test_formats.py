import pytest
import torch

import torch_layered_mm as lmm
from tests.checkpoints.helpers import LAYER, SAMPLES, Checkpoint, logits, read_sample
from tests.quant.reference import assert_close, values_of
from torch_layered_mm.checkpoints import from_gguf, from_mxfp4
from torch_layered_mm.checkpoints.conversions import bit_fields
from torch_layered_mm.checkpoints.formats import read_method
from torch_layered_mm.checkpoints.settings import Settings

LAYERS = sorted(path.stem for path in SAMPLES.glob("*.safetensors") if not path.stem.startswith(("gguf", "mxfp4")))


@pytest.mark.parametrize("sample", LAYERS)
def test_a_layer_has_its_producers_values(sample, tmp_path):
    checkpoint = Checkpoint(sample)
    model = lmm.load_pretrained(checkpoint.write(tmp_path, shards=1 + len(sample) % 3))
    weight, expected = model.get_submodule(LAYER).weight, checkpoint.weight
    if "nvfp4" in sample or sample == "bnb-int8":  # their producers take the same factors in another order
        torch.testing.assert_close(
            weight.dequantize().to(expected.dtype), expected, rtol=2 * torch.finfo(expected.dtype).eps, atol=0
        )
    else:
        assert torch.equal(weight.dequantize().to(expected.dtype), expected)
    assert weight.codes.is_contiguous() and weight.scale.T.is_contiguous()
    assert (weight.scheme.format.bits == 3) == ("-3" in sample)
    assert (weight.order is not None) == ("desc-act" in sample)
    checkpoint.dense.get_submodule(LAYER).weight.data = values_of(weight).float()
    assert_close(logits(model), logits(checkpoint.dense), 1e-4)
    assert all(type(layer) is lmm.Linear for layer in model.modules() if isinstance(layer, torch.nn.Linear))


@pytest.mark.parametrize(("sample", "codes"), [("ct-nvfp4", "weight_packed"), ("modelopt-nvfp4", "weight")])
def test_nvfp4_keeps_its_codes_and_scales(sample, codes, tmp_path):
    weight = lmm.load_pretrained(Checkpoint(sample).write(tmp_path)).get_submodule(LAYER).weight
    tensors = read_sample(sample)[0]
    assert torch.equal(weight.codes, tensors[codes]) and torch.equal(
        weight.scale.float(), tensors["weight_scale"].float()
    )
    assert weight.scale.dtype == torch.float8_e4m3fn


def test_mxfp4():
    tensors, expected, _ = read_sample("mxfp4")
    assert torch.equal(from_mxfp4(**tensors).dequantize(), expected)


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0"])
def test_gguf(kind):
    tensors, expected, _ = read_sample(f"gguf-{kind}")
    assert torch.equal(from_gguf(tensors["data"], kind).dequantize(), expected)
    assert torch.equal(from_gguf(tensors["data"][1], kind).dequantize(), expected[1])


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda data: from_gguf(data, "Q8_K"), "kind is 'Q8_K'"),
        (lambda data: from_gguf(data[:, :20], "Q4_0"), "rows of 20 bytes"),
        (lambda data: from_gguf(data.numpy(), "Q4_0"), "data is ndarray"),
        (lambda data: from_mxfp4(data, data), "blocks is torch.uint8 of shape"),
        (lambda data: from_mxfp4(data[:, :48].view(8, 3, 16), data), r"scales is .* expected .* \(8, 3\)"),
    ],
)
def test_bad_tensors(convert, message):
    with pytest.raises(lmm.InvalidInputError, match=message):
        convert(read_sample("gguf-Q4_0")[0]["data"])


@pytest.mark.parametrize("bits", range(2, 9))
def test_fields_may_straddle_words(bits):
    values = torch.randint(2**bits, (37,)).tolist()
    stream = sum(value << bits * index for index, value in enumerate(values)).to_bytes(
        -(-37 * bits // 32) * 4, "little"
    )
    words = torch.frombuffer(bytearray(stream), dtype=torch.int32)[None]
    assert bit_fields(words, bits, 37).tolist() == [values]


@pytest.mark.parametrize(("bits", "release"), [(2, "7.7.0"), (4, "7.7.0"), (8, "1.4.2"), (3, "7.7.0"), (3, "5.8.0")])
def test_gptqmodels_zeros_of_0(bits, release):
    def words(values):
        stream = sum(value << bits * index for index, value in enumerate(values))
        return [stream >> 32 * index & 0xFFFFFFFF for index in range(bits)]

    zeros = [0, 0, 1, 2, 0, 3, 3, 0] * 4
    if bits == 3 and release == "7.7.0":
        stored = words([(zero - 1) % 8 for zero in zeros])
    else:
        ones = [0x24924924, 0x92492492, 0x49249249] if bits == 3 else words([1] * 32)
        stored = [word - one for word, one in zip(words(zeros), ones, strict=True)]
    config = {"quant_method": "gptq", "bits": bits, "group_size": -1, "meta": {"quantizer": [f"gptqmodel:{release}"]}}
    convert = read_method(Settings(config, "config")).format_of("layer").convert
    tensors = torch.zeros(bits, 32).int(), torch.tensor([stored]).int(), torch.ones(1, 32)
    assert convert(*tensors, dtype=torch.float32).dequantize()[:, 0].neg().tolist() == zeros
