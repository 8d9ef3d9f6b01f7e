"""The search, in the interpreter, with a made-up clock in place of the GPU's timer."""

import contextlib
import itertools
import time

import pytest
import torch

import torch_layered_mm as lmm
from tests.gpu.planning import plan
from torch_layered_mm.backends import cache
from torch_layered_mm.call.algorithms import ALGORITHMS
from torch_layered_mm.gpu import prepare
from torch_layered_mm.gpu.target.device import INTERPRETER
from torch_layered_mm.gpu.tuning import candidates, choice, table
from torch_layered_mm.tuning import tuner
from torch_layered_mm.tuning.cases import Case, make_call

CASE, CPU = Case(4, 32, 256, scheme="int4-g128"), torch.device("cpu")


@pytest.fixture(autouse=True)
def small_search(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERED_MM_TUNING_DIR", str(tmp_path))
    monkeypatch.setattr(table, "_tables", {})
    with lmm.backend("interpreter"):
        yield
    cache.forget_plans()


def clock(*first):
    times = itertools.chain(first, itertools.repeat(9.0))
    return lambda function, copies: next(times)


def rival(place):
    """The distinct plans of the first round, after the untuned one."""
    untuned = plan(CASE, gpu=INTERPRETER)
    found = {untuned.strategy: None}
    for strategy in candidates.other_shapes(untuned.problem, untuned.selection):
        with contextlib.suppress(lmm.LayeredError):
            found[plan(CASE, str(strategy), INTERPRETER).strategy] = None
    return str(list(found)[place])


def test_the_winner_is_stored_and_serves_later_calls(tmp_path, monkeypatch):
    call, plans, choose = make_call(CASE, CPU), [], choice.choose_plan
    call.run()
    (result,) = tuner.tune_cases([CASE], 600, False, CPU, clock(4.0, 2.0, 3.0))
    assert (result.seconds, result.untuned_seconds, result.strategy) == (2.0, 4.0, rival(1))
    assert result.candidates > 20
    assert result.strategy in next(tmp_path.glob("*.json")).read_text()

    table._tables.clear()
    monkeypatch.setattr(prepare, "choose_plan", lambda *arguments: plans.append(choose(*arguments)) or plans[-1])
    call.run()
    assert str(plans[0].strategy) == lmm.explain(*call.tensors, **call.keywords).strategy == result.strategy


def test_a_wrong_candidate_is_never_timed(monkeypatch):
    verdicts, is_right = iter([True, False]), tuner.is_right
    monkeypatch.setattr(tuner, "is_right", lambda *arguments: next(verdicts, True) and is_right(*arguments))
    with pytest.warns(UserWarning, match=f"{rival(1)} gives wrong results"):
        result, _ = tuner.tune_case(CASE, 600, CPU, clock(4.0, 1.0))
    assert result.strategy == rival(2)


def test_the_candidates_of_a_large_product_try_each_way_to_load_and_to_unpack():
    untuned, legal = plan(case := Case(256, 4096, 4096, scheme="int4-g128")), []
    for strategy in candidates.other_shapes(untuned.problem, untuned.selection):
        with contextlib.suppress(lmm.LayeredError):
            legal.append(plan(case, str(strategy)).selection)
    assert {each.algorithm.reader for each in legal} == {each.reader for each in ALGORITHMS.values()}
    assert {bool(each.copies) for each in legal} == {False, True}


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
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    for is_available, message in ((False, "PyTorch sees none"), (True, "capture")):
        monkeypatch.setattr(torch.cuda, "is_available", lambda is_available=is_available: is_available)
        with pytest.raises(lmm.UnavailableError, match=message):
            lmm.tune([(1, 64, 64)])
