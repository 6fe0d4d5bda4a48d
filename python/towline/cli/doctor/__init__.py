"""`towline doctor`: which transports this host has, and why another node can or cannot be used."""

import argparse
import json
from typing import Any

import msgspec

import towline
from towline.cli import options
from towline.cli.doctor import machine, remote, settings


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="check the transports of this host, and the connection to another node",
        description="Moves a few bytes between two processes over each transport that this host has, and "
        "says why the others are missing. With an address, it also checks that node: the connection, the "
        "version, the token, the addresses that the node gives to its peers, and the transport that they "
        "would use. Run it where your program runs, with the same TOWLINE_* variables.",
        epilog="The exit status is 0 if no check has failed, 1 if one has, and 2 for a wrong option or "
        "address. Missing hardware is a failure only if TOWLINE_TRANSPORT or TOWLINE_DEVICE asks for it.",
    )
    parser.add_argument(
        "address", nargs="?", type=options.address, metavar="ADDRESS", help="the host:port of a node to check"
    )
    options.add_timeout(parser)
    parser.add_argument("--json", action="store_true", help="print the findings as one JSON object")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    here, there = [settings.check()], []
    if here[0].state != "failed":  # Otherwise no node would start.
        if arguments.address is not None:
            there = remote.check(arguments.address, arguments.timeout)
        here += machine.check_paths()
    is_ok = all(finding.state != "failed" for finding in here + there)
    if arguments.json:
        result = {"ok": is_ok, "version": towline.__version__, "checks": msgspec.to_builtins(here + there)}
        print(json.dumps(result, indent=2))
    else:
        from towline.cli.doctor import display  # noqa: PLC0415

        display.show(here, arguments.address, there)
    return 0 if is_ok else 1
