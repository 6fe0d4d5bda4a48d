"""What the drop-ins and the connectors share."""

import configparser
import functools
import importlib
import logging
from typing import Any

from towline import _nesting
from towline._arguments import text
from towline._errors import Error, about
from towline._node import Node
from towline._op import Op
from towline._text import printable
from towline._variables import variable

_log = logging.getLogger("towline")


@functools.cache
def warn_once(message: str, log: logging.Logger = _log) -> None:
    log.warning("%s", message)


def error_of(op: Op, timeout: float = 0) -> Error | None:
    """None if the operation has succeeded, and `Pending` if it has not ended within `timeout`."""
    try:
        op.result(timeout)
    except Error as error:
        return error.with_traceback(None)  # That would keep the caller's frame, and so its tensors, alive.
    return None


def open_client(**options: Any) -> Node:
    """A node that only calls others. The settings of an address and a pool are meant for the main node."""
    own: dict[str, Any] = {"listen": "127.0.0.1:0", "advertise": "", "pool": 0, "device": "cpu"}
    return Node(**options | own)


def open_node(*, expects_rdma: bool = False, host_from: str = "", **options: Any) -> Node:
    """Like the engines that it stands for, it only warns of RDMA that it cannot have.

    `host_from` names the setting that gave `listen` its host, which the user's `advertise` overrides.
    """
    if host_from and not (options.get("advertise") or variable("TOWLINE_ADVERTISE")):
        options["address_setting"] = host_from
    _trace_if_asked()
    node = Node(**options)
    stats = node.stats()
    if expects_rdma and stats["rdma_problem"] and not stats["nics"] and not _chooses_nics(options):
        warn_once(
            f"the protocol is rdma, but RDMA is {stats['rdma']}. Using shared memory on this host, else TCP"
        )
    try:
        serve_metrics()
    except Error as error:  # Serving the model matters more.
        warn_once(str(error))
    return node


def peek(node: Node, content: str, group: str | None = None) -> Any:
    """A `lookup` that is neither a hit nor a miss, for content that its push counts."""
    item = node._core.lookup(text(content, "content"), group or "", counts=False)
    return None if item is None else _nesting.join(*item, None)


def serve_metrics() -> None:
    """Does nothing unless TOWLINE_METRICS_LISTEN is set."""
    if listen := variable("TOWLINE_METRICS_LISTEN"):
        from towline import metrics  # noqa: PLC0415 - slow to import.

        try:
            metrics.serve(printable(listen))
        except Error as error:
            raise about("TOWLINE_METRICS_LISTEN", error) from None


def _trace_if_asked() -> None:
    if not (word := variable("TOWLINE_TRACING")):
        return
    is_on = configparser.RawConfigParser.BOOLEAN_STATES.get(word.lower())
    if is_on is None:
        warn_once(f"TOWLINE_TRACING must be true or false, not {word!r}")
    elif is_on:
        try:
            importlib.import_module("towline.tracing")._enable_unless_chosen()
        except ImportError as error:
            warn_once(f"TOWLINE_TRACING is set, but {error}")


def _chooses_nics(options: dict[str, Any]) -> bool:
    """Then the node has said itself why RDMA is off."""
    nics = options.get("device_name") or variable("TOWLINE_DEVICE_NAME") or variable("RDMA_DEVICE_NAME")
    gid = variable("TOWLINE_GID_INDEX") if options.get("gid_index") is None else options["gid_index"]
    return bool(nics) or str(gid).strip().isdecimal()
