"""The `layered-mm` command. It may import anything, and nothing imports it."""

import argparse
import sys
from collections.abc import Sequence

from ..errors import LayeredError
from ..version import __version__
from . import bench, demo, doctor, explain, quantize, tune


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="layered-mm", description="Tools for torch.ops.layered.mm.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="command")
    for module in (demo, quantize, bench, explain, tune, doctor):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY)
        module.add_options(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        return options.run(options)
    except LayeredError as error:
        print(f"layered-mm: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
