"""Moves bytes to a second process, to see which route they take.

The child is the reader, as Yama lets a parent attach to its child where it would not let two servers.
"""

import contextlib
import logging
import os
from collections.abc import Iterator
from hashlib import sha256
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
    rdma_problem: str = ""
    """The reader's."""
    source: dict[str, Any] = {}
    """The source's statistics."""


class _Request(msgspec.Struct):
    options: dict[str, Any]
    address: str
    # Not the bytes themselves, which a child that hangs would leave in a full pipe.
    digest: bytes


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
                requests[name] = _Request(options, node.address, sha256(data).digest())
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
    results = {}
    with children.Crew() as crew:
        child = crew.start("the second process", read_trial)
        try:
            for name, request in requests.items():
                results[name] = crew.ask(child, request, Result, 3 * _PATIENCE_SECONDS)
        except towline.Error as error:
            # A driver that crashes takes only the later results with it.
            return dict.fromkeys(requests, Result(error=str(error))) | results
    return results


def read_trial(request: _Request) -> Result:
    logging.disable()
    try:
        with towline.Node(**request.options) as node:
            arrived = bytes(node.get(request.address, "trial", timeout=_PATIENCE_SECONDS))
            if sha256(arrived).digest() != request.digest:
                return Result(error="the bytes that arrived differ from those sent; suspect the hardware")
            stats = node.stats()
    except towline.Error as error:
        return Result(error=str(error))
    reason = stats["peers"].get(request.address, {}).get("reason", "")
    return Result(next(iter(stats["bytes_by_route"])), reason, rdma_problem=stats["rdma_problem"])
