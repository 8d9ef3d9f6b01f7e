"""Makes a recording's steps fewer, without changing a bit of its results."""

from collections import Counter
from typing import Any

import torch

from .steps import Place, Recording, Step, mapped, places_in


def simplified(recording: Recording) -> list[Step]:
    return _without_unused(_without_repeats(recording), recording)


def _without_repeats(recording: Recording) -> list[Step]:
    """Each layer computes the same mask and positions again, and each call the same constants."""
    own = {x.storage for step in recording.steps for x in step.writes}
    own |= {x.storage for x in places_in(recording.outputs)}
    same: dict[int, int] = {}
    seen: dict[Any, Step] = {}
    writes: Counter[int] = Counter()
    steps = []

    def renamed(x: Any) -> Any:
        return x._replace(storage=same[x.storage]) if type(x) is Place and x.storage in same else x

    for step in recording.steps:
        step = step._replace(
            args=mapped(step.args, renamed), kwargs={k: mapped(x, renamed) for k, x in step.kwargs.items()}
        )
        writes.update(x.storage for x in step.writes)
        results = [*places_in(step.results)]
        if step.is_pure and own.isdisjoint(x.storage for x in results):
            earlier = seen.setdefault(key := _key(step, recording, writes), step)
            if earlier is step and _copies_a_constant(step, recording):
                earlier = seen[key] = step._replace(results=step.args)
            if earlier is not step:
                same |= {x.storage: y.storage for x, y in zip(results, places_in(earlier.results), strict=True)}
                continue
        steps.append(step)
    return steps


def _copies_a_constant(step: Step, recording: Recording) -> bool:
    is_copy = step.operator is torch.ops.aten.clone.default and step.args[0].storage in recording.constants
    return is_copy and step.args[0][1:] == step.results[0][1:]


def _key(step: Step, recording: Recording, writes: Counter[int]) -> Any:
    def of(x: Any) -> Any:
        if type(x) is not Place:
            return type(x), repr(x)  # 0 is neither 0.0 nor -0.0
        if x.storage in recording.constants and recording.sizes[x.storage] <= 64:
            return x[1:], *recording.held[x.storage].tolist()
        return x, writes[x.storage]

    results = tuple(x and x[1:] for x in step.results)
    return step.operator, mapped(step.args, of), mapped([*step.kwargs.items()], of), results


def _without_unused(steps: list[Step], recording: Recording) -> list[Step]:
    """A result that nothing reads becomes None, but for a step's first."""
    used, kept = {x.storage for x in places_in(recording.outputs)}, []
    for step in reversed(steps):
        if not step.is_pure or any(x.storage in used for x in places_in(step.results)):
            rest = (x if x and x.storage in used else None for x in step.results[1:])
            kept.append(step._replace(results=(*step.results[:1], *rest)))
            used.update(x.storage for x in step.places)
    return kept[::-1]
