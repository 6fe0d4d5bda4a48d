"""`towline store`: a node that keeps what is pushed to it, for encoders to share."""

import argparse
import signal
from typing import Any

import towline
from towline._adapting import serve_metrics
from towline._variables import variable
from towline.cli import streams

_LISTEN = "127.0.0.1:7100"
_ENDINGS = {signal.SIGINT, signal.SIGTERM}


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "store",
        help="keep encoder outputs in memory, for encoders to share",
        description="Keeps encoder outputs in memory until SIGTERM or Ctrl-C. When the memory is full, it "
        "evicts the least recently used output. Once the store is ready, it prints the URL to give to its "
        "clients. For clients of other hosts or users, set the same secret in TOWLINE_TOKEN for the store "
        "and for them. The other TOWLINE_* variables apply too.",
        epilog="The exit status is 0 after SIGTERM or Ctrl-C, 1 if the port or the memory is not "
        "available, and 2 for a wrong option.",
    )
    parser.add_argument(
        "--listen",
        metavar="ADDRESS",
        help=f"the host:port to listen on, or :port for every interface "
        f"(default: TOWLINE_LISTEN, or else {_LISTEN})",
    )
    parser.add_argument(
        "--pool",
        metavar="SIZE",
        help="the memory for entries, such as 16GiB (default: TOWLINE_POOL, or else 1GiB)",
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    listen = arguments.listen or variable("TOWLINE_LISTEN") or _LISTEN
    prefault: Any = variable("TOWLINE_PREFAULT") or True  # A store will fill its pool.
    # Before any thread starts, so that a signal during the start waits for `sigwait`.
    signal.pthread_sigmask(signal.SIG_BLOCK, _ENDINGS)
    setting = None if variable("TOWLINE_ADVERTISE") else "the store's --listen"
    with towline.Node(
        listen=listen, address_setting=setting, pool=arguments.pool, store=True, prefault=prefault
    ) as node:
        if not node.stats()["pool_bytes"]:
            raise towline.InvalidArgument("a store needs a pool above 0, such as --pool 16GiB")
        serve_metrics()
        streams.start_serving(f"towline://{node.address}")
        signal.sigwait(_ENDINGS)
    return 0
