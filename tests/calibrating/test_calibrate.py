"""Calibration of plain modules. Losses are computed in float64, from the stored codes, on inputs that it never saw."""

import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torch_layered_mm as lmm
from tests.quant.reference import values_of
from torch_layered_mm.calibrating import lockstep, moments, walk
from torch_layered_mm.nn import convert

K = 64
MIX = torch.randn(K, K, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -2, K)[:, None]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def batches(count=4, rows=256):
    """Correlated columns of unlike sizes, as activations have."""
    return [torch.randn(rows, K) @ MIX * torch.logspace(-0.5, 0, K) for _ in range(count)]


def mlp(depth=2):
    return nn.Sequential(*(x for _ in range(depth) for x in (nn.Linear(K, K, bias=False), nn.Tanh())))


def loss(model, dense, x):
    twin = copy.deepcopy(dense).double()
    for name, weight in model.named_parameters():
        twin.get_parameter(name).data = (
            values_of(weight) if isinstance(weight, lmm.QuantizedTensor) else weight.double()
        )
    want = copy.deepcopy(dense).double()(x.double())
    return ((twin(x.double()) - want).norm() / want.norm()).item()


def quantized(dense, scheme="int4-g16", **options):
    model = copy.deepcopy(dense)
    return model, lmm.quantize_model(model, scheme, **options)


def gain(dense, scheme="int4-g16", inputs=None, **options):
    (x,), (calibrated, report) = batches(1), quantized(dense, scheme, calibration=inputs or batches(), **options)
    assert not report.uncalibrated
    return loss(calibrated, dense, x) / loss(quantized(dense, scheme, search=True)[0], dense, x)


def state(model):
    modules = [(type(x), dict(vars(x)), len(x._forward_pre_hooks)) for x in model.modules()]
    return modules, [(id(x), x.requires_grad, x.grad, x.tolist()) for x in model.parameters()], threading.active_count()


@pytest.mark.filterwarnings("ignore:.*2 bits")
@pytest.mark.parametrize(
    "scheme",
    [
        "int4-g16", "uint4-g32", "int2-g16", "uint2-g16", "int8-channel", "uint8-g32", "iq4-g32", "nf4-g64", "fp4-g16",
        "mxfp4", "nvfp4", "e4m3-channel", "int4-g24", "int4-tensor", "uint4-b24x16", "int4-b0x1", "int4-g16-mn",
    ],
)  # fmt: skip
def test_every_scheme_loses_less_than_with_the_search_alone(scheme):
    assert gain(mlp(1), scheme) < 0.75


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_the_result_is_an_ordinary_tensor_of_the_model_s_dtype(dtype):
    dense = mlp().to(dtype)
    model, _ = quantized(dense, "uint4-g16", calibration=[x.to(dtype) for x in batches()])
    plain = lmm.quantize(dense[0].weight, "uint4-g16")
    assert (model[0].weight.dtype, model[0].weight.order) == (dtype, None)
    for name in ("codes", "scale", "zero"):
        got, want = getattr(model[0].weight, name), getattr(plain, name)
        assert (got.dtype, got.shape, got.stride()) == (want.dtype, want.shape, want.stride())


def test_a_layer_too_wide_for_a_hessian_gets_weighted_scales(monkeypatch):
    monkeypatch.setattr(moments, "MAX_FEEDBACK_WIDTH", K - 1)
    dense, x = mlp(1), torch.randn(256, K) * (0.1 + (torch.arange(K) % 16 == 0))
    assert loss(quantized(dense, calibration=[x, x])[0], dense, x) < 0.6 * loss(quantized(dense)[0], dense, x)


def test_a_layer_cancels_some_of_the_error_before_it(monkeypatch):
    dense, inputs = nn.Sequential(nn.Linear(K, 4 * K), nn.Linear(4 * K, K)), batches(8)
    options = {"overrides": {"1": "int8-g16"}, "calibration": inputs}
    with_it = loss(quantized(dense, **options)[0], dense, inputs[-1])
    monkeypatch.setattr(moments, "CORRECTION", 0)
    assert with_it < 0.85 * loss(quantized(dense, **options)[0], dense, inputs[-1])


