import argparse

import torch

from ..backends import CPU_BACKENDS, current_backend
from ..explaining import explain
from ..gpu.target.device import GPUS, OTHER_GPUS
from ..tuning.cases import make_call
from .common import add_case_options, case_of

SUMMARY = "Show the plan for a linear layer's product, and its reasons, on this machine or on any GPU."


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shape", help="MxNxK or BxMxNxK, such as 16x4096x4096")
    add_case_options(parser)
    parser.add_argument("--strategy", help="a strategy to force, whole or in part")
    parser.add_argument(
        "--gpu", type=str.lower, choices=[*GPUS, *OTHER_GPUS, "cpu"], help="by default this machine's GPU, else its CPU"
    )
    parser.add_argument("--compile", action="store_true", help="add registers, spills and shared memory")


def run(options: argparse.Namespace) -> int:
    call = make_call(case_of(options.shape, options), "meta")._replace(strategy=options.strategy)
    is_for_cpu = options.gpu is None and not torch.cuda.is_available() and current_backend() in CPU_BACKENDS
    print(explain(**call.given(), **call.keywords, gpu="cpu" if is_for_cpu else options.gpu, compile=options.compile))
    if is_for_cpu:
        print("\nThis machine has no GPU. --gpu NAME shows the plan for one.")
    return 0
