"""`towline run`: becomes a command in which Towline has the place of NIXL and of the other engines."""

import argparse
import errno
import os
import shutil
import signal
import sys
from pathlib import Path
from typing import Any

import towline
from _towline_replace import VARIABLE, parse
from towline._lifetime import SHARES_METRICS
from towline._text import printable
from towline._variables import variable

_STARTUP = str(Path(towline.__file__).resolve().with_name("_startup"))


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a command with Towline in the place of NIXL, Mooncake's engine and MemFabric's",
        usage="%(prog)s [-h] [--replace ENGINES] [--metrics ADDRESS] [--] COMMAND [ARGUMENT ...]",
        description="Runs a command. In it and in all its children, nixl, mooncake.engine and "
        "memfabric_hybrid are Towline's. Both ends of a transfer must switch.",
        epilog="Exit status: that of the command, 127 if it is not found, 126 if it cannot be run, "
        "2 for a wrong option, 1 if the port for the metrics cannot be had.",
    )
    parser.add_argument(
        "--replace",
        type=_engines,
        default="",
        metavar="ENGINES",
        help=f"nixl, mooncake or memfabric, with commas; all or none (default: {VARIABLE}, or else all)",
    )
    parser.add_argument(
        "--metrics",
        metavar="ADDRESS",
        help="serve the Prometheus metrics of all the command's processes on host:port, or on :port for "
        "every interface. vLLM needs no such port, as its own /metrics has them (default: no port)",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="with its own arguments")
    parser.set_defaults(run=lambda arguments: _run(parser, arguments))


def _engines(text: str) -> str:
    try:
        return ",".join(parse(text.strip() or variable(VARIABLE) or "all")) or "none"
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command or not command[0]:
        parser.error("give a command to run, as in: towline run vllm serve MODEL")

    # An empty entry would put the working directory on the path.
    search_path = os.pathsep.join(filter(None, (_STARTUP, os.environ.get("PYTHONPATH"))))
    variables = {VARIABLE: arguments.replace, "PYTHONPATH": search_path}
    if arguments.metrics is not None:
        from towline.cli import exporter  # noqa: PLC0415 - slow to import.

        exporter.start(arguments.metrics)
        variables[SHARES_METRICS] = "1"
    # Python ignores these two, and the command would inherit that.
    before = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGPIPE, signal.SIGXFSZ)}
    try:
        os.execvpe(command[0], command, {**os.environ, **variables})
    except OSError as error:
        for number, handler in before.items():
            signal.signal(number, handler)
        status, reason = _explain(command[0], error)
        print(f"towline: cannot run {printable(command[0])}: {reason}", file=sys.stderr)
        return status


def _explain(program: str, error: OSError) -> tuple[int, str]:
    if error.errno == errno.ENOEXEC:
        return 126, "it is not a program for this machine, and has no #! line"
    if error.errno not in (errno.ENOENT, errno.ENOTDIR):
        return 126, str(error.strerror).lower()
    if shutil.which(program):
        return 126, "its interpreter is missing"
    return 127, "command not found"
