"""The options that several commands have, and the types of their values."""

import argparse
import math

import towline
from towline import _arguments, _core
from towline._text import printable
from towline.cli.inspection import CURES


def count(text: str, least: int = 1) -> int:
    number = _arguments.whole_number(text.strip())
    if number is None or number < least:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} up")
    return number


def seconds(text: str) -> float:
    try:
        value = _core.parse_seconds(printable(text.strip()))
    except towline.InvalidArgument:
        value = math.nan
    if not 0.05 <= value <= 86400:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time from 50ms to 86400s")
    return value


def address(text: str) -> str:
    """Also takes the URL that `towline store` prints."""
    text = printable(text.strip())
    if text.lower().startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError(f"{text} is the URL of an HTTP server. {CURES['http']}")
    return text[len("towline://") :].rstrip("/") if text.lower().startswith("towline://") else text


def add_transport(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--transport",
        type=lambda text: text.strip().lower(),
        choices=("auto", "shm", "tcp", "rdma"),
        help="the transport to use (default: TOWLINE_TRANSPORT, or else auto)",
    )


def add_timeout(parser: argparse.ArgumentParser, default: float | None = 5, said: str = "5 s") -> None:
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=default,
        metavar="TIME",
        help=f"how long a node has to answer (default: {said})",
    )
