"""`Replayer`: gives each call of one module to a tape, to a recording, or to the module's own Python."""

import random
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ..backends import current_backend
from ..backends.prepare import current_processor
from ..quant.storage import check_storage
from ..torch_private import can_record, has_plain_keys, is_watched
from .arguments import Arguments, Builder, NotReplayableError, builder_of, described
from .recording import Recorder
from .watch import Watch

MAX_TAPE_BYTES = 32 << 20  # of all of a module's tapes
MAX_KINDS = 2048  # of calls that are counted, or are known not to replay
MAX_PATHS = 4  # tapes for one kind of call, whose Python branches on a tensor's value
MAX_STEP_BYTES = 4 << 20  # on average. Larger operators hide their Python
WHEN_FULL = 16  # calls of a kind before its tape pushes another out

_CPU = torch.device("cpu")
REPLAYED = "replayed"


class _Path(NamedTuple):
    tape: Any
    build: Builder


class Again(NamedTuple):
    """Repeats a replayed call on the same arguments, whose tensors may hold other values."""

    bound: Any
    build: Builder
    objects: list[Any]
    replayer: "Replayer"
    watch: Watch
    settings: tuple[Any, ...]

    def is_valid(self) -> bool:
        return not _objection() and _settings() == self.settings and self.watch.holds()

    def __call__(self) -> list[Any]:
        """The result in a list, which is empty if these values need another path."""
        if (outputs := self.bound.tape.run(self.bound)) is None:
            return []
        self.replayer.calls[REPLAYED] += 1
        return [self.build(outputs, self.objects)]


class _State:
    """What is known while the module stays as it is."""

    def __init__(self, module: nn.Module) -> None:
        self.watch = Watch(module)
        self.paths: OrderedDict[Any, tuple[_Path, ...]] = OrderedDict()  # the one that was used last, last
        self.seen: dict[int, int | str] = {}  # by a key's hash: how often it came, or why it doesn't replay
        self.is_full = self.has_served = False

    def note(self, key: Any, fact: int | str) -> None:
        if len(self.seen) >= MAX_KINDS:
            self.seen = {}
        self.seen[hash(key)] = fact

    def add(self, key: Any, path: _Path) -> None:
        paths = self.paths.copy()  # other threads go on reading the old one
        paths[key] = (*paths.pop(key, ()), path)
        while len(paths) > 1 and sum(x.tape.nbytes for kind in paths.values() for x in kind) > MAX_TAPE_BYTES:
            paths.popitem(last=False)
            self.is_full = True
        self.paths = paths


