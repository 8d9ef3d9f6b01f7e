import dataclasses
import json
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import pytest
import torch

import torch_layered_mm as lmm
from tests.gpu.planning import problem_of
from torch_layered_mm.call.call import Call
from torch_layered_mm.gpu.target.device import GPUS
from torch_layered_mm.gpu.tuning import table
from torch_layered_mm.gpu.tuning.choice import choose_plan
from torch_layered_mm.tuning.cases import Case, make_call

# Made up to pin the format; nothing in it was measured.
SAMPLE = (Path(__file__).parent / "samples/tuning-table-1.json").read_bytes()
H100 = GPUS["h100"]
DECODE = problem_of(make_call(Case(12, 4096, 4096, scheme="int4-g128"), "meta"))


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERED_MM_TUNING_DIR", str(tmp_path))
    monkeypatch.setattr(table, "_tables", {})
    return tmp_path / "h100-cuda-90-with-132-multiprocessors-triton3.6.json"


def block_of(problem, device=H100, strategy=None):
    return choose_plan(problem, lmm.Strategy.parse(strategy), device).selection.block


@pytest.mark.parametrize(
    "dress", [bytes, lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n")], ids=["clean", "Windows"]
)
def test_format_1_steers_auto_on_its_own_card_and_compiler_only(path, dress):
    path.write_bytes(dress(SAMPLE))
    assert block_of(DECODE) == (16, 32, 128)
    assert block_of(DECODE, strategy="auto:warps=2") == (16, 64, 128)
    assert block_of(DECODE, dataclasses.replace(H100, triton=(3, 8))) == block_of(DECODE, GPUS["b200"]) == (16, 64, 128)


def test_each_card_has_its_file_and_the_name_of_0_1_0_is_still_read(path):
    path.with_name(path.name.removeprefix("h100-")).write_bytes(SAMPLE)
    assert block_of(DECODE) == block_of(DECODE, GPUS["h200"]) == (16, 32, 128)
    key = table.key(DECODE, None, False)
    table.store(GPUS["h200"], {key: lmm.Strategy(block=(16, 16, 128))})
    table._tables.clear()
    assert (block_of(DECODE), block_of(DECODE, GPUS["h200"])) == ((16, 32, 128), (16, 16, 128))
    assert table.look_up(GPUS["h200"], "1x4096x4096x4096 bfloat16 bfloat16").algorithm == "tma"


def test_an_entry_for_8_tokens_leaves_4_their_own_plan(path):
    four, eight = (problem_of(make_call(Case(m, 4096, 4096, scheme="int4-g128"), "meta")) for m in (4, 8))
    untuned = block_of(four)
    table.store(H100, {table.key(eight, None, False): lmm.Strategy(block=(8, 64, 64), split_k=4)})
    assert block_of(eight) == (8, 64, 64) != block_of(four) == untuned


def test_a_bad_entry_costs_only_itself(path):
    path.write_bytes(SAMPLE.replace(b"tma:", b"tma:x_later=1,"))
    with pytest.warns(UserWarning, match="ignoring 1 entries.*x_later") as caught:
        assert block_of(DECODE) == block_of(DECODE) == (16, 32, 128)
    assert len(caught) == 1


def test_a_tuned_choice_is_validated_again(path):
    path.write_bytes(SAMPLE)
    x = torch.empty(4096, 4097, dtype=torch.bfloat16)[:, 1:]
    assert block_of(problem_of(make_call(Case(4096, 4096, 4096), "meta"))) == (64, 64, 64)
    assert choose_plan(problem_of(Call.of(x, x.T)), lmm.Strategy(), H100).strategy.algorithm == "double_buffering"


@pytest.mark.parametrize(
    "text",
    [b"", SAMPLE[:100], b"\xff\xfe", b"[]", b"[" * 100000, SAMPLE.replace(b'"format": 1', b'"format": 2'),
     SAMPLE.replace(b"cuda 90", b"cuda 80"), SAMPLE + b" " * 2**24],
    ids=["empty", "truncated", "binary", "list", "deep", "later", "other card", "huge"],
)  # fmt: skip
def test_a_damaged_table_is_a_miss_and_one_warning(path, text):
    path.write_bytes(text)
    with pytest.warns(UserWarning, match="ignoring the tuning table") as caught:
        assert block_of(DECODE) == block_of(DECODE) == (16, 64, 128)
    assert len(caught) == 1


@hypothesis.settings(max_examples=150, suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])
@hypothesis.given(
    st.integers(0, len(SAMPLE)), st.integers(0, 12), st.sampled_from([b"", b"0", b"8", b"null", b"{}", b'"', b"\x80"])
)
def test_no_damage_makes_a_call_fail(path, at, cut, noise):
    path.write_bytes(SAMPLE[:at] + noise + SAMPLE[at + cut :])
    table._tables.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert choose_plan(DECODE, lmm.Strategy(), H100).launches


def test_storing_sets_an_unreadable_table_aside(path):
    path.write_bytes(later := SAMPLE.replace(b'"format": 1', b'"format": 2'))
    with pytest.warns(UserWarning, match="format is 2"):
        table.store(H100, {"key": lmm.Strategy("tma")})
    assert json.loads(path.read_text())["entries"] == {"key": "tma"}
    assert path.with_suffix(".unreadable").read_bytes() == later


def test_a_folder_that_can_t_be_written_is_a_warning_and_the_winner_still_serves(path, monkeypatch):
    path.write_text("a file, not a folder")
    monkeypatch.setenv("LAYERED_MM_TUNING_DIR", str(path / "tables"))
    with pytest.warns(UserWarning, match="LAYERED_MM_TUNING_DIR") as caught:
        for key in "ab":
            table.store(H100, {key: lmm.Strategy("tma")})
    assert len(caught) == 1
    assert table.look_up(H100, "a") == lmm.Strategy("tma")


@pytest.mark.slow
def test_two_writers_keep_each_other_s_entries(path):
    winners = [{f"key {index}": lmm.Strategy("tma")} for index in range(200)]
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        list(pool.map(table.store, [H100] * len(winners), winners))
    assert len(json.loads(path.read_text())["entries"]) == len(winners)
