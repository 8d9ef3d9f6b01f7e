"""Tests and times the kernels on this GPU, beside their peers. Each run does one part; run it again to go on.

Without a GPU it rehearses: every item runs at a tiny size in the interpreter, and no time is recorded.
"""

import argparse
import contextlib
import importlib
import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # so that a bare interpreter will do, with nothing installed

import torch  # noqa: E402

import torch_layered_mm as lmm  # noqa: E402
from benchmarks import performance_page  # noqa: E402
from benchmarks.measurements import Bench  # noqa: E402

FORMAT_VERSION = 1
ITEM_SECONDS = 240


def measured_commit() -> str:
    """The last commit that changed what is measured. Results and docs don't count, or no part could follow another."""

    def git(*arguments: str) -> str:
        command = ["git", *arguments, "--", "torch_layered_mm", "benchmarks/*.py"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()

    try:
        return git("log", "-1", "--format=%h") + "-dirty" * bool(git("status", "--porcelain"))
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def environment(rehearsal: bool, commit: str | None) -> dict[str, Any]:
    return {
        "format": FORMAT_VERSION,
        "card": "rehearsal" if rehearsal else torch.cuda.get_device_name(),
        "torch": str(torch.__version__),
        "triton": importlib.import_module("triton").__version__,
        "cuda": torch.version.cuda,
        "package": lmm.__version__,
        "commit": commit or measured_commit(),
    }


def work(rehearsal: bool, names: list[str], pipe: Connection) -> None:
    """Runs items in a process of their own, since a fault on the GPU spoils every later call in the process."""
    os.setpgrp()
    os.chdir(ROOT)
    torch.manual_seed(0)
    items = Bench(rehearsal).items()
    with lmm.backend("interpreter" if rehearsal else "auto"), torch.no_grad():
        for name in names:
            try:
                pipe.send(items[name]())
            except Exception:
                pipe.send({"error": traceback.format_exc(limit=-3)})
                if not rehearsal:
                    return


def run_part(report: dict[str, Any], path: Path, names: list[str], rehearsal: bool, deadline: float) -> None:
    context = multiprocessing.get_context("spawn")
    while (pending := [name for name in names if name not in report["items"]]) and time.monotonic() < deadline:
        receiver, sender = context.Pipe(duplex=False)
        worker = context.Process(target=work, args=(rehearsal, pending, sender))
        worker.start()
        sender.close()
        try:
            for name in pending:
                left = deadline - time.monotonic()
                try:
                    if receiver.poll(max(min(left, ITEM_SECONDS), 0)):
                        result = receiver.recv()
                    elif left < ITEM_SECONDS:
                        return  # the next part begins with this item
                    else:
                        result = {"error": f"it ran for over {ITEM_SECONDS} s"}
                except EOFError:
                    result = {"error": "its process died"}
                report["items"][name] = result
                save(report, path)
                print(f"{name}: {performance_page.one_line(result)}", flush=True)
                if "error" in result:
                    break
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)  # with its compilers and test runners
            worker.kill()
            worker.join()


def save(report: dict[str, Any], path: Path) -> None:
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(report, indent=1) + "\n")
    draft.replace(path)


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="the folder for results (benchmarks/results; build/ for a rehearsal)")
    parser.add_argument("--minutes", type=float, default=8.5, help="the length of this part")
    parser.add_argument("--only", default="", help="a regular expression that an item's name must contain")
    parser.add_argument("--retry", action="store_true", help="run failed items again")
    parser.add_argument("--rehearse", action="store_true", help="rehearse even if there is a GPU")
    parser.add_argument("--commit", help="what to record, where the tree is not a git checkout")
    options = parser.parse_args()

    rehearsal = options.rehearse or not torch.cuda.is_available()
    header = environment(rehearsal, options.commit)
    folder = options.out or ROOT / ("build" if rehearsal else "benchmarks/results")
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / re.sub(r"[^\w.]+", "-", "{card}-torch{torch}-triton{triton}-{commit}.json".format(**header))
    report = json.loads(path.read_text()) if path.exists() else {"environment": header, "items": {}}
    if options.retry:
        report["items"] = {name: result for name, result in report["items"].items() if "error" not in result}
    names = [name for name in Bench(rehearsal).items() if re.search(options.only, name)]
    with tempfile.TemporaryDirectory() as no_tables:
        os.environ["LAYERED_MM_TUNING_DIR"] = no_tables
        run_part(report, path, names, rehearsal, start + 60 * options.minutes)

    failed = [name for name in names if "error" in report["items"].get(name, {})]
    left = sum(name not in report["items"] for name in names)
    if not rehearsal:
        print("\n" + performance_page.verdicts(report))
        if options.out is None:
            performance_page.write(report, ROOT / "docs")
    print(f"\n{len(names) - left} items done, {len(failed)} failed, {left} left for the next run: {path}")
    return int(bool(failed))


if __name__ == "__main__":
    raise SystemExit(main())
