"""`towline top`: a live view of a node, or a list of this host's nodes."""

import argparse
import contextlib
import functools
import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from towline.cli import options
from towline.cli.inspection import Obstacle, inspect
from towline.cli.top import neighbours
from towline.cli.top.sample import Sample, sample

# The default timeouts. The second is short, so that a frozen node does not hold up the list.
_NODE_SECONDS, _LIST_SECONDS = 5, 1


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "top",
        help="list this host's nodes, or show what one node is doing",
        description="Without an address, lists the nodes of this host. With an address, shows that node "
        "live: its rates, its peers, its fallbacks to slower routes, and the requests that hold its memory. "
        "The view changes nothing at the node, and goes on if the node restarts. If the node has a token, "
        "set TOWLINE_TOKEN to it.",
        epilog="With an address, the exit status is 0 if the node answered the last time it was asked, and "
        "1 if it did not. The list exits with 0. A wrong option or address gives 2.",
    )
    parser.add_argument(
        "address", nargs="?", type=options.address, metavar="ADDRESS", help="the host:port of a node to show"
    )
    parser.add_argument(
        "--interval",
        type=options.seconds,
        default=1,
        metavar="TIME",
        help="the time between two samples, over which rates are taken (default: %(default)s s)",
    )
    parser.add_argument(
        "--count",
        type=functools.partial(options.count, least=0),
        metavar="N",
        help="stop after N samples, or never if N is 0 (default: 0 for a node in a terminal, otherwise 1)",
    )
    options.add_timeout(parser, None, f"{_NODE_SECONDS} s, and {_LIST_SECONDS} s in the list")
    parser.add_argument("--json", action="store_true", help="print each sample as one line of JSON")
    parser.set_defaults(run=lambda arguments: (_list if arguments.address is None else _show)(arguments))


def _list(arguments: argparse.Namespace) -> int:
    with contextlib.suppress(KeyboardInterrupt):
        for number in itertools.count(1):
            nodes = neighbours.find(arguments.timeout or _LIST_SECONDS)
            if arguments.json:
                _print_line({"nodes": [node.to_json() for node in nodes]})
            else:
                from towline.cli.top import display  # noqa: PLC0415

                display.print_list(nodes)
            if arguments.count in (None, number):
                break
            time.sleep(arguments.interval)
    return 0


def _show(arguments: argparse.Namespace) -> int:
    has_screen = sys.stdout.isatty() and os.environ.get("TERM", "").lower() not in ("dumb", "unknown")
    is_live = has_screen and not arguments.json and not arguments.count
    count = (0 if is_live else 1) if arguments.count is None else arguments.count
    samples = _samples(arguments.address, arguments.interval, arguments.timeout or _NODE_SECONDS)
    latest = next(samples)  # Before the screen is taken, so that an error stays in sight.
    if isinstance(latest, Obstacle):
        if arguments.json:
            _print_json(latest)
        raise latest
    with contextlib.suppress(KeyboardInterrupt), _output(arguments.json, is_live) as show:
        if is_live:
            show(latest)
        for latest in itertools.islice(samples, count or None):
            show(latest)
    return 1 if isinstance(latest, Obstacle) else 0


def _samples(address: str, interval: float, timeout: float) -> Iterator[Sample | Obstacle]:
    """The first has the rates since the node's start."""
    before = None
    while True:
        try:
            now, everything = inspect(address, timeout)
        except Obstacle as obstacle:
            yield obstacle
        else:
            yield sample(before, now, everything)
            before = now
        time.sleep(interval)


def _output(
    as_json: bool, is_live: bool
) -> contextlib.AbstractContextManager[Callable[[Sample | Obstacle], None]]:
    if as_json:
        return contextlib.nullcontext(_print_json)
    from towline.cli.top import display  # noqa: PLC0415

    return display.screen() if is_live else contextlib.nullcontext(display.print_once)


def _print_json(found: Sample | Obstacle) -> None:
    if isinstance(found, Obstacle):
        _print_line(found.to_json())
    else:
        _print_line({"ok": True, "rates": msgspec.to_builtins(found.rates), "stats": found.everything})


def _print_line(result: dict[str, Any]) -> None:
    print(json.dumps({"time": time.time(), **result}), flush=True)
