"""Whatever changes, a replayed module gives what its own Python would."""

import copy
import os
import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import torch_layered_mm as lmm
from tests.replaying.helpers import Calls, tapes_of, warmed
from torch_layered_mm.replaying import replayer

pytest.importorskip("llvmlite")
pytestmark = pytest.mark.filterwarnings("ignore:a weight in .* has become dense")
GAIN, X = 1.0, torch.arange(64.0).view(2, 32).sin()


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def finish(x):
    return x * GAIN


class Settings:
    shift = 0.0


class Model(nn.Module):
    power = 1

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.LayerNorm(32), nn.Dropout())
        self.register_buffer("offset", torch.ones(32, 32))
        self.factors, self.options, self.settings = [2.0], {"scale": 1.0}, Settings()
        lmm.quantize_model(self.eval(), "int4-g16", overrides={"layers.2": None})

    def forward(self, x):
        y = self.layers(x) + self.offset[1] + self.settings.shift
        return finish(y * sum(self.factors) * self.options["scale"] * self.power)


CHANGES = {
    "a new weight": lambda m, _: setattr(
        m.layers[0], "weight", nn.Parameter(lmm.quantize(torch.randn(32, 32), "nf4-g16"))
    ),
    "new data": lambda m, _: setattr(m.layers[2].weight, "data", torch.randn(32, 32)),
    "new packed data": lambda m, _: setattr(m.layers[0].weight, "data", lmm.quantize(torch.randn(32, 32), "int4-g16")),
    "turned data": lambda m, _: setattr(m.layers[2].weight, "data", m.layers[2].weight.data.T),
    "a write": lambda m, _: m.layers[2].weight.data.mul_(-1),
    "a write into the scales": lambda m, _: m.layers[0].weight.mul_(4),
    "a write that makes it dense": lambda m, _: m.layers[0].weight.data[:16].add_(0.3),
    "a write through an earlier view": lambda view, _: view.add_(0.3),
    "a buffer": lambda m, _: setattr(m, "offset", m.offset * 3),
    "a module": lambda m, _: m.layers.__setitem__(1, nn.Tanh()),
    "one more module": lambda m, _: m.layers.append(nn.Tanh()),
    "a class": lambda m, _: setattr(m.layers[1], "__class__", nn.Sigmoid),
    "a hook": lambda m, _: m.layers[1].register_forward_hook(lambda _, args, y: y + args[0]),
    "a hook before": lambda m, _: m.layers[1].register_forward_pre_hook(lambda _, args: -args[0]),
    "an attribute": lambda m, _: setattr(m.layers[3], "eps", 1.0),
    "an option": lambda m, _: setattr(m.layers[2], "activation", "gelu"),
    "training": lambda m, _: m.train(),
    "a list": lambda m, _: m.factors.append(1.0),
    "a list's item": lambda m, _: m.factors.__setitem__(0, 5.0),
    "a dict": lambda m, _: m.options.update(scale=3.0),
    "an object's attribute": lambda m, _: setattr(m.settings, "shift", 1.0),
    "a class's attribute": lambda _, patch: patch.setattr(Model, "power", 2),
    "a new attribute of a class": lambda _, patch: patch.setattr(lmm.Linear, "__call__", lambda _, x: x, raising=False),
    "a method": lambda _, patch: patch.setattr(nn.ReLU, "forward", lambda _, x: x),
    "a global": lambda _, patch: patch.setattr(sys.modules[__name__], "GAIN", 2.0),
    "a function": lambda _, patch: patch.setattr(sys.modules[__name__], "finish", torch.tanh),
    "quantizing": lambda m, _: lmm.quantize_model(m, "int2-g16"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_it_is_never_stale(name, monkeypatch):
    model = Model()
    view = model.layers[0].weight.data
    warmed(model, X)
    before = model(X)
    CHANGES[name](view if "view" in name else model, monkeypatch)
    got = []
    for _ in range(4):
        torch.manual_seed(0)
        got.append(model(X))
    torch.manual_seed(0)
    want = Model.forward(model, X)
    assert not torch.allclose(want, before, atol=1e-3)
    torch.testing.assert_close(got, [want] * 4, atol=1e-4, rtol=1e-4)


def test_a_hook_is_called_every_time_and_the_handle_says_so():
    model, seen = Model(), []
    handle = warmed(model, X)
    for register in (model.layers[1].register_forward_hook, nn.modules.module.register_module_forward_hook):
        with register(lambda module, *_: seen.append(module)):
            for _ in range(4):
                model(X)
    assert seen.count(model.layers[1]) == 8
    assert "a ReLU has a hook" in str(handle) and "global forward hook" in str(handle)
    for _ in range(40):
        model(X)
    assert handle.replayed > 1


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_a_plain_module_of_its_own(duplicate):
    model = Model()
    warmed(model, X)
    other = duplicate(model)
    other.power = 3
    assert vars(other).keys() == {*vars(Model()), "power"}
    torch.testing.assert_close(other(X), 3 * model(X))


def test_a_forward_of_the_module_s_own_is_watched():
    model, gains = Model(), [1.0]
    model.forward = lambda x: x * gains[0]
    warmed(model, X)
    gains[0] = 2.0
    assert torch.equal(model(X), 2 * X)


def test_removing_gives_the_module_back():
    model = Model()
    model.forward = own = lambda x: x + 1
    keys, handle = set(vars(model)), warmed(model, X)
    handle.remove()
    assert vars(model).keys() == keys and model.forward is own and "removed" in str(handle)


class Counts(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x + self.calls


def test_a_module_that_changes_itself_stays_eager():
    handle = lmm.replay(model := Counts())
    assert [model(torch.zeros(())).item() for _ in range(50)] == [*range(1, 51)] and not handle.replayed


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * x.tolist()[0][1], "tolist"),
        (lambda x: torch.from_numpy(x.numpy() * 2), "numpy"),
        (lambda x: x * torch.from_numpy(np.ones(32, "float32")).add_(1), "NumPy array"),
        (lambda x: torch.tensor([x[0, 1]]), "tensor brings"),
        (lambda x: x[x > 0], "shape of aten.index"),
        (lambda x: x * random.random(), "generator of Python's"),
        (lambda x: x.add_(1) * float(x[0, 0]), "after the call has changed"),
        (lambda x: torch.mul(x, 2, out=torch.empty(0)), "resizes"),
        (lambda x: x * x.sum().item(), "branches on too many values"),
    ],
)
def test_what_can_t_be_replayed_is_eager(function, reason):
    handle = lmm.replay(module := Calls(function))
    for seed in range(12):
        results = []
        for run in (module, function):
            random.seed(seed)
            results.append(run(X + seed / 7))
        torch.testing.assert_close(*results)
    assert reason in str(handle) and not handle.replayed