def test_the_report_measures_the_input_that_was_set_aside():
    dense, inputs = mlp(), batches()
    model, report = quantized(dense, calibration=inputs)
    assert report.divergence[1:] == ("relative error", 256, True) and "set aside" in str(report)
    assert report.divergence.value == pytest.approx(loss(model, dense, inputs[-1]), rel=0.01)
    other, _ = quantized(dense, calibration=[*inputs[:-1], *batches(1)])
    assert torch.equal(other[2].weight.codes, model[2].weight.codes)
    error = (values_of(model[0].weight) - dense[0].weight).norm() / dense[0].weight.norm()
    assert report.layers["0"].error == pytest.approx(error.item(), rel=1e-4)
    assert not quantized(dense, calibration=inputs[:1])[1].divergence.is_set_aside


class Branching(nn.Module):
    """It routes rows by hand, calls one layer three times, writes to its input, and never calls `unused`."""

    def __init__(self):
        super().__init__()
        self.last, self.cell, self.unused = (nn.Linear(K, K) for _ in range(3))
        self.experts = nn.ModuleList(nn.Linear(K, K) for _ in range(2))

    def forward(self, x, scale=1):
        x *= scale
        for _ in range(3):
            x = x + self.cell(x)
        y = torch.zeros_like(x)
        for expert, rows in zip(self.experts, (x[:, 0] > 0, x[:, 0] <= 0), strict=True):
            if rows.any():
                y[rows] = expert(input=x[rows])
        return {"out": self.last(y)}


def test_any_control_flow():
    dense, inputs = Branching(), batches(6)
    inputs[0] = inputs[0][:1]  # it skips an expert
    before = copy.deepcopy(inputs)
    model, report = quantized(dense, calibration=({"x": x, "scale": 2} for x in inputs))
    assert report.uncalibrated == {"unused": "the model never called it"} and "the model never called it" in str(report)
    assert all(map(torch.equal, inputs, before))
    searched, _ = quantized(dense)
    assert torch.equal(model.unused.weight.codes, searched.unused.weight.codes)
    seen = {}
    for name in ("cell", "experts.0", "experts.1", "last"):
        dense.get_submodule(name).register_forward_pre_hook(
            lambda _, args, kwargs, name=name: seen.update({name: (*args, *kwargs.values())[0]}), with_kwargs=True
        )
    dense(batches(1)[0], 2)
    for name, x in seen.items():
        ours, theirs = (
            loss(each.get_submodule(name), copy.deepcopy(dense.get_submodule(name)), x) for each in (model, searched)
        )
        assert ours < 0.85 * theirs, name


def test_a_weight_that_its_parent_reads_is_searched_and_still_measured():
    class Reading(nn.Sequential):
        def forward(self, x):
            return nn.functional.linear(x, self[0].weight)

    dense, inputs = Reading(nn.Linear(K, K, bias=False)), batches()
    model, report = quantized(dense, calibration=inputs)
    assert list(report.uncalibrated) == ["0"]
    assert report.divergence.value == pytest.approx(loss(model, dense, inputs[-1]), rel=0.01)


def test_a_tensor_that_is_written_between_two_layers_is_not_taken_for_the_same():
    class InPlace(nn.Sequential):
        def forward(self, x):
            self[0](x)
            return self[1](x.copy_(x.flip(1)))

    assert gain(InPlace(nn.Linear(K, K), nn.Linear(K, K))) < 0.75


def test_pytorch_s_own_encoder_in_training_mode_and_under_inference_mode():
    dense = nn.TransformerEncoder(nn.TransformerEncoderLayer(K, 2, K, batch_first=True), 2)
    model, inputs = copy.deepcopy(dense), batches(1, 1024)[0].view(32, 32, K)
    with torch.inference_mode():
        report = lmm.quantize_model(model, "int4-g16", calibration=inputs.clone(), bits=7)
    assert len(report.layers) == 4 and not report.uncalibrated and report.divergence.is_set_aside
    assert all(x.training for x in model.modules()) and torch.backends.mha.get_fastpath_enabled()
    model(inputs.requires_grad_()).square().sum().backward()
    assert inputs.grad.any()


def test_a_replayed_or_a_compiled_model_gets_the_same_codes():
    dense, inputs = mlp(), batches()
    want, measured = quantized(dense, calibration=inputs)
    replayed, compiled = copy.deepcopy(dense), torch.compile(copy.deepcopy(dense), backend="eager")
    handle = lmm.replay(replayed)
    for model in (replayed, compiled):
        with torch.no_grad():
            for x in inputs:
                model(x)
            assert lmm.quantize_model(model, "int4-g16", calibration=inputs).divergence == measured.divergence
            assert all(
                torch.equal(a.codes, b.codes) for a, b in zip(model.parameters(), want.parameters(), strict=True)
            )
            for x in inputs:
                torch.testing.assert_close(model(x), want(x))
    assert handle.replayed > 2


