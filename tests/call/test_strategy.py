import hypothesis
import hypothesis.strategies as st
import pytest
import torch

from torch_layered_mm import InvalidConfigError, Strategy, explain, mm
from torch_layered_mm.call.strategy import ALGORITHM_NAMES

# Every stable option. Stored tables and exported programs hold such strings, so this one must always parse.
EVERYTHING = (
    "double_buffering:block=128x256x64,warps=8,stages=3,split_k=4,precision=tf32,batch_invariant=true,plane_dim=32,"
    "multi_row=adaptive4,partition_buffering=double,loading_precompute=never,reader_mode=strict,"
    "load_specialization=false,order=swizzle_col,swizzle=4,cube_count=spread,partition=2"
)
OPTIONS = EVERYTHING.partition(":")[2].split(",")


def test_the_typed_form_and_the_string_agree():
    typed = Strategy("double_buffering", block=(128, 256, 64), warps=8, stages=3, split_k=4)
    assert Strategy.parse("double_buffering:block=128x256x64,warps=8,stages=3,split_k=4") == typed
    assert Strategy.parse(" Double_Buffering: split_k = 4, stages=3,warps=8,block=128X256x64") == typed
    assert str(Strategy.parse(EVERYTHING)) == EVERYTHING
    assert Strategy.parse(None) == Strategy("auto")
    assert (
        Strategy.parse("auto:batch_invariant")
        == Strategy.parse("auto:batch_invariant=1")
        == Strategy(batch_invariant=True)
    )


def test_only_precision_and_invariance_reach_the_backward_pass():
    assert str(Strategy.parse(EVERYTHING).for_backward()) == "auto:precision=tf32,batch_invariant=true"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fast", "unknown algorithm 'fast'; expected one of auto"),
        ("", "unknown algorithm"),
        ("auto:", "unknown option ''"),
        ("auto:tile=4", "unknown option 'tile'"),
        ("auto:warps=3", "warps is 3; expected a power of two"),
        ("auto:warps", "warps is ''"),
        ("auto:stages=0", "stages is 0"),
        ("auto:split_k=-1", "split_k is '-1'"),
        ("auto:block=64x64", "expected MxNxK"),
        ("auto:block=4096x64x64", "up to 1024"),
        ("auto:warps=2,warps=2", "given twice"),
        ("auto:batch_invariant=maybe", "true or false"),
        ("auto:" + " " * 2000, "at most 1024"),
        (3, "is a int"),
    ],
)
def test_bad_strings_are_refused_by_name(text, message):
    with pytest.raises(InvalidConfigError, match=message):
        Strategy.parse(text)


def test_the_cpu_path_refuses_stages_that_contradict_the_algorithm():
    with pytest.raises(InvalidConfigError, match="simple can't have stages=3; use stages=1, or double_buffering"):
        mm(torch.ones(2), torch.ones(2), strategy="simple:stages=3")


@pytest.mark.parametrize("options", [{"warps": True}, {"block": [16, 16, 16]}, {"stages": 2.0}, {"order": "zigzag"}])
def test_bad_fields_are_refused(options):
    with pytest.raises(InvalidConfigError, match=next(iter(options))):
        Strategy(**options)


@hypothesis.settings(max_examples=400)
@hypothesis.given(
    st.sampled_from(ALGORITHM_NAMES),
    st.lists(st.sampled_from(OPTIONS), max_size=5, unique=True),
    st.integers(0, 80),
    st.integers(0, 3),
    st.text("=,:x-0123456789 ٣²\0aİ", max_size=3),
)
def test_a_string_round_trips_or_raises_our_error(algorithm, options, at, cut, noise):
    text = algorithm + ":" * bool(options) + ",".join(options)
    assert Strategy.parse(str(Strategy.parse(text))) == Strategy.parse(text)
    try:
        damaged = Strategy.parse(text[:at] + noise + text[at + cut :])
    except InvalidConfigError:
        return
    assert Strategy.parse(str(damaged)) == damaged


@pytest.mark.parametrize("precision", ["int16", "int8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_gpu_does_better_than_the_cpu_s_precisions_allow(precision, dtype):
    x = torch.empty(64, 64, dtype=dtype, device="meta")
    assert explain(x, x, strategy=f"auto:precision={precision}", gpu="h100") == explain(x, x, gpu="h100")
