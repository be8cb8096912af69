"""The ``qinductor`` command. Each subcommand is a module here."""

import argparse
import sys
from collections.abc import Sequence

from qinductor.cli import convert, doctor, inspect, tune
from qinductor.reporting import QinductorError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="qinductor", description="A torch.compile backend for FP8, INT8 and FP4."
    )
    commands = parser.add_subparsers(required=True, metavar="command")
    for module in (doctor, tune, inspect, convert):
        command = commands.add_parser(
            module.__name__.rpartition(".")[2], help=module.__doc__, description=module.__doc__
        )
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except BrokenPipeError:  # as under `| head`
        sys.stdout = None
        return 0
    except (QinductorError, ValueError, OSError) as error:
        print(f"qinductor: {str(error).removeprefix('qinductor: ')}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
