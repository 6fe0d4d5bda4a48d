"""Moves bytes to a second process, to see which route they take.

The child is the reader, as Yama lets a parent attach to its child where it would not let two servers.
"""

import contextlib
import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import msgspec

import towline
from towline.cli import children

_BYTES = 256 * 1024
_PATIENCE_SECONDS = 20


class Trial(msgspec.Struct):
    options: dict[str, Any]
    from_pool: bool = True


class Result(msgspec.Struct):
    route: str = ""
    reason: str = ""
    error: str = ""
    could_start: bool = True
    source: dict[str, Any] = {}
    """The source's statistics."""


class _Request(msgspec.Struct):
    options: dict[str, Any]
    address: str
    expected: bytes


def run(trials: dict[str, Trial]) -> dict[str, Result]:
    results, requests, sources = {}, {}, {}
    data = os.urandom(_BYTES)
    with _without_logs(), contextlib.ExitStack() as nodes:
        for name, trial in trials.items():
            options = {
                **children.private(),
                "pool": 4 * _BYTES,
                "receive_share": 0,
                "device": "cpu",
                **trial.options,
            }
            try:
                sources[name] = node = nodes.enter_context(towline.Node(**options))
                # A trial that fails is a finding, and not an offer for the node to warn of.
                nodes.callback(node.put("trial", data, copy=trial.from_pool).cancel)
                requests[name] = _Request(options, node.address, data)
            except towline.Error as error:
                results[name] = Result(error=str(error), could_start=False)
        for name, result in _ask_child(requests).items():
            results[name] = msgspec.structs.replace(result, source=sources[name].stats())
    return results


@contextlib.contextmanager
def _without_logs() -> Iterator[None]:
    """The findings say the same."""
    logging.disable()
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _ask_child(requests: dict[str, _Request]) -> dict[str, Result]:
    with children.start(__name__, "read_all", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        try:
            output, _ = child.communicate(
                msgspec.json.encode(requests), _PATIENCE_SECONDS * (len(requests) + 2)
            )
            fate = f"ended with status {child.returncode}"
        except subprocess.TimeoutExpired as late:
            output, fate = late.stdout or b"", "hung"
        finally:
            child.kill()
    # A driver that crashes takes only the later results with it.
    found = dict(
        msgspec.json.decode(line, type=tuple[str, Result])
        for line in output.splitlines()
        if line.startswith(b'["')
    )
    return {name: found.get(name, Result(error=f"the second process {fate}")) for name in requests}


def read_all() -> None:
    """The child's program."""
    logging.disable()
    for name, request in msgspec.json.decode(sys.stdin.buffer.read(), type=dict[str, _Request]).items():
        sys.stdout.buffer.write(b"\n" + msgspec.json.encode((name, _read(request))) + b"\n")
        sys.stdout.flush()


def _read(request: _Request) -> Result:
    try:
        with towline.Node(**request.options) as node:
            if bytes(node.get(request.address, "trial", timeout=_PATIENCE_SECONDS)) != request.expected:
                return Result(error="the bytes that arrived differ from those sent; suspect the hardware")
            stats = node.stats()
    except towline.Error as error:
        return Result(error=str(error))
    return Result(
        next(iter(stats["bytes_by_route"])), stats["peers"].get(request.address, {}).get("reason", "")
    )
