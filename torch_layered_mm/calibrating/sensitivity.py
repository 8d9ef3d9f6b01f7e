"""Estimates what each weight's rounding costs the model's output under each of some schemes, in one backward pass.

To second order that is the square of a layer's change along the gradient of a random loss. The change is taken on a
sample of the weight's rows, so nothing of the model's size is kept.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InvalidInputError
from ..nn.experts import stacks_of
from ..nn.weights import Weight
from ..quant.dtypes import wide
from ..quant.encode import encode
from ..quant.recipe import Recipe
from ..quant.scheme import Scheme
from ..tensor.subclass import wrap
from .inputs import Input
from .layers import Layers, arguments_of
from .lockstep import Stop
from .offloading import saved_on_disk
from .outputs import Output

SAMPLED_ROWS = 64

Ladders = Mapping[Weight, Sequence[Scheme]]
Costs = dict[Weight, list[float]]


def costs_without_data(ladders: Ladders) -> Costs:
    """Each weight's relative squared error."""
    costs = {}
    for weight, schemes in ladders.items():
        rows = _sample(weight)
        costs[weight] = [(_errors(rows, x).square().sum() / rows.square().sum()).nan_to_num().item() for x in schemes]
    return costs


def costs_of(layers: Layers, ladders: Ladders, inputs: Iterable[Input], seed: int) -> Costs:
    costs = {
        weight: torch.zeros(len(schemes), dtype=torch.float64, device="cpu") for weight, schemes in ladders.items()
    }
    generator = torch.Generator().manual_seed(seed)
    anchor = torch.zeros((), device="cpu", requires_grad=True)  # all gradients lead here, and none to a parameter

    def add(weight: Weight, changes: Tensor, sizes: Tensor | None, gradient: Tensor) -> None:
        squares = gradient.reshape(-1, gradient.shape[-1]).to(changes.dtype).square()
        costs[weight] += (changes @ (squares.mean(1) if sizes is None else squares @ sizes)).cpu()

    def watched(stop: Stop) -> Any:
        y = layers.compute(stop)
        if weights := [weight for weight in layers.weights[stop.module] if weight in ladders]:
            y = y + anchor.to(y)
            for weight in weights:
                with torch.no_grad(), torch.autocast(y.device.type, enabled=False):
                    found = _changes(stop, y, weight, ladders[weight])
                y.register_hook(functools.partial(add, weight, *found))
        return y

    for each in inputs:
        with torch.enable_grad(), _frozen(layers.model), saved_on_disk(layers.model):
            output = Output.of(layers.run(each, watched), each)
            if not output.rows.requires_grad:
                raise InvalidInputError("bits is given, but the model's output has no gradient; expected overrides")
            torch.autograd.grad(output.random_loss(generator), anchor, allow_unused=True)
    if not all(cost.isfinite().all() for cost in costs.values()):
        raise InvalidInputError(
            "calibration leads to NaN or inf in the gradients that bits needs; expected finite ones"
        )
    return {weight: cost.tolist() for weight, cost in costs.items()}


def _changes(stop: Stop, y: Tensor, weight: Weight, schemes: Sequence[Scheme]) -> tuple[Tensor, Tensor | None]:
    """For each scheme and token, the squared change of the output; and if that is for a row of size 1, their sizes."""
    rows, x = _sample(weight), arguments_of(stop)[0]
    x, y = x.reshape(-1, x.shape[-1]).to(rows), y.reshape(-1, y.shape[-1]).to(rows)
    if stacks_of(stop.module) and weight.holders[0][2] == stacks_of(stop.module)[1]:  # whose inputs aren't at hand
        relative = rows.new_tensor(costs_without_data({weight: schemes})[weight])
        return relative[:, None] * y.square().sum(1), None
    importance = x.square().mean(0)
    importance = importance / importance.mean().clamp(min=1e-30) + 1e-6
    changes = torch.stack([(x @ _errors(rows, scheme, importance).T).square().sum(1) for scheme in schemes])
    if stacks_of(stop.module) or y.shape[1] != len(weight.rows):  # a gate follows, and passes on the relative change
        return 2 * changes * (y.square().sum(1) / (x @ rows.T).square().sum(1)).nan_to_num(0, 0), None
    sizes = torch.linalg.vector_norm(weight.rows, dim=1, dtype=rows.dtype).square()
    return changes / rows.square().sum().clamp(min=1e-30), sizes


def _sample(weight: Weight) -> Tensor:
    matrices = weight.rows.detach() if weight.rows.dim() > 2 else weight.rows.detach()[None]
    rows = torch.linspace(0, matrices.shape[0] * matrices.shape[1] - 1, SAMPLED_ROWS, device="cpu").long()
    rows = rows.clamp(max=matrices.shape[0] * matrices.shape[1] - 1).to(matrices.device)
    return matrices[rows // matrices.shape[1], rows % matrices.shape[1]].to(wide(matrices.dtype))


def _errors(rows: Tensor, scheme: Scheme, importance: Tensor | None = None) -> Tensor:
    recipe = Recipe(scheme, search=True).checked_for(rows)
    return wrap(encode(rows, recipe, importance), rows.dtype).dequantize() - rows


@contextlib.contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    """So that no layer saves its input for its weight's gradient."""
    with contextlib.ExitStack() as stack:
        for parameter in model.parameters():
            if parameter.requires_grad:
                stack.callback(parameter.requires_grad_, True)
                parameter.requires_grad_(False)
        yield