@pytest.mark.parametrize(
    ("rows", "reason"), [(torch.ones(8, K), "fewer than 32 tokens"), (torch.zeros(99, K), "zeros")]
)
def test_too_little_falls_back_to_the_search(rows, reason):
    dense = mlp(1)
    model, report = quantized(dense, calibration=[rows, rows])
    assert reason in report.uncalibrated["0"]
    assert torch.equal(model[0].weight.codes, quantized(dense)[0][0].weight.codes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": "self"}, "Sequential can't write its own text"),
        ({"calibration": "text.txt"}, "calibration is 'text.txt'; expected \"self\""),
        ({"calibration": 3}, "calibration is a int"),
        ({"calibration": ["words"]}, r"calibration\[0\] is text"),
        ({"calibration": []}, "calibration is empty"),
        ({"calibration": iter(())}, "calibration is empty"),
        ({"calibration": torch.empty(0, K)}, "calibration is empty"),
        ({"calibration": [()]}, r"calibration\[0\] is empty"),
        ({"calibration": iter(lambda: (MIX,), None)}, "over 1024 inputs"),
        ({"calibration": [MIX, MIX / 0]}, r"calibration\[1\] holds NaN or inf"),
        ({"calibration": [MIX * 1e30, MIX]}, "NaN or inf in the input of 0"),
        ({"calibration": [MIX, MIX[:, :8], MIX]}, "rows of 8; expected its 64"),
        ({"calibration": [(MIX, MIX)]}, "the model fail with TypeError"),
        ({"calibration": [MIX], "search": False}, "search is False"),
        ({"calibration": [MIX], "seed": -1}, "seed is -1"),
        ({"calibration": [MIX], "overrides": {"*": None}}, "no layer is to be quantized"),
        ({"bits": 4}, "expected at least 6.0"),
        ({"bits": "5"}, "bits is '5'"),
        ({"bits": torch.nan}, "bits is nan"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(options, message):
    before = state(model := mlp())
    with pytest.raises(lmm.InvalidInputError, match=message):
        lmm.quantize_model(model, "int4-g16", **options)
    assert state(model) == before


@pytest.mark.parametrize("place", ["between the layers", "quantizing", "installing"])
@pytest.mark.parametrize("bits", [None, 8])
def test_an_interrupt_leaves_the_model_as_it_was(place, bits, monkeypatch):
    model, calls = mlp(3), iter(range(2 if place != "between the layers" else 7))

    def counted(function):
        def call(*args):
            if next(calls, None) is None:
                raise KeyboardInterrupt
            return function(*args)

        return call

    if place == "between the layers":
        model[3].register_forward_hook(counted(lambda *_: None))
    owner, name = (walk, "_recipe") if place == "quantizing" else (convert, "put_in")
    if place != "between the layers":
        monkeypatch.setattr(owner, name, counted(getattr(owner, name)))
    before = state(model)
    with pytest.raises(KeyboardInterrupt):
        lmm.quantize_model(model, "int4-g16", calibration=batches(), bits=bits)
    assert state(model) == before


def test_what_is_held_at_the_last_layer_does_not_grow_with_the_depth(monkeypatch):
    """The profiler would miss what other threads free."""

    def alive():
        gc.collect()
        storages = (
            x.untyped_storage() for x in gc.get_objects() if type(x) is torch.Tensor and x.layout == torch.strided
        )
        return sum({x._cdata: x.nbytes() for x in storages}.values())

    def held(depth):
        model, inputs, found, recipe = mlp(depth), batches(2, 512), [], walk._recipe

        def noting(weight, searched):
            found.extend([alive()] if weight.tensor is model[-2].weight else [])
            return recipe(weight, searched)

        with monkeypatch.context() as patch:
            patch.setattr(walk, "_recipe", noting)
            before = alive()
            report = lmm.quantize_model(model, "int4-channel", calibration=inputs)
        return found[0] - before - report.bytes_after

    assert 0 < held(20) < 1.1 * held(2)


def test_the_bar_reaches_its_end_and_many_inputs_leave_the_threads_as_they_were(capsys, monkeypatch):
    monkeypatch.setattr(lockstep, "MAX_POOL_THREADS", 4)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    quantized(mlp(3), calibration=batches(), progress=True)
    with ThreadPoolExecutor(1) as later:
        counts = torch.get_num_threads(), later.submit(torch.get_num_threads).result()
    torch.set_num_threads(threads)
    assert counts == (2, 2) and "Calibrating: 100%" in capsys.readouterr().err


def test_autocast_inside_the_model_reaches_its_layers():
    class Casting(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu"):
                y = self[0](x @ torch.eye(K))
            return y.float()

    dense, (x,) = Casting(nn.Linear(K, K)), batches(1)
    model, _ = quantized(dense, calibration=batches(), bits=6)
    assert loss(model[0], dense[0], x) < 0.75 * loss(quantized(dense)[0][0], dense[0], x)


@pytest.mark.parametrize("scheme", ["int4-g32", "uint4-g32", "iq4-g32", "nf4-g64", "nvfp4"])
def test_the_search_is_the_default_and_can_be_turned_off(scheme):
    dense = mlp(1)
    nn.init.normal_(dense[0].weight)
    searched, plain = (values_of(quantized(dense, scheme, **x)[0][0].weight) for x in ({}, {"search": False}))
    assert torch.equal(plain, values_of(lmm.quantize(dense[0].weight, scheme)))
    assert (searched - dense[0].weight).norm() < 0.99 * (plain - dense[0].weight).norm()


def test_a_change_that_was_merged_into_a_calibrated_weight_is_kept():
    model = lmm.dequantize_model(quantized(mlp(), "iq4-g32", calibration=batches())[0])
    model[0].weight.data += 1e-4 * torch.randn(K, K)
    with pytest.warns(UserWarning, match="just off the grid"):
        _, report = quantized(model, "iq4-g32", calibration=batches())
    assert report.widened == ("0",)


@pytest.mark.parametrize(("bits", "scheme"), [(5, "iq4-g16"), (5.5, "int5-g32"), (6.5, "int6-g32")])
def test_bits_shorten_the_groups_of_a_table_and_widen_the_codes(bits, scheme):
    _, report = quantized(mlp().bfloat16()[:1], "iq4-g32", bits=bits)
    assert report.overrides == {"0": scheme} and report.bits == bits


@pytest.mark.parametrize("scheme", ["int3-g32", "uint4k32-g64", "int3k16-g64"])
def test_feedback_helps_two_planes_and_two_levels(scheme):
    dense, x = mlp(), torch.cat(batches())
    plain, calibrated = (quantized(dense, scheme, calibration=data)[0] for data in (None, batches()))
    assert (calibrated(x) - dense(x)).norm() < 0.8 * (plain(x) - dense(x)).norm()


def test_two_bits_warn_without_calibration_only(recwarn):
    quantized(mlp(), "uint2-g16", calibration=batches())
    assert not recwarn
    with pytest.warns(UserWarning, match='destroys a model. Give quantize_model calibration="self"'):
        quantized(mlp(), overrides={"0": "int2-g16"})


class Uneven(nn.Module):
    def __init__(self, factors):
        super().__init__()
        self.factors, self.layers = factors, nn.ModuleList(nn.Linear(K, K) for _ in factors)

    def forward(self, x):
        return sum(factor * layer(x) for factor, layer in zip(self.factors, self.layers, strict=True))


def test_bits_go_to_the_layers_that_bear_most_on_the_output():
    dense = Uneven([1, 300, 1, 1, 100, 1, 1, 1])
    model, report = quantized(dense, "int4-channel", calibration=batches(), bits=5.5)
    assert report.overrides == {"layers.1": "int8-channel", "layers.4": "int8-channel"}
    assert report.bits == 5.5 == 8 * sum(x.weight.nbytes for x in model.layers) / (8 * K * K)
    assert all(x.grad is None and x.requires_grad for name, x in model.named_parameters() if "bias" in name)


def test_bits_without_data_go_to_the_largest_errors_and_respect_overrides():
    dense = Uneven([1] * 4)
    dense.layers[2].weight.data[:, 0] = 1  # which coarsens the step of all the rest
    _, report = quantized(dense, "uint4-channel", overrides={"*.0": "int4-channel", "*.1": None}, bits=5.5)
    assert report.overrides == {"layers.2": "uint6-channel", "*.0": "int4-channel", "*.1": None}
    _, again = quantized(dense, "uint4-channel", overrides=report.overrides)
    assert again.layers == report.layers and report.bits <= 5.5
