import json
import re
import shutil
from pathlib import Path

import pytest

from benchmarks.cpu import page

ROOT = Path(page.__file__).parents[2]
RESULTS = sorted((ROOT / "benchmarks/results").glob("cpu-*.json"))


def sections(root):
    text = (root / page.PAGE).read_text(encoding="utf-8")
    return dict(re.findall(r"(?s)<!-- ([\w-]+) -->(.*?)<!-- /\1 -->", text))


@pytest.mark.parametrize("path", RESULTS, ids=lambda path: path.stem)
def test_a_file_holds_one_machines_figures(path):
    assert {page.file_name(part["setup"]) for part in json.loads(path.read_text()).values()} == {path.name}


def test_a_run_rewrites_only_what_it_measured_and_names_its_machine(tmp_path):
    shutil.copytree(ROOT / "benchmarks/results", tmp_path / "benchmarks/results")
    setup = {"processor": "Made Up", "instruction set": "neon", "ggml features": ["neon"], "versions": {"torch": "9"}}
    page.write({"setup": setup, "quality": {"int8": 0.125}}, tmp_path)
    before, after = sections(ROOT), sections(tmp_path)
    assert "| int8 | 0.125 |" in after["quality"] and "On Made Up" in after.pop("quality")
    assert len(after) > 5 and after.items() <= before.items()
