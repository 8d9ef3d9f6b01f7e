"""The search, in the interpreter, with a made-up clock in place of the GPU's timer."""

import itertools
import time

import pytest
import torch

import torch_layered_mm as lmm
from torch_layered_mm.backends import cache, dispatch
from torch_layered_mm.backends.gpu import tuning_table
from torch_layered_mm.plan.select import rivals
from torch_layered_mm.tuning import tuner
from torch_layered_mm.tuning.cases import Case, make_call

CASE, CPU = Case(4, 32, 256, scheme="int4-g128"), torch.device("cpu")
RIVALS = [lmm.Strategy.parse(text) for text in ("simple:block=8x32x64", "simple:stages=3", "simple:block=8x16x128")]


@pytest.fixture(autouse=True)
def small_search(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERED_MM_TUNING_DIR", str(tmp_path))
    monkeypatch.setattr(tuning_table, "_tables", {})
    monkeypatch.setattr(rivals, "other_shapes", lambda plan: RIVALS)
    with lmm.backend("interpreter"):
        yield
    cache.forget_plans()


def clock(*first):
    times = itertools.chain(first, itertools.repeat(9.0))
    return lambda function, copies: next(times)


def test_the_winner_is_stored_and_serves_later_calls(tmp_path, monkeypatch):
    call, plans, choose = make_call(CASE, CPU)._asdict(), [], dispatch.choose_plan
    lmm.mm(**call)
    (result,) = tuner.tune_cases([CASE], 600, False, CPU, clock(4.0, 2.0, 3.0))
    assert (result.seconds, result.untuned_seconds) == (2.0, 4.0)
    assert result.strategy.startswith("simple:block=8x32x64")
    assert result.candidates > 5
    assert result.strategy in next(tmp_path.glob("*.json")).read_text()

    tuning_table._tables.clear()
    monkeypatch.setattr(dispatch, "choose_plan", lambda *arguments: plans.append(choose(*arguments)) or plans[-1])
    lmm.mm(**call)
    assert str(plans[0].strategy) == lmm.explain(**call).strategy == result.strategy


def test_a_wrong_candidate_is_never_timed(monkeypatch):
    verdicts, is_right = iter([True, False]), tuner.is_right
    monkeypatch.setattr(tuner, "is_right", lambda *arguments: next(verdicts, True) and is_right(*arguments))
    with pytest.warns(UserWarning, match="8x32x64.*wrong results"):
        result, _ = tuner.search(CASE, 600, CPU, clock(4.0, 1.0))
    assert result.strategy.startswith("simple:block=8x16x128")


def test_the_time_budget_ends_the_search():
    with pytest.warns(UserWarning, match="1 shapes untuned"):
        (result,) = tuner.tune_cases([CASE, CASE], 0.2, False, CPU, lambda *_: time.sleep(0.2) or 1.0)
    assert result.candidates == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"work": [(1, 2)]}, r"work holds \(1, 2\)"),
        ({"work": [(1, 2, 3)], "tokens": [1]}, "tokens is given with shapes"),
        ({"work": [(1, 2, 3)], "seconds": 0}, "seconds is 0"),
        ({"work": [(1, 2, 3)], "scheme": "int5"}, "unknown scheme"),
        ({"work": torch.nn.Linear(2, 2)}, "no lmm.Linear"),
        ({"work": lmm.Linear(2, 2), "dtype": torch.half}, "with a model"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(lmm.InvalidInputError, match=message):
        lmm.tune(**arguments)


def test_it_refuses_without_a_gpu_and_during_a_capture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    for is_available, message in ((False, "PyTorch sees none"), (True, "capture")):
        monkeypatch.setattr(torch.cuda, "is_available", lambda is_available=is_available: is_available)
        with pytest.raises(lmm.UnavailableError, match=message):
            lmm.tune([(1, 64, 64)])
