import argparse
import dataclasses
import importlib.metadata
import os
import platform
import shutil
from collections.abc import Iterator

import torch

from ..backends import backend, current_backend
from ..call.algorithms import ALGORITHMS
from ..cpu.processor import host as host_processor
from ..errors import UnavailableError
from ..gpu.target.compiler_faults import FAULTS
from ..gpu.target.device import Device
from ..gpu.tuning import table
from ..quant.scheme import PRESETS
from ..tuning.cases import Case, expected, is_right, make_call
from ..version import __version__
from .common import kernel_host

SUMMARY = "Print the versions and the device, and check the kernels for exact results."

_SCHEMES = ("int4-g128", "uint4-g128", "int2-g64", "int8-channel", "e4m3-channel", "mxfp4", "nvfp4", "nf4-g64")
CHECKS = [
    (Case(130, 40, 200), "auto"),
    *(
        (Case(130 if tile.is_matrix else 1 if tile.is_vector else 9, 40, 200), name)
        for name, tile, *_ in ALGORITHMS.values()
    ),
    *((Case(33, 72, 160, dtype), None) for dtype in (torch.float16, torch.float32, torch.int8, torch.float8_e4m3fn)),
    *((Case(3, 80, 576, scheme=scheme), None) for scheme in _SCHEMES),
    (Case(130, 136, 256, scheme="int4-g128", bias=True, activation="swiglu"), None),
    (Case(130, 136, 256, scheme="int4-g128"), "auto:x_unpack=true"),
    (Case(130, 256, 256, scheme="e4m3-b128x128", lhs_scheme="e4m3-g128"), None),
    (Case(130, 136, 256, scheme="int4-g128", lhs_scheme="int8-channel"), None),
    *((Case(m, 256, 512, scheme="int4-g128"), "auto:x_unpack=false,split_k=1") for m in (64, 128, 512)),
    *((Case(3, 80, 1152, scheme=scheme), "auto:x_warp_split=4") for scheme in ("int4-g128", "uint4-g32", "nvfp4")),
    *((Case(m, 40, 256, scheme=scheme, batch=5, top_k=2), None) for m in (3, 40) for scheme in (None, "int4-g128")),
]
OPTIONAL_CHECKS = [  # of what only some cards have
    (Case(9, 136, 1152, scheme="int4-g128"), "auto:x_dependent_launch=true,split_k=3"),
    (Case(130, 136, 200, bias=True), "tma:x_tma_store=true"),
    *((Case(130, 136, 384, scheme=name, lhs_scheme=name), "auto:x_scaling=native") for name in PRESETS),
]
CHECKS += OPTIONAL_CHECKS
CPU_CHECKS = [  # each multiplicand and decoder, on few rows and on a panel
    Case(1, 80, 576, scheme="int4-g128"),
    Case(19, 80, 576, scheme="mxfp4", bias=True, activation="swiglu"),
    Case(19, 80, 576, scheme="uint4-g32", lhs_scheme="int8-channel"),
    Case(2, 80, 576, torch.float32, scheme="nf4-g64"),
    Case(2, 80, 576),
    Case(1, 80, 512, scheme="uint5k32-g256"),
    Case(1, 80, 576, scheme="int4-g128", batch=5, top_k=2),
]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-checks", action="store_true", help="run no kernels")


def run(options: argparse.Namespace) -> int:
    print(
        f"torch_layered_mm {__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    )
    print(", ".join(f"{name} {_version(name)}" for name in ("torch", "triton", "llvmlite", "numpy", "transformers")))
    print(f"backend: {current_backend()}")
    parts = (_check_gpu, _check_cpu) if torch.cuda.is_available() else (_check_cpu, _check_gpu)
    return int(sum(check(options.no_checks) for check in parts) > 0)


def _check_gpu(skip: bool) -> int:
    """Prints what runs the Triton kernels, and gives the number of checks that failed."""
    try:
        host = kernel_host()
    except UnavailableError as error:
        print(f"\nGPU: only the CPU path can run: {error}")
        return int(torch.cuda.is_available())
    has_card = host.backend != "interpreter"
    print(f"\nGPU: {torch.cuda.get_device_name() if host.torch_device.type == 'cuda' else 'none'}")
    if has_card:
        name, _, arch, count, _, shared, _ = dataclasses.astuple(host.device)
        compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
        print(f"the planner sees {name}: architecture {arch}, {count} SMs, {shared} bytes of shared memory")
        print(f"C compiler, which Triton needs: {compiler or 'none found'}; tuning tables: {table.user_folder()}")
        print("turned off:", *_gated(host.device), sep="\n  ")
    if skip:
        return 0
    print(f"exact results on {host.device.name}:" if has_card else "its kernels in Triton's interpreter:", flush=True)
    failures = 0
    for case, strategy in CHECKS:
        verdict = _verdict(case, strategy, host.backend, host.torch_device)
        failures += verdict.startswith("FAILED")
        if has_card or verdict.startswith("FAILED"):
            print(f"  {case} [{strategy or 'auto'}]: {verdict}", flush=True)
    print(f"  {failures} of {len(CHECKS)} checks failed")
    return failures


def _check_cpu(skip: bool) -> int:
    """Prints what runs CPU tensors, and gives the number of checks that failed."""
    if not (processor := host_processor()).instruction_sets:
        print(f"\nCPU: products run on PyTorch's operations, since {processor.objection}")
        return 0
    threads = torch.get_num_threads()
    print(f"\nCPU: {processor.name}, with the {processor.instruction_sets[0]} kernels on {threads} thread(s)")
    verdicts = {case: _verdict(case, None, "auto", torch.device("cpu")) for case in (() if skip else CPU_CHECKS)}
    for case, verdict in verdicts.items():
        print(f"  {case}: {verdict}", flush=True)
    return sum(verdict != "ok" for verdict in verdicts.values())


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _gated(device: Device) -> Iterator[str]:
    if not device.capabilities.has_descriptors:
        yield "tma and specialized: they need sm90 or later"
    if not device.capabilities.has_inline_ptx:
        yield "inline PTX decoders: they need sm80 or later, so plain Triton decodes"
    for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.int8):
        if not device.multiplies(dtype):
            yield f"matrix instructions for {dtype}: the device has none, so operands are widened"
    yield from (str(fault) for fault in FAULTS if fault.applies(device))


def _verdict(case: Case, strategy: str | None, backend_name: str, device: torch.device) -> str:
    call = make_call(case, device, exact=True)._replace(strategy=strategy)
    try:
        with backend(backend_name):
            return "ok" if is_right(call.run(), expected(call), case.activation) else "FAILED: wrong values"
    except Exception as error:  # a broken compiler or driver is what this command is for
        is_refusal = isinstance(error, UnavailableError) and (
            strategy in ("tma", "specialized") or (case, strategy) in OPTIONAL_CHECKS
        )
        return f"{'unavailable' if is_refusal else 'FAILED'}: {error}"
