import argparse
import importlib.metadata
import os
import platform
import shutil
from collections.abc import Iterator

import torch

from ..backends import backend, current_backend, tuning_table
from ..errors import LayeredError, UnavailableError
from ..op import mm
from ..plan.device import Device
from ..plan.gates import GATES
from ..plan.strategy import ALGORITHMS
from ..tools.cases import Case, expected, is_right, make_call
from ..version import __version__
from .common import KernelHost, kernel_host

SUMMARY = "Print the versions and the device, and check the kernels for exact results."

_SCHEMES = ("int4-g128", "uint4-g128", "int2-g64", "int8-channel", "e4m3-channel", "mxfp4", "nvfp4", "nf4-g64")
CHECKS = [
    *(
        (Case(9 if "unit" in name or name == "naive" else 1 if "vecmat" in name else 130, 40, 200), name)
        for name in ALGORITHMS
    ),
    *((Case(33, 72, 160, dtype), None) for dtype in (torch.float16, torch.float32, torch.int8, torch.float8_e4m3fn)),
    *((Case(3, 80, 576, scheme=scheme), None) for scheme in _SCHEMES),
    (Case(130, 136, 256, scheme="int4-g128", bias=True, activation="swiglu"), None),
    (Case(130, 136, 256, scheme="int4-g128"), "auto:x_unpack=true"),
    (Case(130, 256, 256, scheme="e4m3-b128x128", lhs_scheme="e4m3-g128"), None),
]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-checks", action="store_true", help="run no kernels")


def run(options: argparse.Namespace) -> int:
    print(
        f"torch_layered_mm {__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    )
    print(", ".join(f"{name} {_version(name)}" for name in ("torch", "triton", "numpy", "transformers")))
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    print(f"C compiler, which Triton needs on a GPU: {compiler or 'none found'}")
    print(f"backend: {current_backend()}; tuning tables: {tuning_table.user_folder()}")
    try:
        host = kernel_host()
    except UnavailableError as error:
        print(f"only the CPU path can run: {error}")
        return int(torch.cuda.is_available())
    card = torch.cuda.get_device_name() if host.torch_device.type == "cuda" else "none"
    print(f"GPU: {card}\nthe planner sees: {host.device}\n\ngated off:")
    for line in _gated(host.device):
        print(f"  {line}")
    if options.no_checks:
        return 0

    print(f"\nexact results on {host.device.name}:")
    failures = 0
    for case, strategy in CHECKS:
        verdict = _verdict(case, strategy, host)
        failures += verdict.startswith("FAILED")
        print(f"  {case} [{strategy or 'auto'}]: {verdict}", flush=True)
    print(f"{failures} of {len(CHECKS)} checks failed")
    return int(failures > 0)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _gated(device: Device) -> Iterator[str]:
    if not device.has_descriptors:
        yield "tma and specialized: they need sm90 or later"
    if not device.has_inline_ptx:
        yield "inline PTX decoders: they need sm80 or later, so their plain Triton twins serve"
    for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.int8):
        if not device.multiplies(dtype):
            yield f"matrix instructions for {dtype}: the device has none, so operands are widened"
    yield from (str(gate) for gate in GATES if gate.applies(device))


def _verdict(case: Case, strategy: str | None, host: KernelHost) -> str:
    call = make_call(case, host.torch_device, exact=True)._replace(strategy=strategy)
    try:
        with backend(host.backend):
            return "ok" if is_right(mm(**call._asdict()), expected(call), case.activation) else "FAILED: wrong values"
    except Exception as error:  # a broken compiler or driver is what this command is for
        is_refusal = isinstance(error, LayeredError) and strategy in ("tma", "specialized")
        return f"{'unavailable' if is_refusal else 'FAILED'}: {error}"
