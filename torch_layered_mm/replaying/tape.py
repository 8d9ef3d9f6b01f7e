"""`Tape`: a recording as a table of kernels. Nothing in it changes once it is made, so threads and forks share it."""

import array
import ctypes
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..cpu import threads
from ..integers import cdiv
from .kernels import runner
from .launches import Launch, Setting, compiled
from .lowering import lower
from .products import MAX_JOINED, joined
from .simplifying import simplified
from .steps import Place, Recording, Step, mapped, places_in

_LINE = 64
# The first of a call's bases. Those of the storages that it is given, returns, or gets from PyTorch follow.
_NONE, _ARENA, _SETTINGS = 0, 1, {Setting.ONE_THREAD: 2, Setting.THREADS: 3}
_RUN = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 7)

Memory = dict[int, tuple[torch.UntypedStorage, int]]  # where each storage is, and how many bytes further on


class _Group(NamedTuple):
    steps: list[Step]
    launches: list[Launch]


class _InPyTorch(NamedTuple):
    """What Python does where the native loop stops."""

    steps: list[Step]
    following: int
    freed: list[int]


class Tape:
    def __init__(self, recording: Recording) -> None:
        groups = _with_products_joined([_Group([step], lower(step)) for step in simplified(recording)])
        steps = [step for group in groups for step in group.steps]
        used = {x.storage for step in steps for x in step.places} | {x.storage for x in places_in(recording.outputs)}
        self._held: Memory = {number: (x, 0) for number, x in recording.held.items() if number in used}
        self._inputs, self._outputs, self._sizes = recording.inputs, recording.outputs, recording.sizes
        written = {x.storage for step in steps for x in step.writes}
        self._written = [at for at, x in enumerate(self._inputs) if x.storage in written]
        last_uses = self._lay_out(groups)
        self._encode(groups, last_uses)
        self._run = _RUN(compiled(runner.runner))

        self.steps = len(steps)
        self.in_pytorch = [str(step.operator) for group in groups if not group.launches for step in group.steps]
        constants = sum(self._sizes[number] for number in recording.constants & used)
        self.nbytes = 12 * len(self._words) + 2000 * len(self._python) + 300 * len(self._held) + constants

    def _lay_out(self, groups: list[_Group]) -> dict[int, int]:
        """A kernel's result takes the memory of a dead one of its size, which is then still in the cache."""
        returned = {x.storage for x in places_in(self._outputs)}
        last_uses = {
            x.storage: at
            for at, group in enumerate(groups)
            for step in group.steps
            for x in (*places_in(step.results), *step.places)
        }
        self._offsets: dict[int, int] = {}
        self._returned, own = [], [x.storage for x in self._inputs]
        free: dict[int, list[int]] = defaultdict(list)
        self._arena_size, dying = 0, defaultdict(list)
        for at, group in enumerate(groups):
            for number in dict.fromkeys(x.storage for step in group.steps for x in places_in(step.results)):
                if not group.launches or number in returned:
                    own.append(number)
                    self._returned += [number] if group.launches else []
                    continue
                if not free[size := cdiv(self._sizes[number], _LINE) * _LINE]:
                    free[size].append(self._arena_size)
                    self._arena_size += size
                self._offsets[number] = free[size].pop()
                dying[last_uses[number]].append((size, self._offsets[number]))
            for size, offset in dying.pop(at, ()):
                free[size].append(offset)
        self._bases = {number: at for at, number in enumerate(dict.fromkeys(own), 2 + len(_SETTINGS))}
        return {number: last_uses[number] for number in own if number in last_uses and number not in returned}

    def _encode(self, groups: list[_Group], last_uses: dict[int, int]) -> None:
        self._table, self._words, self._choices = array.array("q"), array.array("q"), array.array("i")
        self._python: dict[int, _InPyTorch] = {}
        dead = sorted(last_uses, key=last_uses.__getitem__, reverse=True)
        for at, (steps, launches) in enumerate(groups):
            first, freed = len(self._table) // 2, []
            while not launches and dead and last_uses[dead[-1]] < at:
                freed.append(dead.pop())
            for index, launch in enumerate(launches or [Launch(0, (), True)], first):
                if launch.may_give_up:
                    self._python[index] = _InPyTorch(steps, first + max(len(launches), 1), freed)
                assert len(launch.words) <= runner.MAX_WORDS
                self._table.extend((launch.entry, len(self._words)))
                for word in launch.words:
                    choice, value = (_NONE, word) if isinstance(word, int) else self._word(word)
                    self._choices.append(choice)
                    self._words.append(value)
        self._end = len(self._table) // 2
        self._table.extend((0, len(self._words)))
        self._arrays = [x.buffer_info()[0] for x in (self._table, self._words, self._choices)]

    def _word(self, x: Place | Setting) -> tuple[int, int]:
        if isinstance(x, Setting):
            return _SETTINGS[x], 0
        offset = x.offset * x.dtype.itemsize
        if x.storage in self._offsets:
            return _ARENA, self._offsets[x.storage] + offset
        if x.storage in self._held:
            return _NONE, self._held[x.storage][0].data_ptr() + offset
        return self._bases[x.storage], offset

    def bind(self, inputs: Sequence[Tensor]) -> "Bound | None":
        """None if inputs that shared a storage lie otherwise now."""
        bases = array.array("q", bytes(8 * (2 + len(_SETTINGS) + len(self._bases))))
        memory: Memory = {}
        for x, place in zip(inputs, self._inputs, strict=True):
            storage, at = x.untyped_storage(), self._bases[place.storage]
            shift = (int(x.storage_offset()) - place.offset) * x.itemsize
            if memory.setdefault(place.storage, (storage, shift)) != (storage, shift):
                return None
            bases[at] = storage.data_ptr() + shift
        if len({storage for storage, _ in memory.values()}) != len(memory) and self._written:
            return None
        return Bound(self, bases, memory, [inputs[at] for at in self._written])

    def run(self, bound: "Bound") -> Sequence[Any] | None:
        """The outputs; or None, with nothing changed, if Python would take another path on these values."""
        bases, memory = bound.bases[:], dict(bound.memory)
        arena = torch.UntypedStorage(self._arena_size)
        count = 1 if threads.lost else torch.get_num_threads()
        bases[_ARENA : _ARENA + 3] = array.array("q", (arena.data_ptr(), threads.lost, count))
        for number in self._returned:
            memory[number] = (storage := torch.UntypedStorage(self._sizes[number])), 0
            bases[self._bases[number]] = storage.data_ptr()

        def tensor(x: Any) -> Any:
            if type(x) is not Place:
                return x
            if x.storage in self._offsets:
                return x.tensor(arena, self._offsets[x.storage])
            return x.tensor(*memory.get(x.storage) or self._held[x.storage])

        index, address = 0, bases.buffer_info()[0]
        while index < self._end and (index := self._run(*self._arrays, address, index, self._end)) < self._end:
            steps, index, freed = self._python[index]
            for number in freed:
                del memory[number]
            for step in steps:
                out = step.operator(
                    *mapped(step.args, tensor), **{k: mapped(x, tensor) for k, x in step.kwargs.items()}
                )
                if step.expected is not None and repr(out) != repr(step.expected):
                    return None
                for place, result in zip(step.results, out if isinstance(out, list | tuple) else [out], strict=False):
                    if place is None:
                        continue
                    if place.storage not in self._offsets and place.storage not in memory:
                        is_alike = (result.stride(), result.storage_offset()) == place[3:]
                        storage = (
                            result.untyped_storage() if is_alike else torch.UntypedStorage(self._sizes[place.storage])
                        )
                        memory[place.storage], bases[self._bases[place.storage]] = (storage, 0), storage.data_ptr()
                        if is_alike:
                            continue
                    tensor(place).copy_(result)
        if bound.written:
            torch.autograd.graph.increment_version(bound.written)
        return [*map(tensor, self._outputs)]


