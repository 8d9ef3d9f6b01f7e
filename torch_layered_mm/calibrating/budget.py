"""Spends `bits` on the weights that gain the most for each bit."""

import heapq
import math
from collections.abc import Sequence

from torch import nn

from ..errors import InvalidInputError
from ..nn.ends import ends_of
from ..nn.together import partners_of
from ..nn.weights import Weight, searches
from ..quant.formats import FORMATS
from ..quant.recipe import Recipe
from ..quant.scheme import Scheme
from ..tensor import QuantizedTensor
from ..tensor.quantization import quantize_weight
from .sensitivity import Costs

# Integers can be exported, and Marlin takes no shorter groups. Below 16, the CPU kernels multiply floats.
MIN_INTEGER_GROUP, MIN_GROUP = 32, 16


class Budget:
    def __init__(self, model: nn.Module, weights: Sequence[Weight], bits: float, search: bool | None) -> None:
        if isinstance(bits, bool) or not isinstance(bits, int | float) or not math.isfinite(bits):
            raise InvalidInputError(f"bits is {bits!r}; expected a number, such as 5.5")
        self._search, vocabulary = search, ends_of(model).vocabulary
        self.counted = [
            weight
            for weight in weights
            if (weight.recipe or isinstance(weight.tensor, QuantizedTensor))
            and not any(x in vocabulary or isinstance(x, nn.Embedding) for _, x, _ in weight.holders)
        ]
        self._count = sum(weight.tensor.numel() for weight in self.counted)
        if not self._count or not any(weight.recipe for weight in self.counted):
            raise InvalidInputError(f"bits is {bits}, but no layer is to be quantized; expected a scheme")
        least = sum(_nbytes(weight, weight.recipe and weight.recipe.scheme) for weight in self.counted)
        self._room = bits * self._count / 8 - least
        if self._room < -0.001 * self._count:  # a global scale adds a trifle to a scheme's round figure
            raise InvalidInputError(
                f"bits is {bits}; expected at least {math.ceil(800 * least / self._count) / 100}, which the scheme "
                "takes here with its scales"
            )
        # Layers that engines fuse move together, and what `overrides` has decided stays.
        free = {weight for weight in self.counted if weight.recipe and weight.recipe.may_widen}
        self._groups = [group for group in partners_of([x for x in weights if x.layers]) if free.issuperset(group)]
        self.ladders = {weight: _ladder(group) for group in self._groups for weight in group}

    def spend(self, costs: Costs) -> dict[str, str]:
        """Gives the chosen weights their recipes, and returns their layers' schemes."""
        sizes = [
            [sum(_nbytes(x, scheme) for x in group) for scheme in self.ladders[group[0]]] for group in self._groups
        ]
        losses = [[*map(sum, zip(*(costs[x] for x in group), strict=True))] for group in self._groups]

        def moves(at: int, rung: int) -> list[tuple[float, int, int, int]]:
            return [
                ((losses[at][to] - losses[at][rung]) / (size - sizes[at][rung]), at, rung, to)
                for to, size in enumerate(sizes[at])
                if size > sizes[at][rung]
            ]

        rungs, room = [0] * len(sizes), self._room
        heapq.heapify(queue := [move for at in range(len(sizes)) for move in moves(at, 0)])
        while queue:
            _, at, rung, to = heapq.heappop(queue)
            if rungs[at] == rung and (price := sizes[at][to] - sizes[at][rung]) <= room:
                rungs[at], room = to, room - price
                for move in moves(at, to):
                    heapq.heappush(queue, move)
        chosen: dict[str, str] = {}
        for group, rung in zip(self._groups, rungs, strict=True):
            for weight in group if rung else ():
                assert weight.recipe is not None
                scheme = self.ladders[weight][rung]
                weight.recipe = weight.recipe._replace(scheme=scheme, search=searches(scheme, self._search))
                chosen |= dict.fromkeys(weight.layers, str(scheme))
        return chosen

    def mean(self) -> float:
        """Once the weights are in the model."""
        return 8 * sum(weight.tensor.nbytes for weight in self.counted) / self._count


def _ladder(group: Sequence[Weight]) -> list[Scheme]:
    """The group's scheme, the same in shorter groups, and the wider integers."""
    assert group[0].recipe is not None
    scheme = group[0].recipe.scheme
    (rows, length), format, rungs = scheme.block, scheme.format, [scheme]
    shortest = MIN_INTEGER_GROUP if format.is_integer else MIN_GROUP
    while format.bits < 8 and not (scheme.preset or format.sub) and length % (2 * shortest) == 0 < length:
        rungs.append(Scheme(scheme.value, (rows, length := length // 2), scheme.mn))
    block = (scheme.by_sub_blocks() if format.sub else scheme).block
    for wider in FORMATS.values():
        if wider.is_integer and not wider.sub and wider.has_zero == format.has_zero and wider.bits > format.bits:
            rungs.append(Scheme(wider.name, block if wider.bits < 8 else (1, 0), scheme.mn))
    return [x for x in rungs if all(_fits(weight, x) for weight in group)]


def _fits(weight: Weight, scheme: Scheme) -> bool:
    return weight.rows.shape[scheme.packed_dim] % scheme.format.per_unit(Recipe(scheme).store) == 0


def _nbytes(weight: Weight, scheme: Scheme | None) -> int:
    if scheme is None:
        return weight.tensor.nbytes
    return quantize_weight(weight.names[0], weight.rows.to("meta"), Recipe(scheme)).nbytes