class Replayer:
    def __init__(self, module: nn.Module, eager: Callable[..., Any]) -> None:
        self.module, self.eager = module, eager
        self.calls: Counter[str] = Counter()  # replayed, or else by the reason
        self._state: _State | None = None
        self._changes = self._pause = 0
        self._recording = threading.Lock()

    @property
    def tapes(self) -> list[Any]:
        return [path.tape for paths in (self._state.paths.copy() if self._state else {}).values() for path in paths]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        state = self.state()
        return self.eagerly(state, args, kwargs) if isinstance(state, str) else self.call(state, args, kwargs)[0]

    def eagerly(self, reason: str, args: Any, kwargs: Any) -> Any:
        self.count(reason)
        return self.eager(*args, **kwargs)

    def count(self, reason: str) -> None:
        self.calls[reason if len(self.calls) < 64 or reason in self.calls else "other reasons"] += 1

    def state(self) -> _State | str:
        """Or why no call can be replayed now."""
        if reason := _objection():
            return reason
        if self._pause > 0:
            self._pause -= 1
            return "the module keeps changing"
        if (state := self._state) is None or not state.watch.holds():
            # Looking a module over takes longer than a call, so one that changes all the time is looked at less.
            self._changes = 0 if state is None or state.has_served else self._changes + 1
            self._state, self._pause = None, min(2**self._changes // 16, 256)
            if reason := current_processor(_CPU).objection:
                return reason
            state = self._state = _State(self.module)
        return state.watch.objection or state

    def call(self, state: _State, args: Any, kwargs: Any) -> tuple[Any, Again | None]:
        try:
            arguments, settings = described(kwargs, *args), _settings()
        except NotReplayableError as error:
            return self.eagerly(str(error), args, kwargs), None
        key, paths = (settings, arguments.key), state.paths
        if known := paths.get(key, ()):
            paths.move_to_end(key)
            for x in arguments.tensors:
                check_storage("an argument", x)
        for path in known:
            if bound := path.tape.bind(arguments.tensors):
                again = Again(bound, path.build, arguments.objects, self, state.watch, settings)
                for result in again():
                    state.has_served = True
                    return result, again
        seen = state.seen.get(hash(key), 0) if len(known) < MAX_PATHS else "its Python branches on too many values"
        if isinstance(seen, str):
            return self.eagerly(seen, args, kwargs), None
        if seen >= (WHEN_FULL if state.is_full else 1) and self._recording.acquire(blocking=False):
            try:
                return self._record(state, key, arguments, args, kwargs), None
            finally:
                self._recording.release()
        result = self.eager(*args, **kwargs)
        reason = _change_in(arguments, args, kwargs)
        state.note(key, reason or seen + 1)
        self.count(reason or "it was the first of its kind")
        return result, None

    def _record(self, state: _State, key: Any, arguments: Arguments, args: Any, kwargs: Any) -> Any:
        from .tape import Tape  # it needs llvmlite

        recorder, chance, outputs = Recorder(arguments.tensors), _python_s_generators(), []  # type: ignore[var-annotated]
        with recorder, recorder.reads:
            result = self.eager(*args, **kwargs)
        recording = recorder.recording
        try:
            build = builder_of(result, arguments, state.watch.lasting, outputs)
            recording.outputs = [*map(recorder.place, outputs)]
            made = sum(recording.sizes[x.storage] for step in recording.steps for x in step.results if x)
            if reason := recorder.refusal or _change_in(arguments, args, kwargs):
                raise NotReplayableError(reason)
            if not state.watch.holds() or chance != _python_s_generators():
                raise NotReplayableError("the call changes the module, or draws from a generator of Python's")
            if any(x.untyped_storage() in state.watch.storages for x in arguments.tensors):
                raise NotReplayableError("an argument shares its memory with the module")
            if made > MAX_STEP_BYTES * len(recording.steps):
                raise NotReplayableError("its operators are too large to gain")
        except NotReplayableError as error:
            state.note(key, str(error))
            self.count(str(error))
            return result
        state.add(key, _Path(Tape(recording), build))
        state.note(key, 0)
        self.count("it was being recorded")
        return result


def _objection() -> str:
    if not can_record():
        return f"torch {torch.__version__} lacks what a recording needs"
    if torch.is_grad_enabled():
        return "gradients are on, as they are outside torch.no_grad()"
    if is_watched() or not has_plain_keys("cpu"):
        return "autocast, a profiler, a tracer or a mode of PyTorch's is on"
    return ""


def _settings() -> tuple[Any, ...]:
    """Those that choose among operators, or among a product's kernels."""
    backends: Any = torch.backends
    return (
        current_backend(), torch.is_inference_mode_enabled(), torch.get_default_dtype(),
        backends.cuda.flash_sdp_enabled(), backends.mha.get_fastpath_enabled(), backends.mkldnn.matmul.fp32_precision,
    )  # fmt: skip


def _change_in(before: Arguments, args: Any, kwargs: Any) -> str:
    try:
        after = described(kwargs, *args)
        is_same = after.key == before.key and [*map(id, after.objects)] == [*map(id, before.objects)]
    except NotReplayableError:
        is_same = False
    return "" if is_same else "the call changes an argument, as a prompt does its cache"


def _python_s_generators() -> tuple[Any, ...]:
    numpy: Any = np.random.get_state()
    return random.getstate(), numpy[1].tobytes(), numpy[2:]
