"""Takes the dense and the quantized model through the inputs side by side, and quantizes each layer on arrival.

So a layer sees the inputs that it will really get, and only one layer's moments exist at a time.
"""

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import InvalidInputError
from ..nn import experts
from ..nn.convert import Packed
from ..nn.weights import Weight
from ..quant.recipe import Recipe
from ..tensor import QuantizedTensor
from ..torch_private import version_of
from .inputs import Input
from .layers import Layers, arguments_of
from .lockstep import Run, Stop, started
from .moments import MIN_TOKENS, Moments


class _Visit(NamedTuple):
    """One input's call of a layer."""

    input: Input
    quantized: Stop
    dense: Stop | None  # unless the dense model has gone another way


class Walk:
    def __init__(self, layers: Layers, packed: Packed, weights: Sequence[Weight]) -> None:
        """It replaces those `weights` in `packed`, where they wait as the search left them."""
        self._layers, self._packed, self._left = layers, packed, set(weights)
        self._calls: Counter[Weight] = Counter()  # in one pass
        self._moments: dict[Weight, Moments] = {}
        self._last: tuple[list[Any], Moments] | None = None
        self._seen: list[weakref.ref[Tensor]] = []  # while they live, their ids are theirs
        self.uncalibrated: dict[Weight, str] = {}

    def run(self, inputs: Sequence[Input], after_each_weight: Callable[[], Any]) -> None:
        rank, visits = self._rehearse(inputs[0]), Counter[Weight]()
        calls = [functools.partial(self._pass, each) for each in inputs for _ in range(2)]
        with started(calls, self._layers.device) as runs:
            while self._left and (waiting := {run.stop.module for run in runs if run.stop}):
                module = min(waiting, key=rank.__getitem__)
                quantized, dense = (
                    [x if x.stop and x.stop.module is module else None for x in runs[at::2]] for at in (0, 1)
                )
                weights = [weight for weight in self._layers.weights[module] if weight in self._left]
                if weights and any(quantized) and not isinstance(module, nn.Embedding):
                    visits.update(weights)
                    done = [weight for weight in weights if visits[weight] >= self._calls[weight]]
                    self._visit(module, weights, _visits(inputs, quantized, dense), done)
                    self._left.difference_update(done)
                    for _ in done:
                        after_each_weight()
                if self._left:
                    self._resume(dense, contextlib.nullcontext)
                    self._resume(quantized, functools.partial(self._layers.quantized, module, self._packed))
        for weight in filter(self._left.__contains__, list(self._packed)):
            self._finish(weight)
            after_each_weight()

    def _pass(self, each: Input) -> None:
        self._layers.call(each)

    def _rehearse(self, each: Input) -> dict[nn.Module, tuple[int, int]]:
        """Counts each weight's calls, and ranks the layers. One that this input skips goes behind its neighbour."""
        order: dict[nn.Module, int] = {}

        def note(stop: Stop) -> Any:
            order.setdefault(stop.module, len(order))
            self._calls.update(() if isinstance(stop.module, nn.Embedding) else self._layers.weights[stop.module])
            return self._layers.compute(stop)

        self._layers.run(each, note)
        rank, place = {}, 0
        for at, module in enumerate(self._layers.model.modules()):
            rank[module] = (place := order.get(module, place)), at
        return rank

    def _resume(self, runs: Sequence[Run | None], setting: Callable[[], Any]) -> None:
        for run in runs:
            if run and run.stop:
                with setting():
                    results = [self._layers.compute(run.stop)]
                run.resume(results.pop())

    def _visit(self, module: nn.Module, weights: list[Weight], visits: list[_Visit], done: list[Weight]) -> None:
        with torch.autocast(weights[0].tensor.device.type, enabled=False):
            if experts.stacks_of(module):
                self._calibrate_experts(module, done, visits)
                return
            (weight,) = weights
            if self._calls[weight] > 1:  # its own earlier calls would count as drift
                visits = [visit._replace(quantized=visit.dense or visit.quantized, dense=None) for visit in visits]
                self._moments[weight] = _added(self._moments.get(weight) or Moments(weight.rows), visits)
            else:
                self._moments[weight] = self._shared_moments(weight, visits)
            if done:
                self._finish(weight)

    def _shared_moments(self, weight: Weight, visits: list[_Visit]) -> Moments:
        """q, k and v get the same tensors in turn, as gate and up do."""
        tensors = [arguments_of(stop)[0] for visit in visits for stop in visit[1:] if stop]
        key = [weight.tensor.device, weight.tensor.dtype, *map(version_of, tensors), *map(id, tensors)]
        if self._last is None or self._last[0] != key or any(x() is None for x in self._seen):
            self._last = None
            self._last, self._seen = (key, _added(Moments(weight.rows), visits)), [*map(weakref.ref, tensors)]
        return self._last[1]

    def _finish(self, weight: Weight) -> None:
        moments = self._moments.pop(weight, None)
        if moments is None:
            self.uncalibrated[weight] = "the model never called it"
        elif reason := _checked(moments, weight).shortcoming:
            self.uncalibrated[weight] = reason
        else:
            with torch.autocast(weight.tensor.device.type, enabled=False):
                self._packed[weight] = moments.quantized(weight.rows, _recipe(weight, self._packed[weight])).cpu()

    def _calibrate_experts(self, module: Any, weights: list[Weight], visits: list[_Visit]) -> None:
        """Each on the tokens that are routed to it, which count as much as the router says."""
        by_name = {weight.holders[0][2]: weight for weight in self._layers.weights[module]}
        tokens, ids, shares = (
            torch.cat([x.input.rows_of(arguments_of(x.quantized)[at]) for x in visits]) for at in range(3)
        )
        dense_tokens = torch.cat([visit.input.rows_of(arguments_of(_paired(visit))[0]) for visit in visits])
        first, second = experts.stacks_of(module)
        count, starved = len(getattr(module, first)), Counter[Weight]()
        for expert in range(count):
            rows, slots = (ids == expert).nonzero(as_tuple=True)
            x, dense_x, share = tokens[rows], dense_tokens[rows], shares[rows, slots, None]
            for name in (first, second):
                if (weight := by_name.get(name)) in weights:
                    (moments := Moments(weight.rows)).add(x * share, dense_x * share)
                    if _checked(moments, weight).shortcoming:
                        starved[weight] += 1
                    else:
                        own = self._packed[weight][expert]
                        own.copy_(moments.quantized(weight.rows[expert], _recipe(weight, own)).cpu())
                if name == first:
                    matrix = getattr(module, first)[expert]
                    matrix = matrix.mT if module.is_transposed else matrix
                    packed = self._packed[weight][expert].to(x.device) if weight else matrix
                    x, dense_x = (
                        experts.hidden_of(module, expert, x, packed),
                        experts.hidden_of(module, expert, dense_x, matrix),
                    )
        for weight, few in starved.items():
            self.uncalibrated[weight] = f"{few} of its {count} experts saw fewer than {MIN_TOKENS} tokens"


