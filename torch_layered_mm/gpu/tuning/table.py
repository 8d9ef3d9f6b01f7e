"""Tuning tables: the winning strategy for each class of problem, in one JSON file for each card and compiler."""

import json
import os
import re
import tempfile
import threading
import warnings
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from ...call.strategy import Strategy
from ...errors import LayeredError
from ...integers import ceil_power_of_two
from ...problem.lines import problem_line
from ...problem.problem import Problem
from ...problem.rows import planning_m
from ..target.device import Device

FORMAT_VERSION = 1
MAX_BYTES = 16 * 2**20
VARIABLE = "LAYERED_MM_TUNING_DIR"

_tables: dict[tuple[Path, Device], dict[str, Strategy]] = {}
_unwritable: set[Path] = set()
_lock = threading.Lock()


def key(problem: Problem, precision: str | None, allow_tf32: bool) -> str:
    """The class of a problem. It is part of the stored format."""
    m = planning_m(problem, Strategy())
    parts = [f"{ceil_power_of_two(problem.busy_batches)}x{ceil_power_of_two(m)}x{problem.n}x{problem.k}"]
    for name in ("lhs", "rhs"):
        side = problem.side(name)
        value = side.label
        if side.format and side.scale:
            value += f"-g{side.group}-mn" if side.packed_axis == -2 else f"-g{side.group}"
        elif side.data.dtype == torch.float32:
            value += "-" + (precision or ("tf32" if allow_tf32 else "ieee"))
        parts.append(f"{value}:rows" if problem_line(problem, name).axis == -2 else value)
    parts += [f"grouped-{problem.grouping.axis}"] if problem.grouping else []
    return " ".join(parts + ([problem.activation] if problem.activation else []))


def look_up(device: Device, problem_key: str) -> Strategy | None:
    folder = user_folder()
    with _lock:
        if (folder, device) not in _tables:
            _tables[folder, device] = _parsed(_read_or_warn(_path(folder, device), device), folder, device)
        return _tables[folder, device].get(problem_key)


def store(device: Device, winners: dict[str, Strategy]) -> None:
    """Adds entries to the user's table. A reader sees the old file or the new one, never a part of either."""
    folder = user_folder()
    path = folder / file_name(device)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _lock, FileLock(path.with_suffix(".lock")):  # so that two writers keep each other's entries
            entries = _read_or_warn(_path(folder, device), device, keep_damaged=True)
            entries |= {name: str(strategy) for name, strategy in winners.items()}
            table = _header(device) | {"entries": dict(sorted(entries.items()))}
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                draft = Path(scratch) / path.name
                draft.write_text(json.dumps(table, indent=1) + "\n", encoding="utf-8")
                os.replace(draft, path)
            _tables[folder, device] = _parsed(entries, folder, device)
    except OSError as error:
        with _lock:
            _tables[folder, device] = _tables.get((folder, device), {}) | winners
        if folder not in _unwritable:
            _unwritable.add(folder)
            warnings.warn(
                f"tuning holds for this process only: {error}; set {VARIABLE} to a writable folder", stacklevel=2
            )


def user_folder() -> Path:
    if folder := os.environ.get(VARIABLE):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "torch_layered_mm"


def file_name(device: Device, named: bool = True) -> str:
    card = _header(device)
    name = f"{card['card']}-triton{card['triton']}.json"
    return re.sub(r"[^\w.]+", "-", f"{device.name}-{name}" if named else name)


def _path(folder: Path, device: Device) -> Path:
    """The card's own table, or else one from 0.1.0, whose name has only what the planner sees of a card."""
    own = folder / file_name(device)
    return own if os.path.exists(own) else folder / file_name(device, named=False)


def _parsed(entries: dict[str, Any], folder: Path, device: Device) -> dict[str, Strategy]:
    """An entry may hold a knob of another release, and then costs only itself."""
    strategies, errors = {}, []
    for name, text in entries.items():
        try:
            strategies[name] = Strategy.parse(str(text))
        except LayeredError as error:
            errors.append(f"{name!r} ({error})")
    if errors:
        warnings.warn(f"ignoring {len(errors)} entries of {_path(folder, device)}, such as {errors[0]}", stacklevel=2)
    return strategies


def _header(device: Device) -> dict[str, object]:
    card = f"{device.backend} {device.arch} with {device.multiprocessors} multiprocessors"
    return {"format": FORMAT_VERSION, "card": card, "triton": "{}.{}".format(*device.triton)}


def _read_or_warn(path: Path, device: Device, keep_damaged: bool = False) -> dict[str, Any]:
    try:
        return _read(path, device)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, RecursionError, LayeredError) as error:
        if keep_damaged:  # it may be a later release's
            os.replace(path, path.with_suffix(".unreadable"))
        warnings.warn(f"ignoring the tuning table {path}: {error}", stacklevel=2)
        return {}


def _read(path: Path, device: Device) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES} bytes")
    table = json.loads(path.read_text(encoding="utf-8-sig"))
    if not isinstance(table, dict) or not isinstance(table.get("entries"), dict):
        raise ValueError("it has no entries")
    for name, expected in _header(device).items():
        if table.get(name) != expected:
            raise ValueError(f"its {name} is {table.get(name)!r}, not {expected!r}")
    return table["entries"]
