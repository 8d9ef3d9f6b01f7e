"""What several commands share."""

import argparse
from typing import Any, NamedTuple

import torch

from ..call.activations import ACTIVATIONS
from ..errors import InvalidInputError, UnavailableError
from ..gpu.runtime import devices
from ..gpu.target.device import Device
from ..models import load_pretrained
from ..quant.dtypes import FLOAT8S, FLOATS, INTEGERS, dtype_name
from ..tuning.cases import Case, parse_shape

DTYPES = {dtype_name(dtype): dtype for dtype in FLOATS + FLOAT8S + INTEGERS}


class KernelHost(NamedTuple):
    backend: str
    torch_device: torch.device
    device: Device


def kernel_host() -> KernelHost:
    """The GPU, else a Triton driver that runs compiled code on CPU tensors, else the interpreter."""
    if gpu := devices.current_gpu():
        return _host("auto", gpu)
    try:
        return _host("triton", torch.device("cpu"))
    except UnavailableError:
        return _host("interpreter", torch.device("cpu"))


def _host(name: str, device: torch.device) -> KernelHost:
    return KernelHost(name, device, devices.launcher_for(device, name).device)


def add_case_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype", choices=DTYPES, default="bfloat16", metavar="DTYPE", help="of dense operands (bfloat16)"
    )
    parser.add_argument("--scheme", "--rhs-scheme", help="of the weight, such as int4-g128")
    parser.add_argument("--lhs-scheme", help="of the activations, such as e4m3-channel")
    parser.add_argument("--bias", action="store_true", help="add a bias")
    parser.add_argument("--activation", choices=ACTIVATIONS)


def case_of(shape: str, options: argparse.Namespace) -> Case:
    fields = {name: getattr(options, name) for name in ("scheme", "lhs_scheme", "bias", "activation")}
    return Case(**parse_shape(shape), dtype=DTYPES[options.dtype], **fields)


def load_model(name: str, dtype: torch.dtype) -> Any:
    try:
        return load_pretrained(name, dtype=dtype)
    except OSError as error:
        raise InvalidInputError(f"--model {name} can't be loaded: {error}") from error
