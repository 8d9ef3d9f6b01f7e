"""Runs checks on real processes, joined by gloo over loopback. They start once for all the checks of a test module."""

import datetime
import importlib
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def run_on_ranks(module, checks, folder, ranks=2):
    """Calls each named function of the module with a device mesh, and returns the failures of each."""
    environment = os.environ | LOOPBACK | {"LAYERED_MM_BACKEND": "auto", "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, module, str(folder), str(rank), str(ranks), *checks],
            cwd=Path(__file__).parents[2],
            env=environment,
        )
        for rank in range(ranks)
    ]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
    reports = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]
    return {check: next((report[check] for report in reports if report[check]), "") for check in checks}


def _main(module, folder, rank, ranks, *checks):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, int(ranks), int(rank))
    mesh, report = init_device_mesh("cpu", (int(ranks),)), dict.fromkeys(checks, "")
    for check in checks:
        torch.manual_seed(0)
        try:
            getattr(importlib.import_module(module), check)(mesh)
        except BaseException:  # pytest's failures are no Exception
            report[check] = traceback.format_exc()
    Path(folder, f"{rank}.json").write_text(json.dumps(report))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _main(*sys.argv[1:])