def test_each_branch_on_a_value_gets_a_tape():
    handle = lmm.replay(module := Calls(lambda x: x + 1 if (x > 0).all() else x * 2))
    for value in (1.0, 1.0, 2.0, -1.0, -1.0, -2.0, 3.0):
        assert module(torch.tensor(value)) == (value + 1 if value > 0 else value * 2)
    assert handle.replayed == 3


def test_results_are_fresh_and_views_stay_views():
    def function(x, y):
        total = torch.tensor([1.0]).add_(x[0, 0])
        return {"total": total, "view": x[1], "same": [y, total]}

    warmed(module := Calls(function), X.clone(), X.clone())
    inputs = [(X + 1, X + 2), (X.repeat(2, 1)[2:], X + 3)]
    results = [module(*each) for each in inputs]
    for result, (x, y) in zip(results, inputs, strict=True):
        torch.testing.assert_close(result, function(x, y))
        assert result["view"].data_ptr() == x[1].data_ptr() and result["same"][0] is y


def test_arguments_that_overlap_otherwise_than_before():
    def function(x, y):
        first = y * 2
        x.add_(1)
        return first + y * 2

    warmed(module := Calls(function), X.clone(), X.clone())
    for pair in (lambda x: (x, x), lambda x: (x, x[:]), lambda x: (x, x.clone())):
        for _ in range(3):
            torch.testing.assert_close(module(*pair(X.clone())), function(*pair(X.clone())))


def test_gradients_autocast_and_compilation_pass_it_by():
    model = Model()
    handle = warmed(model, X)
    with torch.enable_grad():
        assert model(X).requires_grad
    with torch.autocast("cpu"):
        torch.testing.assert_close(model(X), Model.forward(model, X))
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(X), Model.forward(model, X))
    assert handle.replayed == 1 and "gradients are on" in str(handle)
    with torch.inference_mode():
        torch.testing.assert_close([model(X) for _ in range(3)], [Model.forward(model, X)] * 3)
    assert handle.replayed == 2


def test_threads_share_a_tape():
    model, inputs = Model(), [X * scale for scale in range(200)]
    handle = warmed(model, X)
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(torch.no_grad()(model), inputs))
    torch.testing.assert_close(got, [Model.forward(model, x) for x in inputs], atol=1e-3, rtol=1e-3)
    assert handle.replayed > 100


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_replays():
    weights = [lmm.quantize(torch.randn(4096, 32), "int4-g16") for _ in range(2)]
    module = Calls(lambda x: [(x @ weight.T).relu() for weight in weights])
    handle = warmed(module, X)
    want = module(X)[1].numpy()
    if not (child := os.fork()):
        os._exit(int(not ((module(X)[1].numpy() == want).all() and handle.replayed == 3)))
    assert os.waitpid(child, 0)[1] == 0


def test_tapes_are_bounded_and_new_lengths_compile_nothing(monkeypatch):
    from torch_layered_mm.replaying.launches import compiled

    model = Model()
    warmed(model, torch.ones(9, 32))
    monkeypatch.setattr(replayer, "MAX_TAPE_BYTES", 5 * tapes_of(model)[0].nbytes)
    monkeypatch.setattr(replayer, "MAX_KINDS", 8)
    kernels = compiled.cache_info().currsize
    for rows in range(10, 30):
        for _ in range(20):
            model(torch.ones(rows, 32))
    assert len(tapes_of(model)) == 5 and compiled.cache_info().currsize == kernels


def test_on_another_device_it_changes_nothing():
    model = nn.Linear(4, 4, device="meta")
    assert "the model is on meta" in str(lmm.replay(model)) and "forward" not in vars(model)
    with pytest.raises(lmm.InvalidInputError, match="expected an nn"):
        lmm.replay(torch.relu)
