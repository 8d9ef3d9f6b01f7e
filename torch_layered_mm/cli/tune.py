import argparse

from ..errors import InvalidInputError
from ..gpu.tuning import table
from ..models import fuse_swiglu, quantize_model
from ..tuning.tuner import gpu_to_time, tune_cases
from ..tuning.warming import TOKENS, cases_of, checked_tokens
from .common import DTYPES, add_case_options, case_of, load_model

SUMMARY = "Time candidate plans on this GPU, and store the winners for later calls."


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shapes", nargs="*", help="each MxNxK or BxMxNxK")
    parser.add_argument("--model", help="tune the linear layers of this Hugging Face model or folder instead")
    parser.add_argument("--tokens", type=int, nargs="+", help=f"the values of M for a model {TOKENS}")
    add_case_options(parser)
    parser.add_argument("--seconds", type=float, default=300, help="the time budget (300)")


def run(options: argparse.Namespace) -> int:
    if bool(options.shapes) == bool(options.model):
        raise InvalidInputError("expected either shapes or --model")
    if options.shapes and options.tokens:
        raise InvalidInputError("--tokens is given with shapes, whose M says the same; expected it with --model only")
    if options.model and (options.bias or options.activation not in (None, "swiglu")):
        raise InvalidInputError("--bias or --activation is given with --model; expected only swiglu, to fuse its MLPs")
    cases = [case_of(shape, options) for shape in options.shapes]
    tokens = checked_tokens(options.tokens or TOKENS)
    device = gpu_to_time()
    if options.model:
        model = load_model(options.model, DTYPES[options.dtype])
        quantize_model(model, options.scheme, activation_scheme=options.lhs_scheme)
        if options.activation:
            fuse_swiglu(model)
        cases = cases_of(model, tokens)
    for result in tune_cases(cases, options.seconds, True, device):
        gain = result.untuned_seconds / result.seconds
        print(
            f"{result.case}: {result.seconds * 1e6:.1f} us, {gain:.2f}x the untuned plan, best of {result.candidates}"
        )
        print(f"  {result.strategy}")
    print(f"stored in {table.user_folder()}")
    return 0
