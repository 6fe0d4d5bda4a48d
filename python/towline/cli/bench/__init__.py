"""`towline bench`: measures a link, or this host alone."""

import argparse
import contextlib
import json
import re
from typing import Any

import msgspec

import towline
from towline import _arguments, _core
from towline._text import printable
from towline.cli import options, streams
from towline.cli.bench import client, orders, server
from towline.cli.inspection import Obstacle

_PORT = 7200
_LISTEN = f":{_PORT}"
_SIZES = "4KiB,1MiB,64MiB"


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "bench",
        help="measure the link to another host, or between two processes on this one",
        description="Moves buffers of host or GPU memory again and again, checks the bytes, and shows the "
        "speed and the latency. Run 'towline bench --serve' on one host and 'towline bench ADDRESS' "
        "on the other, with the same secret in TOWLINE_TOKEN. With neither, it measures between two "
        "processes on this host.",
        epilog="The exit status is 0 if all bytes arrived intact, 1 if they did not or if the server cannot "
        "be used, and 2 for a wrong option. The server exits with 0 after SIGTERM or Ctrl-C.",
    )
    role = parser.add_mutually_exclusive_group()
    role.add_argument(
        "address",
        nargs="?",
        type=_server,
        metavar="ADDRESS",
        help=f"the server's host[:port] (default port: {_PORT})",
    )
    role.add_argument("--serve", action="store_true", help="be the server, until SIGTERM or Ctrl-C")
    parser.add_argument(
        "--listen", metavar="ADDRESS", help=f"the server's host:port (default: {_LISTEN}, on every interface)"
    )
    parser.add_argument(
        "--size",
        type=_sizes,
        default=_SIZES,
        metavar="SIZES",
        help="the size of one transfer, or several sizes with commas (default: %(default)s)",
    )
    parser.add_argument(
        "--time",
        type=options.seconds,
        default=2,
        metavar="TIME",
        help="how long to measure each size (default: %(default)s s)",
    )
    parser.add_argument(
        "--parallel",
        type=options.count,
        default=1,
        metavar="N",
        help="how many transfers run at once (default: %(default)s)",
    )
    parser.add_argument("--push", action="store_true", help="push to the server instead of getting from it")
    parser.add_argument(
        "--device",
        type=_device,
        default="cpu",
        help="where the buffers lie: cpu, cuda or cuda:N; with --serve, the GPU that the server uses "
        "(default: %(default)s)",
    )
    options.add_transport(parser)
    options.add_timeout(parser)
    parser.add_argument(
        "--json", action="store_true", help="print the results, or a server's address, as one JSON object"
    )
    parser.set_defaults(run=lambda arguments: _run(parser, arguments))


def _server(text: str) -> str:
    address = options.address(text)
    has_port = "]:" in address or address.count(":") == 1
    return address if has_port else _arguments.address((address, _PORT))


def _device(text: str) -> str:
    device = text.strip().lower()
    if not re.fullmatch(r"cpu|cuda(:[0-9]{1,4})?", device):
        raise argparse.ArgumentTypeError(f"{text!r} is not cpu, cuda or cuda:N")
    return device


def _sizes(text: str) -> list[int]:
    try:
        return [_core.parse_size(printable(size.strip())) for size in text.split(",") if size.strip()] or [0]
    except towline.InvalidArgument as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    on_gpu = arguments.device != "cpu"
    gpu = arguments.device if on_gpu else "cuda"
    if on_gpu:
        _core.check_cuda()
    if arguments.serve:
        for name in ("size", "time", "parallel", "push", "timeout"):
            if getattr(arguments, name) != (_sizes(_SIZES) if name == "size" else parser.get_default(name)):
                parser.error(f"--{name} is for the client, not for --serve")
        return _serve(arguments, gpu)
    if arguments.listen is not None:
        parser.error("--listen goes with --serve")
    wanted = [
        orders.Order(size, arguments.time, arguments.parallel, arguments.push, on_gpu)
        for size in arguments.size
    ]
    for order in wanted:
        order.check()
    with contextlib.ExitStack() as stack:
        address, token = (
            (arguments.address, None)
            if arguments.address is not None
            else stack.enter_context(server.in_a_child(arguments.transport, gpu))
        )
        connecting = client.connect(address, token, arguments.transport, arguments.timeout, gpu)
        if arguments.json:
            return _print_json(address, connecting, wanted)
        from towline.cli.bench import display  # noqa: PLC0415

        meter = stack.enter_context(connecting)
        display.follow(meter, wanted, is_local=arguments.address is None)
    return 0 if all(result.intact for result in meter.results) else 1


def _print_json(
    address: str, connecting: contextlib.AbstractContextManager[client.Meter], wanted: list[orders.Order]
) -> int:
    """Also after a failure, with the sizes that were finished."""
    operation = "push" if wanted[0].pushes else "get"
    found: dict[str, Any] = {
        "ok": False,
        "server": address,
        "operation": operation,
        "memory": "gpu" if wanted[0].on_gpu else "host",
        "parallel": wanted[0].parallel,
        "results": [],
    }
    try:
        with connecting as meter:
            found |= {"transport": meter.transport, "reason": meter.reason, "results": meter.results}
            for order in wanted:
                meter.measure(order)
        found["ok"] = all(result.intact for result in meter.results)
    except Obstacle as obstacle:
        found |= obstacle.to_json()
        raise
    except towline.Error as error:
        found |= {"cause": "other", "detail": str(error), "cure": ""}
        raise
    finally:
        print(json.dumps(msgspec.to_builtins(found), indent=2))
    return 0 if found["ok"] else 1


def _serve(arguments: argparse.Namespace, gpu: str) -> int:
    # TOWLINE_LISTEN and TOWLINE_ADVERTISE are meant for the program that runs beside it.
    given = {
        "listen": arguments.listen or _LISTEN,
        "address_setting": "the server's --listen",
        "transport": arguments.transport,
    }
    with contextlib.suppress(KeyboardInterrupt, SystemExit), server.open_node(given) as node:
        hint = f"Serving. On the other host, with the same TOWLINE_TOKEN, run: towline bench {node.address}"
        streams.start_serving(json.dumps({"address": node.address}) if arguments.json else hint)
        server.serve(node, gpu)
    return 0
