import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_layered_mm import InvalidInputError, Scheme

PIECES = [
    "int4",
    "UINT2",
    "e4m3",
    "nf4",
    "mxfp4",
    "nvfp4",
    "-",
    "-",
    "g",
    "b",
    "x",
    "0",
    "1",
    "128",
    "9" * 30,
    "٣",
    "mn",
]


@pytest.mark.parametrize(
    ("text", "scheme", "transposed"),
    [
        ("int4-g128", Scheme("int4", (1, 128)), "int4-b128x1-mn"),
        ("INT8-Channel", Scheme("int8", (1, 0)), "int8-b0x1-mn"),
        ("e4m3-tensor-MN", Scheme("e4m3", (0, 0), mn=True), "e4m3-tensor"),
        ("uint2-b2x4x8", Scheme("uint2", (2, 4, 8)), "uint2-b2x8x4-mn"),
        ("NVFP4", Scheme("e2m1", (1, 16), preset="nvfp4"), "e2m1-b16x1-mn"),
    ],
)
def test_spellings(text, scheme, transposed):
    assert Scheme.parse(text) == scheme
    assert str(scheme.transposed()) == transposed


@pytest.mark.parametrize("text", ["", "int4", "int7-g8", "int4-g", "int4-b8", "int4-g-1", "mxfp4-g32", "x" * 257, 4])
def test_malformed_schemes_are_refused(text):
    with pytest.raises(InvalidInputError, match="expected"):
        Scheme.parse(text)


@settings(max_examples=600, derandomize=True, deadline=None)
@given(
    st.text(max_size=20)
    | st.lists(st.sampled_from(PIECES), max_size=9).map("".join)
    | st.from_regex(r"(u?int[248]|e[245]m[123])-(g\d{1,12}|b[0-9]{1,3}(x[0-9]{1,11}){0,4})(-mn)?", fullmatch=True)
)
def test_any_text_round_trips_or_raises_our_error(text):
    try:
        scheme = Scheme.parse(text)
    except InvalidInputError as error:
        assert "expected" in str(error)
    else:
        assert Scheme.parse(str(scheme)) == scheme
        assert scheme.transposed().transposed() == Scheme(scheme.value, scheme.block, scheme.mn)
