"""The `towline` command: picks the subcommand, and turns each way that it can end into an exit status."""

import argparse
import signal
import sys
from collections.abc import Sequence

import towline
from towline._text import printable
from towline.cli import bench, demo, doctor, run, store, streams, top
from towline.cli.inspection import Obstacle

# Each has `add_parser(subparsers)`, which sets `run` to a function from the arguments to the exit status.
_SUBCOMMANDS = (demo, doctor, bench, top, run, store)


def main(argv: Sequence[str] | None = None) -> int:
    streams.guard()
    # An exception, unlike the default action, lets a subcommand end its children and restore the cursor.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:  # As under nohup.
            signal.signal(ending, lambda number, _frame: sys.exit(128 + number))
    try:
        try:
            return _run(argv)
        finally:
            sys.stdout.flush()  # So that a failure to write is handled here, not during exit.
    except towline.Error as error:
        _complain(str(error) if isinstance(error, Obstacle) else f"{type(error).__name__}: {error}")
        return 2 if isinstance(error, towline.InvalidArgument) else 1
    except KeyboardInterrupt:
        _complain("interrupted")
        return 128 + signal.SIGINT
    except (streams.OutputLost, OSError) as error:
        if isinstance(error, streams.OutputLost) and error.signal:
            return 128 + error.signal
        _complain(str(error))
        return 1


def _run(argv: Sequence[str] | None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.run is None:
        parser.print_help(sys.stderr)
        return 2
    status: int = arguments.run(arguments)
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="towline",
        description="Towline moves tensors between processes.",
        epilog="Start with 'towline demo'. 'towline COMMAND --help' explains a command.",
    )
    parser.add_argument("--version", action="version", version=f"towline {towline.__version__}")
    parser.set_defaults(run=None)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for subcommand in _SUBCOMMANDS:
        subcommand.add_parser(subparsers)
    return parser


def _complain(message: str) -> None:
    print(f"towline: {printable(message)}", file=sys.stderr)
