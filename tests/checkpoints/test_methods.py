import copy

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_layered_mm as lmm
from tests.checkpoints.helpers import SAMPLES, read_sample
from torch_layered_mm.checkpoints.files import read_json
from torch_layered_mm.checkpoints.formats import read_method
from torch_layered_mm.checkpoints.settings import Settings

LAYERS = [sample for path in sorted(SAMPLES.glob("*.safetensors")) if (sample := read_sample(path.stem))[2]]
WORDS = ["gptq", "awq", "fp8", "mxfp4", "tensor", "block", "group", "float", "pack-quantized", "re:(", "re:.*", ""]
JSON = st.recursive(
    st.none() | st.booleans() | st.sampled_from([-1, 0, 1, 3, 8, 32, 2**31, 10**30, 0.5, *WORDS]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["format", "weights"]), inner),
    max_leaves=3,
)


def objects(value):
    return [value, *(inner for child in value.values() for inner in objects(child))] if isinstance(value, dict) else []


@settings(max_examples=600, derandomize=True, deadline=None)
@given(st.data())
def test_a_mutated_config_converts_or_raises_our_error(data):
    tensors, expected, config = LAYERS[data.draw(st.integers(0, len(LAYERS) - 1))]
    config = copy.deepcopy(config)
    for _ in range(data.draw(st.integers(1, 2))):
        target = data.draw(st.sampled_from(objects(config)))
        target[data.draw(st.sampled_from(sorted(target) or ["format"]))] = data.draw(JSON)
    try:
        layout = read_method(Settings(config, "config")).format_of("layer")
        if set(layout.required) <= set(tensors):
            weight = layout.convert(*map(tensors.get, layout.required + layout.optional), dtype=torch.float32)
            assert weight.dequantize().isfinite().all() and expected.shape[0] in weight.shape
    except lmm.InvalidInputError as error:
        assert "expected" in str(error) or "targets it" in str(error)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.binary(max_size=12) | st.text('{}[]":,19e-\ufeff\r\n\\u', max_size=12).map(str.encode))
def test_any_bytes_are_an_object_or_raise_our_error(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "fuzzed.json"
    path.write_bytes(data)
    try:
        assert isinstance(read_json(path), dict)
    except lmm.InvalidInputError as error:
        assert "fuzzed.json" in str(error)
