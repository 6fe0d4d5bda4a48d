"""`towline demo`: a sender and two receivers move tensors, and every byte is checked."""

import argparse
import json
import os
from typing import Any

from towline.cli import options


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "demo",
        help="move tensors between three processes and check every byte",
        description="Starts a sender and two receivers on this host, moves tensors between them, checks "
        "every byte, and shows the transport and the speed.",
        epilog="The TOWLINE_* variables apply, but the demo always listens on free ports of 127.0.0.1. "
        "Reading a file needs the extra 'towline[files]'. The exit status is 0 if everything arrived "
        "intact, 1 if it did not, and 2 for a wrong option, setting or file.",
    )
    parser.add_argument(
        "file",
        nargs="?",
        metavar="FILE",
        help="a .safetensors or .npy file to move (default: encoder outputs and a KV cache of real sizes)",
    )
    options.add_transport(parser)
    parser.add_argument(
        "--rounds",
        type=options.count,
        default=3,
        metavar="N",
        help="how often each receiver gets each item (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print the results as one JSON object")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    # Importing rich is slow, and neither the workers nor the other subcommands should pay for it.
    from towline.cli.demo import conductor, display, workload  # noqa: PLC0415

    if arguments.file is None:
        work = workload.from_models()
    else:
        work = workload.from_file(os.path.expanduser(arguments.file))
    with display.progress_bar(work, quiet=arguments.json) as on_progress:
        report = conductor.run(work, arguments.transport, arguments.rounds, on_progress)
    if arguments.json:
        print(json.dumps(report.as_json(), indent=2))
    else:
        display.show(report)
    return 1 if report.faults else 0
