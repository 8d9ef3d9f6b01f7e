import argparse

from ..explaining import explain
from ..gpu.target.device import GPUS, OTHER_GPUS
from ..tuning.cases import make_call
from .common import add_case_options, case_of

SUMMARY = "Show the plan for a linear layer's product, and its reasons. No GPU is needed."


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shape", help="MxNxK or BxMxNxK, such as 16x4096x4096")
    add_case_options(parser)
    parser.add_argument("--strategy", help="a strategy to force, whole or in part")
    parser.add_argument(
        "--gpu", type=str.lower, choices=[*GPUS, *OTHER_GPUS, "cpu"], help="by default the card at hand, else h100"
    )
    parser.add_argument("--compile", action="store_true", help="add registers, spills and shared memory")


def run(options: argparse.Namespace) -> int:
    call = make_call(case_of(options.shape, options), "meta")._replace(strategy=options.strategy)
    print(explain(**call.given(), **call.keywords, gpu=options.gpu, compile=options.compile))
    return 0