class Bound(NamedTuple):
    """A tape with its inputs' memory. Their values may change from run to run."""

    tape: Tape
    bases: "array.array[int]"
    memory: Memory
    written: list[Tensor]


def _with_products_joined(groups: list[_Group]) -> list[_Group]:
    """A product moves up to an earlier one of the same rows, as k's and v's do to q's, if nothing is in its way."""
    kept: list[_Group] = []
    leaders: dict[Place, int] = {}
    changed_at: dict[int, int] = {}
    for group in groups:
        (step,), at = group.steps, len(kept)
        if len(group.launches) == 1 and group.launches[0].work:
            rows = next(x for x in group.launches[0].words if isinstance(x, Place))
            leader = leaders.get(rows, -1)
            if (
                all(changed_at.get(x.storage, -1) < leader for x in step.places)
                and len(kept[leader].steps) < MAX_JOINED
            ):
                at = leader
            leaders[rows] = at
        if at == len(kept):
            kept.append(group)
        else:
            kept[at] = _Group(kept[at].steps + group.steps, kept[at].launches + group.launches)
        changed_at |= dict.fromkeys((x.storage for x in (*places_in(step.results), *step.writes)), at)
    return [group._replace(launches=[joined(group.launches)]) if len(group.steps) > 1 else group for group in kept]
