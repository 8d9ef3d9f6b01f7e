"""The `layered-mm` command. It may import anything, and nothing imports it."""

import argparse
import signal
import sys
import threading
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
    # As an exception, a request to end lets a command take away what it has half written.
    is_main = threading.current_thread() is threading.main_thread()
    previous = is_main and signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return options.run(options)
    except LayeredError as error:
        print(f"layered-mm: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        if is_main:
            signal.signal(signal.SIGTERM, previous)