def _visits(inputs: Sequence[Input], quantized: list[Run | None], dense: list[Run | None]) -> list[_Visit]:
    pairs = zip(inputs, quantized, dense, strict=True)
    return [_Visit(each, run.stop, twin.stop if twin else None) for each, run, twin in pairs if run and run.stop]


def _paired(visit: _Visit) -> Stop:
    is_alike = visit.dense and arguments_of(visit.dense)[0].shape == arguments_of(visit.quantized)[0].shape
    return visit.dense if visit.dense and is_alike else visit.quantized


def _added(moments: Moments, visits: list[_Visit]) -> Moments:
    for each, *stops in visits:
        moments.add(*(each.rows_of(arguments_of(stop)[0]) for stop in stops if stop))
    return moments


def _checked(moments: Moments, weight: Weight) -> Moments:
    if not moments.is_finite:
        raise InvalidInputError(
            f"calibration leads to NaN or inf in the input of {next(iter(weight.layers))}; expected inputs on which "
            "the model stays finite"
        )
    return moments


def _recipe(weight: Weight, searched: QuantizedTensor) -> Recipe:
    """With the scheme and the global scale that the weight's group has settled on."""
    assert weight.recipe is not None
    scale: Tensor | None = searched.global_scale
    return weight.recipe._replace(scheme=searched.scheme, global_scale=None if scale is None else scale.reshape(()))
