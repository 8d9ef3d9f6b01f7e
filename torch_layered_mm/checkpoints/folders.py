"""Replaces the model in a folder so that, after a failure or a kill at any point, it opens as the old or the new one.

No file system swaps several files at once, and the folder may hold much else. But `config.json` can name the weights,
by transformers' own key, and one file can be replaced at once:

    1. everything is written into a draft inside the folder
    2. `config.json` becomes the new one, and names the draft's weights       from here on, the new model opens
    3. the old weights go, and the new ones are linked under their own names
    4. `config.json` loses that key, and the draft goes
"""

import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from ..errors import InvalidInputError
from .files import read_json, weight_map

CONFIG, WEIGHTS_KEY = "config.json", "transformers_weights"
_DRAFT = ".unfinished-"
_WEIGHTS = re.compile(r"model(\.[^/]+?)?(?:-\d+-of-\d+)?\.safetensors(?:\.index(\.[^/]+)?\.json)?")


@contextlib.contextmanager
def replacing(target: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives an empty folder to write the model into."""
    folder = Path(target)
    if folder.exists() and not folder.is_dir():
        raise InvalidInputError(f"{folder} is a file; expected the path of a folder")
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    draft = folder / f"{_DRAFT}{uuid.uuid4().hex[:8]}"
    try:
        draft.mkdir(parents=True)
        yield draft
        _commit(draft, folder)
    finally:
        if not _named_weights(folder).startswith(draft.name):
            shutil.rmtree(draft, ignore_errors=True)
        for path in made:
            with contextlib.suppress(OSError):  # it holds the model
                path.rmdir()


def _commit(draft: Path, folder: Path) -> None:
    names = sorted(path.relative_to(draft).as_posix() for path in draft.rglob("*") if path.is_file())
    weights = [name for name in names if _WEIGHTS.fullmatch(name)]
    if weights and (folder / "adapter_config.json").exists():
        raise InvalidInputError(
            f"{folder} holds an adapter, which loading would add to this model; expected another folder"
        )
    for name in names:
        _flush(draft / name)
    if CONFIG not in names or not weights:  # an adapter, whose weights are one file
        _move(draft, folder, sorted(names, key=lambda name: name.endswith(".json")))
        return

    others = [name for name in names if name not in (*weights, CONFIG)]
    replaced = [name for name in others if (folder / name).exists()]
    _move(draft, folder, [name for name in others if name not in replaced])
    index = next((name for name in weights if name.endswith(".json")), None)
    entry, old = weights[0] if index is None else "draft.safetensors.index.json", _old_weights(folder, weights[0])
    if index is not None:
        places = {key: f"{draft.name}/{file}" for key, file in weight_map(draft / index).items()}
        _write(draft / entry, read_json(draft / index) | {"weight_map": places})
    _write(draft / "naming.json", read_json(draft / CONFIG) | {WEIGHTS_KEY: f"{draft.name}/{entry}"})
    os.replace(draft / "naming.json", folder / CONFIG)

    _move(draft, folder, replaced)
    for path in old:
        path.unlink(missing_ok=True)
    for name in weights:
        try:
            os.link(draft / name, folder / name)
        except OSError:  # not every file system has links
            _flush(Path(shutil.copyfile(draft / name, folder / name)))
    os.replace(draft / CONFIG, folder / CONFIG)
    for earlier in folder.glob(f"{_DRAFT}*"):  # those of saves that were killed, too
        shutil.rmtree(earlier, ignore_errors=True)


def _old_weights(folder: Path, new: str) -> set[Path]:
    """Those of the same variant, under the usual names or under any that their index gives."""

    def variant(name: str) -> str | None:
        return (found[1] or found[2] or "") if (found := _WEIGHTS.fullmatch(name)) else None

    old = {path for path in folder.iterdir() if variant(path.name) == variant(new)}
    for index in [path for path in old if path.suffix == ".json"]:
        with contextlib.suppress(InvalidInputError):
            old |= {folder / file for file in weight_map(index).values() if re.fullmatch(r"[^/\\]+\.safetensors", file)}
    return old


def _named_weights(folder: Path) -> str:
    try:
        return str(read_json(folder / CONFIG).get(WEIGHTS_KEY, ""))
    except InvalidInputError:
        return ""


def _move(draft: Path, folder: Path, names: list[str]) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(draft / name, folder / name)


def _write(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
    _flush(path)


def _flush(path: Path) -> None:
    """Or a power cut could leave the new name with no contents."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())
