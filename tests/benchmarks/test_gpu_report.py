import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import performance_page

SCRIPT = Path(performance_page.__file__).with_name("gpu_report.py")


def rehearse(folder, *options):
    command = [sys.executable, SCRIPT, "--rehearse", "--out", folder, *options]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    (path,) = folder.glob("*.json")
    return output, json.loads(path.read_text())


@pytest.mark.slow
def test_a_rehearsal_records_no_time_and_resumes(tmp_path):
    _, report = rehearse(tmp_path, "--only", "int4 decode: 8x.*g128$")
    (item,) = report["items"].values()
    assert item["seconds"] == {"ours": None, "cuBLAS bf16": None, "int4pack": None}
    assert {"card", "torch", "triton", "commit"} <= set(report["environment"])
    output, again = rehearse(tmp_path, "--only", "int4 decode: 8x.*g128$")
    assert again == report and "int4 decode" not in output
    with pytest.raises(SystemExit, match="rehearsal"):
        performance_page.write(report, tmp_path)


@pytest.mark.full
def test_the_whole_rehearsal(tmp_path):
    output, report = rehearse(tmp_path, "--minutes", "30")
    assert "0 failed, 0 left" in output
    assert not [item["peer_errors"] for item in report["items"].values() if item.get("peer_errors")]


def test_the_page_from_made_up_times(tmp_path):
    def item(m, seconds):
        sizes = {"m": m, "n": 8192, "k": 8192, "flops": 1e9, "bytes": 3e7}
        return {"group": "int4 decode", "case": f"case {m}", **sizes, "seconds": seconds, "peer_errors": {}}

    items = {
        "ceilings": {"bytes_a_second": 3e12, "flops_a_second": 1e15},
        "a": item(1, {"ours": 2e-5, "cuBLAS bf16": 5e-5, "int4pack": 4e-5}),
        "a, later": item(1, {"ours": 1e-5, "GemLite": 1.5e-5}),
        "decoder": {"sequences": 1, "tokens_a_second": {"ours": 99.6}},
        "duel: one launch": {"duel": "a case", "times": {"auto": 4e-6, "tma": "it needs sm90"}},
        "tuning": {"seconds": 1.0, "untuned_seconds": 2.0},
        "b": {"error": "its process died"},
    }
    environment = {"card": "X", "torch": "2", "triton": "3", "commit": "abc"}
    page = tmp_path / "performance.md"
    page.write_text("before\n<!-- measured -->\nnothing yet\n<!-- /measured -->\nafter\n")
    performance_page.write({"environment": environment, "items": items}, tmp_path)
    text = page.read_text()
    assert text.startswith("before") and text.endswith("after\n") and "nothing yet" not in text
    assert "| int4pack, GemLite | 1.2 | 1.50 over 1 cases | yes |" in text
    assert "| a copy | 0.8 | 0.50 over 1 cases | no |" in text
    assert "| case 1 | 20.0 | 50% | 5% | 2.50× | 2.00× | 1.50× |" in text
    assert "| one launch | a case | `auto`: 4.0 µs | `tma`: refused |" in text
    assert "| 1 | 100 |" in text and "Failed: b." in text
